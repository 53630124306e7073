"""What the commands read frames from: a video, a folder of frames, a stream or a camera."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import cv2

from dab_mm.data import live, mot_sequences, urls
from dab_mm.data.frames import Footage, Frame, Frames
from dab_mm.data.images import images_in, read_image
from dab_mm.data.media import Media, kind_of, open_media
from dab_mm.data.stream import open_stream
from dab_mm.data.video import open_video
from dab_mm.errors import InputError, some_of


def open_footage(source: str) -> Footage:
    """`source` is a path, a URL, or a camera's number."""
    if urls.scheme_of(source):
        return open_stream(source)
    path = Path(source)
    if path.is_file():
        return _picture(path) if kind_of(path) == "picture" else open_video(path)
    if path.is_dir():
        return _folder(path.absolute())
    if source.isdecimal():
        return _camera(int(source))
    raise InputError(f"{source}: no such file or folder")


def _picture(path: Path) -> Footage:
    media = open_media(path)
    return Footage(path.stem, _pages(path, media), media.frame_rate, media.length, [path])


def _folder(folder: Path) -> Footage:
    if mot_sequences.is_sequence(folder):
        if video := mot_sequences.video_of(folder):
            footage = open_video(video)
            frame_rate = mot_sequences.frame_rate(folder) or footage.frame_rate
            return replace(footage, name=folder.name, frame_rate=frame_rate)
        clip = mot_sequences.read_sequence(folder)
        images, frame_rate = list(map(Path, clip.images)), clip.frame_rate
        frames = _read_images(images, clip.frames)
    elif images := images_in(folder):
        frames, frame_rate = _read_images(images), None
    else:
        raise InputError(f"{folder}: holds no images, and is no MOTChallenge sequence")
    others = set(images[0].parent.iterdir()).difference(images)
    skipped = sum(path.is_file() for path in others)
    return Footage(folder.name, frames, frame_rate, len(images), images, skipped=skipped)


def _read_images(images: list[Path], numbers: Sequence[int] | None = None) -> Frames:
    """Each good frame, and then an `InputError` that names the others.

    Without `numbers`, frames are counted from 1, and each page of a file is a frame.
    """
    faults, first = [], 1
    for index, path in enumerate(images):
        num_pages = 1
        try:
            if numbers:
                yield Frame(numbers[index], read_image(path), file=path)
            else:
                media = open_media(path)
                num_pages = media.length or 1
                yield from _pages(path, media, first)
        except InputError as error:
            faults.append(error)
        first += num_pages
    if faults:
        raise InputError(some_of(faults))


def _pages(path: Path, media: Media, first: int = 1) -> Frames:
    for page, pixels in media.frames:
        yield Frame(first + (page or 1) - 1, pixels, file=path, page=page)


def _camera(number: int) -> Footage:
    camera = cv2.VideoCapture(number)
    if not camera.isOpened():
        raise InputError(f"camera {number} can't be opened, and there is no file of that name")

    def read() -> Frames:
        """In dim light a camera falls short of its stated rate, so each frame is timed."""
        elapsed = live.stopwatch()
        try:
            for index in count(1):
                if (pixels := camera.read()[1]) is None:
                    return
                yield Frame(index, pixels, elapsed())
        finally:
            camera.release()

    frame_rate = max(camera.get(cv2.CAP_PROP_FPS), 0) or None
    frames = live.keeping_up(read(), f"camera {number}")
    return Footage(f"camera{number}", frames, frame_rate, is_live=True)
