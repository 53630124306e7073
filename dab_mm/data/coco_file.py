"""Labels of any format as COCO's, and COCO files as labelling tools write them."""

import json
import math
import os
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import redirect_stdout
from copy import copy
from functools import cached_property
from logging import WARNING
from pathlib import Path, PureWindowsPath
from typing import Any

from pycocotools.coco import COCO

from dab_mm.data.clip import require_pixels
from dab_mm.data.folders import is_coco_file, read_label_files
from dab_mm.data.hold_out import held_out
from dab_mm.data.labels.coco_layouts import image_folder
from dab_mm.data.labels.files import find_images
from dab_mm.data.limits import MAX_BOXES_PER_FRAME
from dab_mm.data.names import match_classes, match_ids
from dab_mm.data.reading import log_once, shared_parse
from dab_mm.errors import InputError, some_of

_SIDES = ("width", "height")
_PLACEHOLDERS = ("_background_", "__ignore__")  # labelme lists them as classes


class CocoFile(COCO):
    """pycocotools' view of a file, with what it needs filled in and classes found by name.

    An image's `width` and `height` are both None if the file doesn't give its size. Within
    `reading_once`, views of one file share their records, but not their indexes.

    Args:
        path: A COCO file, a data.yaml, or a folder of YOLO or Pascal VOC labels.
        split: ``train``, ``val`` or ``test``, where `path` holds several.
        val_share: For data without a validation split. The split ``val`` is then this share of its
            images, and ``train`` is the rest.
        images: The folder that the images' names start from, if it isn't the usual one.
    """

    dataset: dict[str, Any]
    format: str
    image_folder: Path
    empty_boxes: Counter  # how many were dropped, by image

    def __init__(
        self,
        path: str | Path,
        split: str | None = None,
        val_share: float = 0,
        images: str | Path | None = None,
    ) -> None:
        super().__init__()
        try:
            parsed = _parse(Path(path), None if val_share or is_coco_file(Path(path)) else split)
        except KeyError as error:
            raise InputError(f"{path}: not a COCO annotation file: {error} is missing") from error
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from error
        except InputError:
            raise
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"{path}: not a COCO annotation file: {error}") from error
        for name, index in vars(parsed).items():
            setattr(self, name, copy(index))
        self.path, self.val_share = path, val_share
        self.img_ann_map, self.cat_img_map = self.imgToAnns, self.catToImgs
        if images is not None:
            self.image_folder = Path(images)
        self._whole: CocoFile | None = None
        if val_share:
            self._whole = copy(self)
            names = {id: image["file_name"] for id, image in self.imgs.items()}
            val = held_out(names, {box["image_id"] for box in self.anns.values()}, val_share)
            self._keep(val if split == "val" else names.keys() - val, self.cats)

    @property
    def whole(self) -> "CocoFile":
        """The labels before any image was held out."""
        return self._whole or self

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of their ids."""
        return tuple(self.cats[category_id]["name"] for category_id in sorted(self.cats))

    @property
    def class_names(self) -> dict[Any, str]:
        return {id: category["name"] for id, category in self.cats.items()}

    @cached_property
    def image_names(self) -> dict[Any, str]:
        """Each image's path from `image_folder`. That is its `file_name`, unless that is stale."""
        names = {id: image["file_name"] for id, image in self.imgs.items()}
        return find_images(self.image_folder, names)

    def image_path(self, image_id: Any) -> Path:
        """Where the image should lie. Labels can be scored without their images, so it may not."""
        return self.image_folder / self.image_names[image_id]

    def image_size(self, image_id: Any) -> tuple[int, int] | None:
        """The width and height that the labels state, if they do."""
        image = self.imgs[image_id]
        return (image["width"], image["height"]) if image["width"] else None

    def keep_images(self, ids: Collection) -> None:
        """Forget the other images, and their boxes."""
        self._keep(set(ids), self.cats)

    def keep_classes(self, names: Sequence[str]) -> None:
        """Forget the other classes, and their boxes."""
        self._keep(self.imgs, match_classes(self.class_names, dict(enumerate(names))))

    def _keep(self, images: Collection, classes: Collection) -> None:
        self.dataset = self.dataset | dict(
            images=[image for id, image in self.imgs.items() if id in images],
            categories=[category for id, category in self.cats.items() if id in classes],
            annotations=[
                box
                for box in self.anns.values()
                if box["image_id"] in images and box["category_id"] in classes
            ],
        )
        with redirect_stdout(None):
            self.createIndex()
        self.img_ann_map, self.cat_img_map = self.imgToAnns, self.catToImgs

    def get_cat_ids(self, cat_names: Sequence[str]) -> list[int]:
        """The file's id for each name, in that order. A class that it lacks gets a new id."""
        ids = match_classes(dict(enumerate(cat_names)), self.class_names)
        absent = {label: name for label, name in enumerate(cat_names) if label not in ids}
        unused = self.cats.keys() - ids.values()
        with_boxes = self.whole.catToImgs
        others = [n for id, n in self.class_names.items() if id in unused and with_boxes[id]]
        if absent and others:
            raise InputError(
                f"{self.path} has no class {some_of(absent.values())}, which the config or the "
                f"checkpoint names, but has {some_of(others)}"
            )
        if others:
            log_once(f"{self.path}: leaving out the classes {some_of(others)}")
        for label, name in absent.items():
            last = max(self.cats, default=0)
            ids[label] = f"{last}+" if isinstance(last, str) else last + 1
            self.cats[ids[label]] = {"id": ids[label], "name": name}
        return [ids[label] for label in range(len(cat_names))]

    def loadCats(self, ids: Any) -> list[dict]:
        return super().loadCats([ids] if isinstance(ids, str) else ids)  # an id, not its letters


