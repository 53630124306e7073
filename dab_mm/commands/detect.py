"""``dab-mm detect``: from images, folders and videos to a COCO file and pictures."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from dab_mm.apis.detector import PICTURE_SCORE_THR, Detections, Detector
from dab_mm.apis.threads import behind
from dab_mm.commands.evaluate import DETECTIONS_FILE
from dab_mm.data.coco_writer import coco_writer
from dab_mm.data.images import natural_order, picture_name, write_image
from dab_mm.data.media import kind_of, open_media
from dab_mm.data.video import video_writer
from dab_mm.errors import InputError
from dab_mm.visualization.hook import EXPLANATIONS

PICTURES = "pictures"


class Item(NamedTuple):
    file: Path  # relative to the folder that holds all inputs
    frame: int | None = None  # in a video, from 1
    frame_rate: float | None = None

    @property
    def name(self) -> str:
        return self.file.as_posix() + ("" if self.frame is None else f"/{self.frame:06}.jpg")


def find_inputs(inputs: Sequence[Path], out: Path) -> tuple[Path, list[Path]]:
    """The folder that holds them all, and their files below it, but for what a run would write."""
    outputs = [_absolute(out / name) for name in (PICTURES, EXPLANATIONS)]
    inputs = list(map(_absolute, inputs))
    files: list[Path] = []
    for path in inputs:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        if any(map(path.is_relative_to, outputs)):
            raise InputError(f"{path}: the pictures would be written over it. Choose another --out")
        found = [path] if path.is_file() else sorted(_media_in(path), key=natural_order)
        if not (found := [f for f in found if not any(map(f.is_relative_to, outputs))]):
            raise InputError(f"{path}: holds no images or videos")
        files += found
    root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in inputs]))
    return root, [file.relative_to(root) for file in dict.fromkeys(files)]


def _absolute(path: Path) -> Path:
    """A file keeps its own name, even if it is a link."""
    return path.parent.resolve() / path.name if path.is_file() else path.resolve()


def _media_in(folder: Path) -> Iterator[Path]:
    for path in folder.rglob("*"):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if not hidden and kind_of(path):
            yield path


def detect_files(
    detector: Detector,
    root: Path,
    files: Sequence[Path],
    out: Path,
    pictures: bool = True,
    explain: int | None = None,
) -> tuple[str, list[BaseException]]:
    """Returns a summary, and what went wrong on the way: unreadable files, NaN and Ctrl-C. All
    else is written.

    `explain` is the index of the detection to explain in each image.
    """
    faults: list[BaseException] = []
    waiting: deque[Item] = deque()

    def images() -> Iterator[np.ndarray]:
        for file in files:
            try:
                for item, image in _read(root, file):
                    waiting.append(item)
                    yield image
            except InputError as error:
                faults.append(error)

    classes = {label: detector.classes[label] for label in detector.reported_labels}
    with coco_writer(out / DETECTIONS_FILE, classes) as coco, _Album(out / PICTURES) as album:

        def write(item: Item, found: Detections) -> None:
            coco.add(item.name, found.image.shape, found.boxes, found.scores, found.labels)
            if pictures:
                album.add(item, found.plot(detector.score_thr or PICTURE_SCORE_THR))

        total = len(files) if all(kind_of(root / f) == "picture" for f in files) else None
        with behind(write) as write_later:
            try:
                for found in tqdm(
                    detector.stream(images()), total=total, unit="image", disable=None
                ):
                    write_later(item := waiting.popleft(), found)
                    if explain is not None and explain < len(found):
                        write_image(
                            out / EXPLANATIONS / item.name, detector.explain(found, explain)
                        )
            except KeyboardInterrupt as interrupt:
                faults.append(interrupt)
            except FloatingPointError:
                where = f"at or soon after {root / waiting[0].name}"
                faults.append(InputError(f"the model's outputs are not finite {where}"))
    return f"Images: {coco.counts['images']}. Detections: {coco.counts['annotations']}.", faults


def _read(root: Path, file: Path) -> Iterator[tuple[Item, np.ndarray]]:
    media = open_media(root / file)
    for number, frame in media.frames:
        yield Item(file, number, media.frame_rate), frame


class _Album(ExitStack):
    """Keeps an image's picture as an image, and a video's pictures as a video."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._file: Path | None = None

    def add(self, item: Item, picture: np.ndarray) -> None:
        if item.frame is None:
            write_image(self.folder / picture_name(item.name), picture)
            return
        if item.file != self._file:
            self._file = item.file
            self.close()
            name = item.file if item.file.suffix == ".mp4" else f"{item.file}.mp4"
            self._write = self.enter_context(video_writer(self.folder / name, item.frame_rate))
        self._write(picture)
