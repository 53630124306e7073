"""The demo's data: labelled pictures and clips of circles, squares and triangles."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ("circle", "square", "triangle")
IMAGE_SIDE = 96
SHAPE_SIDES = (14, 40)
SHAPE_COUNTS = (1, 4)
MOVING_SIDES = (14, 26)
MOVING_COUNTS = (2, 4)
TOP_SPEED = 3  # pixels a frame

Box = tuple[int, int, int, int]  # left, top, width, height
Range = tuple[int, int]  # both ends included


class Shape(NamedTuple):
    label: int
    colour: tuple[int, ...]
    box: Box


def write_shapes(folder: Path, split: str, num_images: int, seed: int) -> None:
    """Write ``images/SPLIT_N.png`` and ``annotations/SPLIT.json`` under `folder`."""
    random = np.random.default_rng(seed)
    for subfolder in ("images", "annotations"):
        (folder / subfolder).mkdir(parents=True, exist_ok=True)
    images: list[dict] = []
    annotations: list[dict] = []
    for image_id in range(num_images):
        shapes = _random_shapes(random, SHAPE_COUNTS, SHAPE_SIDES)
        picture = _draw_picture(random, random.integers(0, 70, 3), shapes)
        name = f"{split}_{image_id}.png"
        picture.save(folder / "images" / name)
        images.append(dict(id=image_id, file_name=name, width=IMAGE_SIDE, height=IMAGE_SIDE))
        for label, _, box in shapes:
            record = dict(image_id=image_id, category_id=label + 1, bbox=box, area=box[2] * box[3])
            annotations.append(dict(id=len(annotations) + 1, iscrowd=0, **record))
    categories = [dict(id=label + 1, name=name) for label, name in enumerate(CLASSES)]
    coco = dict(info={}, images=images, annotations=annotations, categories=categories)
    (folder / "annotations" / f"{split}.json").write_text(json.dumps(coco))


def write_moving_shapes(folder: Path, num_frames: int, seed: int) -> None:
    """Write a MOTChallenge sequence in which shapes cross, and bounce off the picture's edges."""
    random = np.random.default_rng(seed)
    shapes, shade = _random_shapes(random, MOVING_COUNTS, MOVING_SIDES), random.integers(0, 70, 3)
    velocities = random.uniform(-TOP_SPEED, TOP_SPEED, (len(shapes), 2))
    for subfolder in ("img1", "gt"):
        (folder / subfolder).mkdir(parents=True, exist_ok=True)
    rows = []
    for frame in range(1, num_frames + 1):
        moved = list(map(_bounced, shapes, frame * velocities))
        _draw_picture(random, shade, moved).save(folder / f"img1/{frame:06}.png")
        rows += [
            (frame, id, *shape.box, 1, shape.label + 1, 1) for id, shape in enumerate(moved, 1)
        ]
    np.savetxt(folder / "gt/gt.txt", rows, "%d", ",")
    (folder / "gt/labels.txt").write_text("\n".join(CLASSES))


def _bounced(shape: Shape, travel: np.ndarray) -> Shape:
    left, top, side, _ = shape.box
    room = IMAGE_SIDE - side
    left, top = (
        (room - abs((travel + np.array([left, top])) % (2 * room) - room)).astype(int).tolist()
    )
    return shape._replace(box=(left, top, side, side))


def _random_shapes(random: np.random.Generator, counts: Range, sides: Range) -> list[Shape]:
    return [
        Shape(int(random.integers(len(CLASSES))), tuple(random.integers(110, 256, 3).tolist()), box)
        for box in _separate_boxes(random, counts, sides)
    ]


def _draw_picture(
    random: np.random.Generator, shade: np.ndarray, shapes: list[Shape]
) -> Image.Image:
    background = shade + random.integers(0, 25, (IMAGE_SIDE, IMAGE_SIDE, 3))
    picture = Image.fromarray(background.astype(np.uint8))
    pen = ImageDraw.Draw(picture)
    for label, colour, (left, top, side, _) in shapes:
        right, bottom = left + side - 1, top + side - 1
        match CLASSES[label]:
            case "circle":
                pen.ellipse((left, top, right, bottom), colour)
            case "square":
                pen.rectangle((left, top, right, bottom), colour)
            case "triangle":
                pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], colour)
    return picture


def _separate_boxes(random: np.random.Generator, counts: Range, sides: Range) -> list[Box]:
    count = random.integers(*counts, endpoint=True)
    taken = np.zeros((IMAGE_SIDE, IMAGE_SIDE), bool)
    boxes: list[Box] = []
    while len(boxes) < count:
        side = int(random.integers(*sides, endpoint=True))
        left, top = random.integers(0, IMAGE_SIDE - side, 2, endpoint=True).tolist()
        place = taken[top : top + side, left : left + side]
        if not place.any():
            place[:] = True
            boxes.append((left, top, side, side))
    return boxes
