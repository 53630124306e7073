"""The demo's data: pictures of circles, squares and triangles, with COCO annotations."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ("circle", "square", "triangle")
IMAGE_SIDE = 96
SHAPE_SIDES = (14, 40)
SHAPE_COUNTS = (1, 4)

Box = tuple[int, int, int, int]  # left, top, width, height


def write_shapes(folder: Path, split: str, num_images: int, seed: int) -> None:
    """Write ``images/SPLIT_N.png`` and ``annotations/SPLIT.json`` under `folder`."""
    random = np.random.default_rng(seed)
    for subfolder in ("images", "annotations"):
        (folder / subfolder).mkdir(parents=True, exist_ok=True)
    images: list[dict] = []
    annotations: list[dict] = []
    for image_id in range(num_images):
        picture, shapes = _draw_picture(random)
        name = f"{split}_{image_id}.png"
        picture.save(folder / "images" / name)
        images.append(dict(id=image_id, file_name=name, width=IMAGE_SIDE, height=IMAGE_SIDE))
        for label, box in shapes:
            record = dict(image_id=image_id, category_id=label + 1, bbox=box, area=box[2] * box[3])
            annotations.append(dict(id=len(annotations) + 1, iscrowd=0, **record))
    categories = [dict(id=label + 1, name=name) for label, name in enumerate(CLASSES)]
    coco = dict(info={}, images=images, annotations=annotations, categories=categories)
    (folder / "annotations" / f"{split}.json").write_text(json.dumps(coco))


def _draw_picture(random: np.random.Generator) -> tuple[Image.Image, list[tuple[int, Box]]]:
    background = random.integers(0, 70, 3) + random.integers(0, 25, (IMAGE_SIDE, IMAGE_SIDE, 3))
    picture = Image.fromarray(background.astype(np.uint8))
    pen = ImageDraw.Draw(picture)
    shapes = []
    for left, top, side, _ in _separate_boxes(random):
        label = int(random.integers(len(CLASSES)))
        colour = tuple(random.integers(110, 256, 3).tolist())
        right, bottom = left + side - 1, top + side - 1
        match CLASSES[label]:
            case "circle":
                pen.ellipse((left, top, right, bottom), colour)
            case "square":
                pen.rectangle((left, top, right, bottom), colour)
            case "triangle":
                pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], colour)
        shapes.append((label, (left, top, side, side)))
    return picture, shapes


def _separate_boxes(random: np.random.Generator) -> list[Box]:
    count = random.integers(*SHAPE_COUNTS, endpoint=True)
    taken = np.zeros((IMAGE_SIDE, IMAGE_SIDE), bool)
    boxes: list[Box] = []
    while len(boxes) < count:
        side = int(random.integers(*SHAPE_SIDES, endpoint=True))
        left, top = random.integers(0, IMAGE_SIDE - side, 2, endpoint=True).tolist()
        place = taken[top : top + side, left : left + side]
        if not place.any():
            place[:] = True
            boxes.append((left, top, side, side))
    return boxes
