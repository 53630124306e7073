"""What the commands read frames from: a video, a folder of frames, a sequence or a camera."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from dab_mm.data import mot_sequences
from dab_mm.data.images import images_in, read_image
from dab_mm.data.media import Media, open_media
from dab_mm.errors import InputError, some_of


@dataclass(frozen=True)
class Footage:
    name: str
    frames: Iterator[tuple[int, np.ndarray]]  # each frame's number, and its BGR pixels
    frame_rate: float | None = None
    length: int | None = None
    is_blank: bool = False  # its frames have numbers, but no pixels
    skipped: int = 0  # how many files in its folder are hidden, or not pictures


def open_footage(source: str) -> Footage:
    """`source` is a path, or a camera's number."""
    path = Path(source)
    if path.is_file():
        media = open_media(path)
        return Footage(path.stem, _numbered_from(1, media), media.frame_rate, media.length)
    if path.is_dir():
        return _folder(path.absolute())
    if source.isdecimal():
        return _camera(int(source))
    raise InputError(f"{source}: no such file or folder")


def _folder(folder: Path) -> Footage:
    if mot_sequences.is_sequence(folder):
        clip = mot_sequences.read_sequence(folder)
        images, frame_rate = list(map(Path, clip.images)), clip.frame_rate
        frames = _read_images(images, clip.frames)
    elif images := images_in(folder):
        frames, frame_rate = _read_images(images), None
    else:
        raise InputError(f"{folder}: holds no images, and is no MOTChallenge sequence")
    others = set(images[0].parent.iterdir()).difference(images)
    skipped = sum(path.is_file() for path in others)
    return Footage(folder.name, frames, frame_rate, len(images), skipped=skipped)


def _read_images(
    images: list[Path], numbers: Sequence[int] | None = None
) -> Iterator[tuple[int, np.ndarray]]:
    """Each good frame, and then an `InputError` that names the others.

    Without `numbers`, frames are counted from 1, and each page of a file is a frame.
    """
    faults, first = [], 1
    for index, path in enumerate(images):
        num_pages = 1
        try:
            if numbers:
                yield numbers[index], read_image(path)
            else:
                media = open_media(path)
                num_pages = media.length or 1
                yield from _numbered_from(first, media)
        except InputError as error:
            faults.append(error)
        first += num_pages
    if faults:
        raise InputError(some_of(faults))


def _numbered_from(first: int, media: Media) -> Iterator[tuple[int, np.ndarray]]:
    for number, frame in media.frames:
        yield first + (number or 1) - 1, frame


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