@shared_parse
def _parse(path: Path, split: str | None) -> COCO:
    coco = COCO()
    if is_coco_file(path):
        contents = json.loads(path.read_bytes())
        coco.format, coco.image_folder = "COCO", image_folder(path.absolute())
    else:
        labels = read_label_files(path)
        contents = labels.as_coco(split or next(iter(labels.splits)))
        coco.format, coco.image_folder = labels.format, labels.files.root
    contents = {"info": {}, "annotations": [], **contents}
    boxes = _completed(contents["annotations"], path)
    _link(boxes, "image_id", contents["images"])
    _link(boxes, "category_id", contents["categories"])
    contents["annotations"] = [box for box in boxes if not _is_empty(box)]
    coco.empty_boxes = Counter(box["image_id"] for box in boxes if _is_empty(box))
    if coco.empty_boxes:
        log_once(f"{path}: dropped {coco.empty_boxes.total()} empty boxes", WARNING)
    contents["categories"] = _real_categories(contents)
    coco.dataset = contents
    with redirect_stdout(None):
        coco.createIndex()
    if faults := _faults(coco):
        raise InputError(f"{path} has {'; '.join(faults)}")
    require_pixels([annotation["bbox"] for annotation in contents["annotations"]], path)
    for image in coco.imgs.values():
        image["file_name"] = _portable(image["file_name"])
        size = {side: int(_number(image.get(side) or 0)) for side in _SIDES}
        image.update(size if min(size.values()) > 0 else dict.fromkeys(_SIDES))
    return coco


def _completed(annotations: list[dict], path: Path) -> list[dict]:
    faulty = []
    without_area = 0
    for number, annotation in enumerate(annotations, 1):
        if (box := _box_of(annotation)) is None:
            faulty.append(annotation.get("id", "?"))
            continue
        _, _, width, height = annotation["bbox"] = box
        area = _number(annotation.get("area"))
        without_area += area <= 0 and not _is_empty(annotation)
        annotation["area"] = area if area > 0 else width * height
        annotation["iscrowd"] = int(_number(annotation.get("iscrowd")) > 0)
        annotation["id"] = number  # pycocotools takes a match with id 0 for none
    if faulty:
        raise ValueError(f"no image, category or bbox of 4 numbers in annotation {some_of(faulty)}")
    if without_area:
        log_once(f"{path}: {without_area} boxes state an area of 0 or less, so their own is used")
    return annotations


def _is_empty(annotation: dict) -> bool:
    return min(annotation["bbox"][2:]) <= 0


def _link(annotations: list[dict], key: str, records: list[dict]) -> None:
    """VIA refers to the image of id 1 as "1"."""
    listed = {record["id"] for record in records}
    unlisted = {annotation[key] for annotation in annotations} - listed
    ids = match_ids(unlisted, listed)
    for annotation in annotations:
        annotation[key] = ids.get(annotation[key], annotation[key])


def _real_categories(contents: dict) -> list[dict]:
    """Roboflow lists the data set itself as a category, the parent of the real ones."""
    categories = contents["categories"]
    used = {annotation["category_id"] for annotation in contents["annotations"]}
    children = Counter(category.get("supercategory") for category in categories)

    def is_placeholder(category: dict) -> bool:
        name = category["name"]
        is_own_parent = category.get("supercategory") == name  # COCO's "person"
        return name in _PLACEHOLDERS or (children[name] > 0 and not is_own_parent)

    return [x for x in categories if x["id"] in used or not is_placeholder(x)]


def _faults(coco: COCO) -> list[str]:
    images = coco.dataset["images"]
    categories = {(category["id"], category["name"]) for category in coco.dataset["categories"]}
    faults = {
        "images without file_name, or with no number as width or height": [
            image["id"] for image in images if not _described(image)
        ],
        "boxes of images that it doesn't list": coco.imgToAnns.keys() - coco.imgs.keys(),
        "boxes of categories that it doesn't list": coco.catToImgs.keys() - coco.cats.keys(),
        f"images with more than {MAX_BOXES_PER_FRAME} boxes": [
            key for key, boxes in coco.imgToAnns.items() if len(boxes) > MAX_BOXES_PER_FRAME
        ],
        "categories without a name": [id for id, name in categories if name in (None, "")],
        "repeated image ids": _repeated([image["id"] for image in images]),
        "repeated class ids": _repeated([id for id, _ in categories]),
        "repeated class names": _repeated([coco.cats[id]["name"] for id in sorted(coco.cats)]),
    }
    return [f"{fault}: {some_of(values)}" for fault, values in faults.items() if values]


def _box_of(annotation: dict) -> list[float] | None:
    """None if the annotation is malformed."""
    match annotation:
        case {"image_id": _, "category_id": _, "bbox": [_, _, _, _] as box}:
            numbers = list(map(_number, box))
            return numbers if all(map(math.isfinite, numbers)) else None
    return None


def _described(image: dict) -> bool:
    sides = (_number(image.get(side) or 0) for side in _SIDES)
    return "file_name" in image and all(map(math.isfinite, sides))


def _number(value: Any) -> float:
    """Converters from XML leave numbers as text. NaN if it is none."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def _portable(file_name: str) -> str:
    """With forward slashes. Of a path on another machine's drive, only the name can be of use."""
    path = PureWindowsPath(file_name)
    return path.name if path.drive and os.name != "nt" else file_name.replace("\\", "/")


def _repeated(values: Sequence[object]) -> set[object]:
    return {value for value, count in Counter(values).items() if count > 1}
