"""A labelled clip, whatever format it came in. A still image is a clip of one frame."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
from numpy.typing import ArrayLike

from dab_mm.errors import InputError

# MOT16 and MOT17: person on vehicle, static person, distractor, reflection.
_DISTRACTORS = (2, 7, 8, 12)
_NON_MOTORISED_VEHICLE = 6


class Classes(Enum):
    """How much a file of boxes says of their classes."""

    NAMED = auto()
    NUMBERED = auto()
    ABSENT = auto()


@dataclass(frozen=True)
class ClipInfo:
    """What scoring needs to know of a clip, small enough to travel with each frame."""

    name: str
    class_names: Mapping[int, str]  # by category. Any other category is background
    distractors: tuple[int, ...] = ()  # categories on which a prediction is not counted
    copies: tuple[str, ...] = ()  # other names of the same frames
    classes: Classes = Classes.NAMED  # otherwise `class_names` are made up
    source: str = ""  # the folder or the annotation file


@dataclass
class Clip:
    """`truth` and `detections` are `mot_file.ROW`s, sorted by frame."""

    info: ClipInfo
    frames: Sequence[int]  # each image's number in the rows
    images: Sequence[str]
    truth: np.ndarray | None
    frame_rate: float | None = None
    size: tuple[int, int] | None = None  # the width and height that the labels are for
    detections: np.ndarray | None = field(default=None, repr=False)
    is_from_video: bool = False  # then `frames` jump only where a stretch is left out


def benchmark_distractors(clip_name: str) -> tuple[int, ...]:
    """Only the sequences of these benchmarks have distractors, and have only people as objects."""
    if clip_name.startswith("MOT20-"):
        return (*_DISTRACTORS, _NON_MOTORISED_VEHICLE)
    return _DISTRACTORS if clip_name.startswith(("MOT16-", "MOT17-")) else ()


def require_pixels(boxes: ArrayLike, source: object) -> None:
    """Refuse boxes (x, y, width, height) if most of them lie within the first pixel."""
    table = np.reshape(boxes, (-1, 4))
    shares = (abs(table) <= 1).all(1) & (table[:, 2:] % 1 > 0).any(1)
    if 2 * shares.sum() > len(table):
        raise InputError(
            f"{source}: {shares.sum()} of its {len(table)} boxes have no number above 1, so they "
            "seem to be shares of the picture. Give left, top, width and height in pixels"
        )


def nfc(name: str) -> str:
    """macOS stores a letter and its accent as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", str(name))


def common_name(class_name: str) -> str:
    """The name under which a class is matched between a model and a data set."""
    return "person" if class_name == "pedestrian" else nfc(class_name)
