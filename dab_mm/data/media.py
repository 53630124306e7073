"""Any file of pictures or video: which of the two it is, and its frames."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from dab_mm.data.image_formats import is_image
from dab_mm.data.images import list_pages, read_image, read_pages
from dab_mm.data.video import is_named_as_video, is_video, rate_and_length, read_frames

Kind = Literal["picture", "video"]


@dataclass(frozen=True)
class Media:
    """`frames` gives each frame's number, from 1, and its BGR pixels. A still has the number None.

    A damaged frame's number is left out, and an `InputError` follows the last good frame.
    """

    kind: Kind
    frames: Iterator[tuple[int | None, np.ndarray]]
    frame_rate: float | None = None
    length: int | None = None


def kind_of(path: Path) -> Kind | None:
    """A damaged file has the kind that its name tells, so that reading it reports the fault."""
    if not is_image(path):
        return "video" if is_video(path) else None
    # Pillow takes Motion JPEG for its first frame.
    return "video" if is_named_as_video(path) and is_video(path) else "picture"


def open_media(path: Path) -> Media:
    """Raises an `InputError` if the file is neither a picture nor a video."""
    if kind_of(path) != "picture":
        return Media("video", read_frames(path), *rate_and_length(path))
    pages, frame_rate = list_pages(path)
    if len(pages) > 1:
        return Media("picture", read_pages(path, pages), frame_rate, len(pages))
    return Media("picture", _still(path), length=1)


def _still(path: Path) -> Iterator[tuple[None, np.ndarray]]:
    yield None, read_image(path)
