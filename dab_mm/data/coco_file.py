"""COCO annotation files, as labelling tools write them."""

import json
import math
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from copy import copy
from logging import WARNING
from pathlib import Path, PureWindowsPath
from typing import Any

from mmdet.datasets.api_wrappers import COCO

from dab_mm.data.clip import require_pixels
from dab_mm.data.folders import image_folder
from dab_mm.data.limits import MAX_BOXES_PER_FRAME
from dab_mm.data.names import match_classes, match_ids
from dab_mm.data.reading import log_once, shared_parse
from dab_mm.errors import InputError, some_of

_SIDES = ("width", "height")


class CocoFile(COCO):
    """pycocotools' view of a file, with what it needs filled in and classes found by name.

    An image's `width` and `height` are both None if the file doesn't give its size. Within
    `reading_once`, views of one file share their records, but not their indexes.
    """

    def __init__(self, path: str | Path) -> None:
        super().__init__()
        try:
            parsed = _parse(Path(path))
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
        self.path = path
        self.img_ann_map, self.cat_img_map = self.imgToAnns, self.catToImgs

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of their ids."""
        return tuple(self.cats[category_id]["name"] for category_id in sorted(self.cats))

    @property
    def class_names(self) -> dict[Any, str]:
        return {id: category["name"] for id, category in self.cats.items()}

    def image_path(self, image_id: Any) -> Path:
        """Where the image should lie. Labels can be scored without their images, so it may not."""
        return image_folder(Path(self.path).absolute()) / self.imgs[image_id]["file_name"]

    def get_cat_ids(self, cat_names: Sequence[str]) -> list[int]:
        """The file's id for each name, in that order. A class that it lacks gets a new id."""
        ids = match_classes(dict(enumerate(cat_names)), self.class_names)
        absent = {label: name for label, name in enumerate(cat_names) if label not in ids}
        unused = self.cats.keys() - ids.values()
        others = [n for id, n in self.class_names.items() if id in unused and self.catToImgs[id]]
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
def _parse(path: Path) -> COCO:
    contents = {"info": {}, "annotations": [], **json.loads(path.read_bytes())}
    contents["annotations"] = _completed(contents["annotations"], path)
    _link(contents["annotations"], "image_id", contents["images"])
    _link(contents["annotations"], "category_id", contents["categories"])
    contents["categories"] = _without_unused_parents(contents)
    coco = COCO()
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
    kept: list[dict] = []
    faulty = []
    without_area = 0
    for annotation in annotations:
        if (box := _box_of(annotation)) is None:
            faulty.append(annotation.get("id", "?"))
            continue
        _, _, width, height = annotation["bbox"] = box
        if width > 0 and height > 0:
            area = _number(annotation.get("area"))
            without_area += area <= 0
            annotation["area"] = area if area > 0 else width * height
            annotation["iscrowd"] = int(_number(annotation.get("iscrowd")) > 0)
            annotation["id"] = len(kept) + 1  # pycocotools takes a match with id 0 for none
            kept.append(annotation)
    if faulty:
        raise ValueError(f"no image, category or bbox of 4 numbers in annotation {some_of(faulty)}")
    if dropped := len(annotations) - len(kept):
        log_once(f"{path}: dropped {dropped} empty boxes", WARNING)
    if without_area:
        log_once(f"{path}: {without_area} boxes state an area of 0 or less, so their own is used")
    return kept


def _link(annotations: list[dict], key: str, records: list[dict]) -> None:
    """VIA refers to the image of id 1 as "1"."""
    listed = {record["id"] for record in records}
    unlisted = {annotation[key] for annotation in annotations} - listed
    ids = match_ids(unlisted, listed)
    for annotation in annotations:
        annotation[key] = ids.get(annotation[key], annotation[key])


def _without_unused_parents(contents: dict) -> list[dict]:
    """Roboflow lists the data set itself as a category, the parent of the real ones."""
    categories = contents["categories"]
    used = {annotation["category_id"] for annotation in contents["annotations"]}
    children = Counter(category.get("supercategory") for category in categories)
    return [
        category
        for category in categories
        if category["id"] in used
        or not children[category["name"]]
        or category.get("supercategory") == category["name"]  # COCO's own "person"
    ]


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
