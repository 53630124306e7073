"""Footage and its frames, wherever they come from."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

DEFAULT_FRAME_RATE = 30


class Frame(NamedTuple):
    number: int  # from 1; a damaged or dropped frame's number is left out
    pixels: np.ndarray  # [H, W, 3], BGR
    seconds: float | None = None  # since frame 1, if the footage tells
    file: Path | None = None
    page: int | None = None  # its number within `file`, unless that is a single picture


Frames = Generator[Frame, None, None]


@dataclass(frozen=True)
class Footage:
    name: str
    frames: Frames
    frame_rate: float | None = None
    length: int | None = None
    files: Sequence[Path] = ()  # that hold its frames
    is_live: bool = False  # it drops the frames that are not taken in time
    is_blank: bool = False  # its frames have numbers, but no pixels
    skipped: int = 0  # how many files in its folder are hidden, or not pictures

    def at_rate(self, frame_rate: float) -> "Footage":
        """With this steady rate, in place of its own rate and timestamps."""
        frames = (frame._replace(seconds=None) for frame in self.frames)
        return replace(self, frames=frames, frame_rate=frame_rate)

    def seconds_at(self, frame: Frame) -> float:
        if frame.seconds is not None:
            return frame.seconds
        return (frame.number - 1) / (self.frame_rate or DEFAULT_FRAME_RATE)

    def rate_at(self, frame: Frame) -> float | None:
        """The stated rate, or else the mean so far, once there is a second to measure."""
        if self.frame_rate or frame.seconds is None or frame.seconds < 1:
            return self.frame_rate
        return (frame.number - 1) / frame.seconds
