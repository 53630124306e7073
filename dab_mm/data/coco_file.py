"""COCO annotation files, as labelling tools write them."""

import json
import logging
import math
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path, PureWindowsPath
from typing import Any

from mmdet.datasets.api_wrappers import COCO
from mmengine.logging import print_log

from dab_mm.data.clip import composed
from dab_mm.data.limits import MOST_BOXES_IN_A_FRAME
from dab_mm.errors import InputError, some_of

_SIDES = ("width", "height")


class CocoFile(COCO):
    """pycocotools' view of a file, with what it needs filled in and classes found by name."""

    def __init__(self, path: str | Path) -> None:
        super().__init__()
        self.path = path
        try:
            self.dataset = {"info": {}, "annotations": [], **json.loads(Path(path).read_bytes())}
            self._complete_annotations()
            self._drop_unused_parents()
            with redirect_stdout(None):
                self.createIndex()
            faults = self._faults()
        except KeyError as error:
            raise InputError(f"{path}: not a COCO annotation file: {error} is missing") from error
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from error
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"{path}: not a COCO annotation file: {error}") from error
        if faults:
            raise InputError(f"{path} has {'; '.join(faults)}")
        for image in self.imgs.values():
            image["file_name"] = _portable(image["file_name"])
            image.update({side: int(_number(image[side])) for side in _SIDES})
        self.img_ann_map, self.cat_img_map = self.imgToAnns, self.catToImgs

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of their ids."""
        return tuple(self.cats[category_id]["name"] for category_id in sorted(self.cats))

    def get_cat_ids(self, cat_names: Sequence[str]) -> list[int]:
        """The file's id for each name, in that order. A class that it lacks gets a new id."""
        cat_names = list(map(composed, cat_names))
        ids = {composed(category["name"]): category["id"] for category in self.cats.values()}
        absent = [name for name in cat_names if name not in ids]
        others = [name for name in ids if name not in cat_names and self.catToImgs[ids[name]]]
        if absent and others:
            raise InputError(
                f"{self.path} has no class {some_of(absent)}, which the config or the checkpoint "
                f"names, but has {some_of(others)}"
            )
        if others:
            print_log(f"{self.path}: leaving out the classes {some_of(others)}", "current")
        for name in absent:
            last = max(self.cats, default=0)
            ids[name] = f"{last}+" if isinstance(last, str) else last + 1
            self.cats[ids[name]] = {"id": ids[name], "name": name}
        return [ids[name] for name in cat_names]

    def loadCats(self, ids: Any) -> list[dict]:
        return super().loadCats([ids] if isinstance(ids, str) else ids)  # an id, not its letters

    def _complete_annotations(self) -> None:
        kept: list[dict] = []
        faulty = []
        for annotation in self.dataset["annotations"]:
            if (box := _box_of(annotation)) is None:
                faulty.append(annotation.get("id", "?"))
                continue
            _, _, width, height = annotation["bbox"] = box
            if width > 0 and height > 0:
                area = _number(annotation.get("area"))
                annotation["area"] = width * height if math.isnan(area) else area
                annotation["iscrowd"] = int(_number(annotation.get("iscrowd")) > 0)
                annotation["id"] = len(kept) + 1  # pycocotools takes a match with id 0 for none
                kept.append(annotation)
        if faulty:
            raise ValueError(
                f"no image, category or bbox of 4 numbers in annotation {some_of(faulty)}"
            )
        if dropped := len(self.dataset["annotations"]) - len(kept):
            print_log(f"{self.path}: dropped {dropped} empty boxes", "current", logging.WARNING)
        self.dataset["annotations"] = kept

    def _drop_unused_parents(self) -> None:
        """Roboflow lists the data set itself as a category, the parent of the real ones."""
        categories = self.dataset["categories"]
        used = {annotation["category_id"] for annotation in self.dataset["annotations"]}
        children = Counter(category.get("supercategory") for category in categories)
        self.dataset["categories"] = [
            category
            for category in categories
            if category["id"] in used
            or not children[category["name"]]
            or category.get("supercategory") == category["name"]  # COCO's own "person"
        ]

    def _faults(self) -> list[str]:
        images = self.dataset["images"]
        faults = {
            "images without file_name, width or height": [
                image["id"] for image in images if not _described(image)
            ],
            "boxes of images that it doesn't list": self.imgToAnns.keys() - self.imgs.keys(),
            "boxes of categories that it doesn't list": self.catToImgs.keys() - self.cats.keys(),
            f"images with more than {MOST_BOXES_IN_A_FRAME} boxes": [
                key for key, boxes in self.imgToAnns.items() if len(boxes) > MOST_BOXES_IN_A_FRAME
            ],
            "repeated image ids": _repeated([image["id"] for image in images]),
            "repeated class names": _repeated(self.classes),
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
    return "file_name" in image and all(math.isfinite(_number(image.get(side))) for side in _SIDES)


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
