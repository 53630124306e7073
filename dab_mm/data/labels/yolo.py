"""YOLO: a text file for each image, with a row for each box or polygon, in shares of the image."""

import json
import math
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from dab_mm.data.images import ImageSizes
from dab_mm.data.labels.files import Files, read_lines, remark
from dab_mm.data.labels.label_files import LabelFiles, Size, Splits
from dab_mm.errors import InputError

_NAME_FILES = ("classes.txt", "*.names", "_darknet.labels", "notes.json")
_SEPARATOR = re.compile(r"\s*;\s*|,?\s+")  # any other comma is a decimal one
_STARTS_AS_A_ROW = re.compile(rb"\W*\d+([\s,;]+[-\d.e]+){4}")
_SLACK = 0.01  # by which rounding may take a number past 0 or 1, as Ultralytics allows
_DECIMALS = 2  # of a pixel. The rest is the rounding of the file's shares


class _Row(NamedTuple):
    label: int
    corners: tuple[float, float, float, float]


class YoloLabels(LabelFiles):
    """`classes`, `splits` and `has_keypoints` are what a data.yaml says, if there is one."""

    format = "YOLO"

    def __init__(
        self,
        source: Path,
        files: Files,
        classes: dict[int, str] | None = None,
        splits: Splits | None = None,
        has_keypoints: bool = False,
    ) -> None:
        super().__init__(source, files)
        classes = classes or _find_class_names(files)
        pairs = files.pairs(".txt")
        self._refuse_orphans(orphans_in(files), pairs)
        read = partial(_read_rows, classes=classes, has_keypoints=has_keypoints)
        self._rows = {pairs[name]: rows for name, rows in files.read_each(read, pairs).items()}
        self.classes = classes or self._numbered_classes()
        if splits:
            self._set_splits(splits, self._rows)
        else:
            self._find_splits(self._images_beside(self._rows), self._rows)

    def _numbered_classes(self) -> dict[int, str]:
        labels = sorted({row.label for rows in self._rows.values() for row in rows})
        classes = {label: f"class {label}" for label in labels}
        fate = "named by number, as there is no data.yaml or classes.txt"
        remark(self.source, fate, classes.values())
        return classes

    def _in_pixels(self, image: str, sizes: ImageSizes) -> tuple[Size, list[dict]]:
        width, height = sizes.upright
        annotations = []
        for label, (left, top, right, bottom) in self._rows.get(image, ()):
            box = left * width, top * height, (right - left) * width, (bottom - top) * height
            x, y, w, h = (round(value, _DECIMALS) for value in box)
            annotations.append(dict(category_id=label, bbox=[x, y, w, h], area=w * h))
        return sizes.upright, annotations


def orphans_in(files: Files) -> list[str]:
    """The text files that hold boxes and have no image. Others are lists, names or notes."""
    unpaired = (name for name in files.ending_in(".txt") if name not in files.pairs(".txt"))
    return [name for name in unpaired if _starts_as_a_row(files.root / name)]


def _starts_as_a_row(path: Path) -> bool:
    with path.open("rb") as file:  # in any encoding, since a stray note is not ours to refuse
        return bool(_STARTS_AS_A_ROW.match(file.read(256).replace(b"\0", b"")))


def _read_rows(path: Path, classes: Mapping[int, str], has_keypoints: bool) -> list[_Row]:
    rows = []
    for number, line in read_lines(path).items():
        try:
            if numbers := _numbers(line):
                rows.append(_row(numbers[:5] if has_keypoints else numbers, classes))
        except ValueError as error:
            raise InputError(f"{path}: line {number}: {error}") from error
    return rows


def _numbers(line: str) -> list[float]:
    fields = _SEPARATOR.split(line := line.strip(",; \t"))
    if len(fields) == 1:
        fields = line.split(",") if line else []
    try:
        return [float(field.strip('"').replace(",", ".")) for field in fields]
    except ValueError:
        raise ValueError(f"it must hold only numbers, but is: {line[:60]}") from None


def _row(numbers: list[float], classes: Mapping[int, str]) -> _Row:
    label, *values = numbers
    if not math.isfinite(label) or label < 0 or label % 1:
        raise ValueError(f"the class {label:g} is not a whole number from 0")
    if classes and label not in classes:
        known = f"{min(classes)} to {max(classes)}"
        raise ValueError(f"the class {label:g} has no name. The names are of the classes {known}")
    if len(values) == 5:  # the last is a score, or a track's id
        del values[4]
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"it has {len(numbers)} numbers. A row is a class, and then a box's centre, width and "
            "height, or a polygon's points"
        )
    if outside := [value for value in values if not -_SLACK <= value <= 1 + _SLACK]:
        raise ValueError(f"{outside[0]:g} is outside 0 to 1. Give shares of the image, not pixels")
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return _Row(int(label), (min(xs), min(ys), max(xs), max(ys)))
    x, y, width, height = values
    return _Row(int(label), (x - width / 2, y - height / 2, x + width / 2, y + height / 2))


def _find_class_names(files: Files) -> dict[int, str]:
    """labelImg leaves a list in each folder that it has labelled, so there may be several."""
    classes: dict[int, str] = {}
    for name in files.ending_in(".txt", ".names", ".labels", ".json"):
        if name in files.pairs(".txt") or not any(
            map(PurePosixPath(name.lower()).match, _NAME_FILES)
        ):
            continue
        for label, class_name in _read_class_names(files.root / name).items():
            if classes.setdefault(label, class_name) != class_name:
                raise InputError(
                    f"{files.root / name}: calls class {label} {class_name}, but another file of "
                    f"names calls it {classes[label]}"
                )
    return classes


def _read_class_names(path: Path) -> dict[int, str]:
    if path.suffix.lower() != ".json":
        return {number - 1: name for number, name in read_lines(path).items()}
    try:
        categories = json.loads(path.read_bytes())["categories"]
        return {int(category["id"]): str(category["name"]).strip() for category in categories}
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: not Label Studio's list of categories: {error!r}") from error
