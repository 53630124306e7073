"""Pascal VOC: an XML file for each image, with its boxes' corners in pixels."""

import math
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from dab_mm.data.clip import nfc
from dab_mm.data.images import ImageSizes
from dab_mm.data.labels.files import Files, remark
from dab_mm.data.labels.label_files import LabelFiles, Size
from dab_mm.data.names import match_files
from dab_mm.errors import InputError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_SLACK = 2  # pixels by which a box may pass the edge: some tools count from 1


class _Object(NamedTuple):
    name: str
    box: list[float]  # left, top, width, height
    is_difficult: bool


class _Annotation(NamedTuple):
    path: Path
    file_name: str
    size: tuple[float, float]  # NaN where it isn't stated
    objects: list[_Object]


class VocLabels(LabelFiles):
    format = "Pascal VOC"

    def __init__(self, files: Files, annotations: dict[str, _Annotation]) -> None:
        super().__init__(files.root, files)
        pairs = self._pair(annotations)
        self._refuse_orphans([name for name in annotations if name not in pairs], pairs)
        self._annotations = {image: annotations[name] for name, image in pairs.items()}
        names = {item.name for each in self._annotations.values() for item in each.objects}
        self.classes = dict(enumerate(sorted(names), 1))
        self._ids = {name: id for id, name in self.classes.items()}
        self._resized: list[str] = []
        self._find_splits(list(self._annotations), self._annotations)

    @classmethod
    def find(cls, files: Files) -> "VocLabels | None":
        read = files.read_each(_read, files.ending_in(".xml"))
        annotations = {name: found for name, found in read.items() if found}
        return cls(files, annotations) if annotations else None

    def _pair(self, annotations: dict[str, _Annotation]) -> dict[str, str]:
        """By the XML file's own name first, because <filename> is stale after any renaming."""
        pairs = {x: image for x, image in self.files.pairs(".xml").items() if x in annotations}
        stated = {x: each.file_name for x, each in annotations.items() if x not in pairs}
        free = set(self.files.images).difference(pairs.values())
        try:
            return pairs | match_files(stated, {image: image for image in free})
        except InputError:  # those labels are then reported by name
            return pairs

    def as_coco(self, split: str) -> dict[str, Any]:
        self._resized.clear()
        contents = super().as_coco(split)
        remark(self.source, "the image's own size is used, as <size> is wrong", self._resized)
        return contents

    def _in_pixels(self, image: str, sizes: ImageSizes) -> tuple[Size, list[dict]]:
        if image not in self._annotations:
            return sizes.upright, []
        annotation = self._annotations[image]
        size = sizes.stored if annotation.size == sizes.stored else sizes.upright
        if size != annotation.size:
            _require_boxes_within(size, annotation)
            self._resized.append(self.files.name_of(annotation.path))
        return size, [
            dict(category_id=self._ids[name], bbox=box, iscrowd=is_difficult, area=box[2] * box[3])
            for name, box, is_difficult in annotation.objects
        ]


def _require_boxes_within(size: Size, annotation: _Annotation) -> None:
    """Boxes beyond the image show that <size> is right, and that the image has changed since."""
    boxes = (item.box for item in annotation.objects)
    excess = max((max(x + w - size[0], y + h - size[1]) for x, y, w, h in boxes), default=0)
    if excess > _SLACK and all(side > 0 for side in annotation.size):
        raise InputError(
            "{}: its boxes are for an image of {:g}x{:g}, but the image is {}x{}. Was it resized "
            "or turned after labelling?".format(annotation.path, *annotation.size, *size)
        )


def _read(path: Path) -> _Annotation | None:
    """None if it is XML of another kind."""
    try:
        root = ElementTree.fromstring(path.read_bytes())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path}: broken XML: {error}") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].casefold()  # without its namespace
    if root.tag != "annotation":
        return None
    elements = enumerate(root.findall("object"), 1)
    objects = [_object(element, f"{path}: object {number}") for number, element in elements]
    size = _number(root, "size/width"), _number(root, "size/height")
    return _Annotation(path, _text(root, "filename"), size, objects)


def _object(element: Element, place: str) -> _Object:
    if not (name := _text(element, "name")):
        raise InputError(f"{place} has no <name>")
    corners = {corner: _number(element, f"bndbox/{corner}") for corner in _CORNERS}
    for corner, value in corners.items():
        if not math.isfinite(value):
            raise InputError(f"{place} has no number as the <{corner}> of its <bndbox>")
    x1, y1, x2, y2 = corners.values()
    box = [min(x1, x2), min(y1, y2), abs(x2 - x1), abs(y2 - y1)]  # drawn from any corner
    is_difficult = (
        _number(element, "difficult") > 0 or _text(element, "difficult").lower() == "true"
    )
    return _Object(nfc(name), box, is_difficult)


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _number(element: Element, path: str) -> float:
    """NaN if it is none."""
    try:
        return float(_text(element, path).replace(",", "."))
    except ValueError:
        return math.nan
