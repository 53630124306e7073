"""MOTChallenge text files: ground truth, detections and results."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

from dab_mm.data.labels.files import read_lines
from dab_mm.data.limits import MAX_BOXES_PER_FRAME, MAX_FRAME_NUMBER
from dab_mm.data.reading import shared_parse
from dab_mm.errors import InputError, some_of

ROW = np.dtype(
    [
        ("frame", np.int64),
        ("id", np.int64),
        ("box", np.float64, 4),  # left, top, width, height
        ("score", np.float64),  # in ground truth, 0 marks a row that is no object
        ("category", np.int64),
        ("visibility", np.float64),
        ("crowd", np.bool_),  # neither an object nor background
    ]
)
PERSON = 1  # the category of a file that has no such column
DECIMALS = 3
CLASS_NAMES_ENDING = ".classes.json"  # NAME.classes.json names the categories of NAME.txt
# A cell that a spreadsheet couldn't compute or show, in any language: #REF!, #N/A, #NAME?, ####.
_FAILED_CELL = re.compile(
    r"""( \#[^\sa-z,;\#]+[!?] | \#N/[A-Z] | \#NV ) "? ( [,;\t] | \ +[-\d\#] | $ )
    | \#+ "? [,;\t] \ * [-\d\#"]""",
    re.VERBOSE,
)


def new_rows(count: int = 0, **columns: object) -> np.ndarray:
    rows = np.zeros(count, ROW)
    for name, values in {"score": 1, "category": PERSON, "visibility": 1, **columns}.items():
        if count:
            rows[name] = values
    return rows


def result_rows(
    frames: ArrayLike,
    ids: np.ndarray,
    corners: np.ndarray,
    scores: np.ndarray,
    categories: ArrayLike,
) -> np.ndarray:
    """Rounded as their file will be, so that the two score alike."""
    corners = corners.astype(np.float64)
    boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(DECIMALS)
    scores = scores.astype(np.float64).round(DECIMALS)
    return new_rows(len(ids), frame=frames, id=ids, box=boxes, score=scores, category=categories)


def by_frame(rows: np.ndarray) -> np.ndarray:
    return rows[np.argsort(rows["frame"], kind="stable")]


def in_frame(rows: np.ndarray, frame: int) -> np.ndarray:
    """The rows of one frame, from `rows` sorted `by_frame`."""
    # `np.searchsorted` would first copy the whole column.
    return rows[bisect_left(rows["frame"], frame) : bisect_right(rows["frame"], frame)]


def corners(rows: np.ndarray) -> np.ndarray:
    return np.hstack([rows["box"][:, :2], rows["box"][:, :2] + rows["box"][:, 2:]])


def read_rows(path: Path) -> np.ndarray:
    """The file's rows, sorted by frame."""
    return read_rows_and_classes(path)[0]


def read_rows_and_classes(path: Path, zero_is_a_class: bool = False) -> tuple[np.ndarray, bool]:
    """The file's rows, sorted by frame, and whether it has a class column."""
    table = _read_table(path)
    if not len(table):
        return new_rows(), False
    if table.shape[1] < 6:
        raise InputError(f"{path}: a row needs frame, id, left, top, width and height")
    counts = table[:, :2]
    faulty = ~np.isfinite(table).all(1) | ((counts % 1 != 0) | (abs(counts) > 2**53)).any(1)
    if faulty.any():
        raise InputError(
            f"{path}: frames and ids must be whole numbers, and all values finite: "
            f"row {some_of(np.flatnonzero(faulty) + 1)}"
        )
    frames, boxes = np.unique(table[:, 0].astype(int), return_counts=True)
    if len(beyond := frames[(frames < 0) | (frames > MAX_FRAME_NUMBER)]):
        raise InputError(
            f"{path}: frames run from 0 to {MAX_FRAME_NUMBER:,}, but it has {some_of(beyond)}"
        )
    if len(crowded := frames[boxes > MAX_BOXES_PER_FRAME]):
        raise InputError(f"{path}: over {MAX_BOXES_PER_FRAME:,} boxes in frame {some_of(crowded)}")
    rows = new_rows(len(table), frame=table[:, 0], id=table[:, 1], box=table[:, 2:6])
    if table.shape[1] > 6:
        rows["score"] = table[:, 6]
    # MOT15 has world coordinates here, and many files -1 or 0 throughout.
    has_classes = table.shape[1] > 7 and _are_categories(table[:, 7], zero_is_a_class)
    if has_classes:
        rows["category"] = table[:, 7]
        if table.shape[1] == 9 and table[:, 8].any():
            rows["visibility"] = np.where(table[:, 8] < 0, 1, table[:, 8])
    return by_frame(rows), has_classes


