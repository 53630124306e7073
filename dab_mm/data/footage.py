"""What the commands read frames from: a video, a folder of frames, a sequence or a camera."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from dab_mm.data import mot_sequences
from dab_mm.data.images import images_in, read_image
from dab_mm.data.video import read_video
from dab_mm.errors import InputError


@dataclass(frozen=True)
class Footage:
    name: str
    frames: Iterator[tuple[int, np.ndarray]]  # each frame's number, and its BGR pixels
    frame_rate: float | None = None
    length: int | None = None
    is_blank: bool = False  # its frames have numbers, but no pixels


def open_footage(source: str) -> Footage:
    """`source` is a path, or a camera's number."""
    path = Path(source)
    if path.is_file():
        frames, frame_rate, length = read_video(path)
        return Footage(path.stem, enumerate(frames, 1), frame_rate, length)
    if path.is_dir():
        return _folder(path.absolute())
    if source.isdecimal():
        return _camera(int(source))
    raise InputError(f"{source}: no such file or folder")


def _folder(folder: Path) -> Footage:
    if mot_sequences.is_sequence(folder):
        clip = mot_sequences.read_sequence(folder)
        frames = zip(clip.frames, map(read_image, clip.images), strict=True)
        return Footage(folder.name, frames, clip.frame_rate, len(clip.frames))
    if not (images := images_in(folder)):
        raise InputError(f"{folder}: holds no images, and is no MOTChallenge sequence")
    return Footage(folder.name, enumerate(map(read_image, images), 1), length=len(images))


def _camera(number: int) -> Footage:
    camera = cv2.VideoCapture(number)
    if not camera.isOpened():
        raise InputError(f"camera {number} can't be opened, and there is no file of that name")

    def frames() -> Iterator[np.ndarray]:
        try:
            while (frame := camera.read()[1]) is not None:
                yield frame
        finally:
            camera.release()

    frame_rate = max(camera.get(cv2.CAP_PROP_FPS), 0) or None
    return Footage(f"camera{number}", enumerate(frames(), 1), frame_rate)