def _are_categories(column: np.ndarray, zero_is_a_class: bool) -> bool:
    whole = (column >= 0).all() and (column % 1 == 0).all()
    return bool(whole and (zero_is_a_class or column.any()))


@shared_parse
def _read_table(path: Path) -> np.ndarray:
    lines = []
    for number, line in read_lines(path).items():
        values, mark, comment = line.partition("#")
        if _FAILED_CELL.match(mark + comment.rstrip()):
            raise InputError(f"{path}: line {number} holds a spreadsheet's error: {line.strip()}")
        if values := values.strip(" \t,;"):
            lines.append((number, values))
    if lines and not re.search(r"\b\d", lines[0][1]):  # a header
        del lines[0]
    if not lines:
        return np.zeros((0, 0))
    separator = next((mark for mark in ";\t," if mark in lines[0][1]), None)
    if separator != ",":
        point, comma = (next((n for n, line in lines if mark in line), None) for mark in ".,")
        if point and comma:
            raise InputError(
                f"{path}: numbers have a point in line {point} and a comma in line {comma}. "
                "Save them with one decimal mark, and no separator of thousands"
            )
    current = lines[0]

    def rows() -> Iterator[str]:
        nonlocal current
        for current in lines:  # with another separator, any comma is a decimal one
            yield current[1] if separator == "," else current[1].replace(",", ".")

    try:
        return np.loadtxt(rows(), delimiter=separator, quotechar='"', ndmin=2)
    except ValueError as error:
        cause = str(error).split(" at row")[0]  # its count of rows is not that of the lines
        raise InputError(f"{path}: not a MOTChallenge table: line {current[0]}: {cause}") from error


def require_unique_ids(rows: np.ndarray, source: object) -> None:
    keys, counts = np.unique(rows[["frame", "category", "id"]], return_counts=True)
    repeated = keys[counts > 1]
    if repeats := some_of(f"id {id} in frame {frame}" for frame, _, id in repeated):
        hint = ". A box with id -1 is in no track" if -1 in repeated["id"] else ""
        raise InputError(f"{source}: an object has two boxes in a frame: {repeats}{hint}")


def write_results(path: Path, rows: np.ndarray) -> None:
    """As the benchmarks take them. The category is written only if some row is not a person."""
    with path.open("w") as file:
        write_rows(file, rows, with_categories=bool((rows["category"] != PERSON).any()))


def write_rows(file: IO[str], rows: np.ndarray, with_categories: bool) -> None:
    categories = rows["category"] if with_categories else np.full(len(rows), -1)
    table = np.column_stack([rows["frame"], rows["id"], rows["box"], rows["score"], categories])
    np.savetxt(file, table, fmt="%d,%d" + f",%.{DECIMALS}f" * 5 + ",%d,-1,-1")


def write_class_names(path: Path, names: Mapping[int, str]) -> None:
    """The name of each category that was tracked, by its number."""
    path.write_text(json.dumps(names, ensure_ascii=False) + "\n", "utf-8")


def read_class_names(path: Path) -> dict[int, str]:
    try:
        return {int(key): str(name) for key, name in json.loads(path.read_bytes()).items()}
    except (AttributeError, ValueError) as error:
        raise InputError(f'{path}: not class names by number, as in {{"1": "car"}}') from error
