"""``dab-mm detect``: from images, folders and videos to a COCO file and pictures."""

import os
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from dab_mm.apis.detector import NO_ONE_QUERY, NOTHING_TO_EXPLAIN, Detector
from dab_mm.apis.results import Detections
from dab_mm.background import in_background, uninterrupted
from dab_mm.commands.drawings import Drawings
from dab_mm.commands.inputs import Inputs, find_inputs
from dab_mm.commands.outcome import Outcome, fault_of, renamed_line, size_lines, skipped_line
from dab_mm.data.coco_writer import DETECTIONS_FILE, coco_writer
from dab_mm.data.image_formats import format_by_name
from dab_mm.data.images import picture_name
from dab_mm.data.media import open_media
from dab_mm.errors import InputError
from dab_mm.exported.reading import is_export
from dab_mm.exported.runtimes import runtime_for
from dab_mm.inference.resizing import Size, size_of
from dab_mm.outputs import Outputs, digest_of, numbered
from dab_mm.visualization import EXPLANATIONS

PICTURES = "pictures"


class Item(NamedTuple):
    file: Path  # relative to the folder that holds all inputs
    frame: int | None  # or page, from 1
    frame_rate: float | None
    is_moving: bool  # a frame of a video or an animation
    digest: str  # of the file, by which ``dab-mm track`` knows it

    @property
    def name(self) -> str:
        return self.file.as_posix() + ("" if self.frame is None else f"/{self.frame:06}.jpg")


def detect(
    given: Sequence[Path], out: Path, pictures: bool, explain: int | None, **settings: Any
) -> Outcome:
    """`explain` is the index of the detection to explain. `settings` are `Detector`'s."""
    if explain is not None and is_export(settings["checkpoint"]):
        raise InputError(f"{settings['checkpoint']}: {NOTHING_TO_EXPLAIN}")
    if explain is not None and settings.get("tile"):
        raise InputError(f"{NO_ONE_QUERY}, so give either --tile or --explain")
    inputs = find_inputs(given)
    outputs = Outputs(out, "dab-mm detect", *given)
    outputs.claim(DETECTIONS_FILE)
    total = len(inputs.files) if all(map(format_by_name, inputs.files)) else None
    if total and is_export(settings["checkpoint"]) and not settings.get("runtime"):
        settings["runtime"] = runtime_for(total, settings["precision"])
    detector = Detector(**settings)
    classes = {label: detector.classes[label] for label in detector.reported_labels}
    faults: list[BaseException] = []
    sizes: Counter[Size] = Counter()

    with outputs.drafting() as drafts, Drawings(outputs, drafts) as drawings, ExitStack() as files:
        file = files.enter_context(drawings.open_results(drafts / DETECTIONS_FILE))
        best_score_thr = detector.best_score_thr
        coco = files.enter_context(coco_writer(file, classes, best_score_thr=best_score_thr))
        album = _Album(outputs, drawings, inputs, detector.score_thr or None)

        def write(item: Item, found: Detections, explanation: np.ndarray | None) -> None:
            if not coco.images:  # only now is it certain that the earlier results are replaced
                album.remove_earlier()
            columns = found.boxes, found.scores, found.labels
            coco.add(item.name, found.image.shape, *columns, digest=item.digest, frame=item.frame)
            sizes[size_of(found.image)] += 1
            if pictures:
                album.add_picture(item, found)
            if explanation is not None:
                album.add_explanation(item, explanation)

        def explanation_of(item: Item, found: Detections) -> np.ndarray | None:
            try:
                if explain is not None and explain < len(found):
                    return detector.explain(found, explain)
            except Exception as error:
                faults.append(fault_of(f"{inputs.root / item.name}: not explained", error))
            return None

        def save() -> None:
            files.close()
            try:
                drawings.with_room(lambda: outputs.place(drafts / DETECTIONS_FILE, DETECTIONS_FILE))
            finally:
                drawings.finish_videos()

        results = tqdm(_results(detector, inputs, faults), total=total, unit="image", disable=None)
        try:
            with in_background(write) as write_later:
                for item, found in results:
                    write_later(item, found, explanation_of(item, found))
        except KeyboardInterrupt as interrupt:
            faults.append(interrupt)
        if coco.images:
            uninterrupted(save)

    summary = f"Images: {len(coco.images)}. Detections: {coco.num_annotations}."
    summary += size_lines(detector.tiling, sizes, "Images")
    summary += skipped_line(inputs.skipped)
    summary += "".join(renamed_line(out, *names) for names in album.folders.items())
    folders = dict.fromkeys(Path(name).parts[0] for name in drawings.written)
    written = [out / name for name in (DETECTIONS_FILE, *folders)] if coco.images else []
    return Outcome(summary, written, [*faults, *drawings.faults])


def _results(
    detector: Detector, inputs: Inputs, faults: list[BaseException]
) -> Iterator[tuple[Item, Detections]]:
    """Whatever one file or image raises goes to `faults`, and the others carry on."""
    waiting: deque[tuple[Item, np.ndarray]] = deque()

    def read_all() -> Iterator[np.ndarray]:
        for file in inputs.files:
            try:
                for item, image in _read(inputs.root, file):
                    waiting.append((item, image))
                    yield image
            except Exception as error:
                faults.append(fault_of(inputs.root / file, error))

    images = read_all()
    while True:
        try:
            for found in detector.stream(images):
                yield waiting.popleft()[0], found
            return
        except Exception:
            if not waiting:
                raise
        while waiting:  # several were under way, so try each by itself
            item, image = waiting.popleft()
            try:
                yield item, detector(image)
            except FloatingPointError:
                cause = "the model's outputs are not finite on"
                faults.append(FloatingPointError(f"{cause} {inputs.root / item.name}"))
            except Exception as error:
                faults.append(fault_of(inputs.root / item.name, error))


def _read(root: Path, file: Path) -> Iterator[tuple[Item, np.ndarray]]:
    media = open_media(root / file)
    is_moving = media.kind == "video" or media.frame_rate is not None
    digest_once = cache(digest_of)  # after the first frame, so that the reader reports a bad file
    for number, frame in media.frames:
        yield Item(file, number, media.frame_rate, is_moving, digest_once(root / file)), frame


class _Album:
    """Names the drawings: an image's is an image, and a video's a video."""

    def __init__(
        self, outputs: Outputs, drawings: Drawings, inputs: Inputs, score_thr: float | None
    ) -> None:
        self.folders: dict[str, str] = {}  # from the usual name to the one that was free
        self._outputs, self._drawings, self._score_thr = outputs, drawings, score_thr
        self._reserved = {path for file in inputs.files for path in (file, *file.parents)}
        self._last_file: Path | None = None
        self._video_name = ""

    def remove_earlier(self) -> None:
        for folder in {Path(name).parts[0] for name in self._outputs.owned()}:
            self._outputs.remove_folder(folder)

    def add_picture(self, item: Item, found: Detections) -> None:
        def draw() -> np.ndarray:
            return found.plot(self._score_thr)

        if item.file != self._last_file:
            self._drawings.finish_videos()
            self._last_file, self._video_name = item.file, ""
        if not item.is_moving:
            self._drawings.add_picture(self._image_name(PICTURES, item), draw)
            return
        if not self._video_name:
            ending = "" if item.file.suffix.lower() == ".mp4" else ".mp4"
            self._video_name = self._free_name(PICTURES, item.file, ending)
        self._drawings.add_frame(self._video_name, item.frame_rate, draw)

    def add_explanation(self, item: Item, picture: np.ndarray) -> None:
        self._drawings.add_picture(self._image_name(EXPLANATIONS, item), lambda: picture)

    def _image_name(self, folder: str, item: Item) -> str:
        ending = picture_name(item.name).removeprefix(item.name)
        return self._free_name(folder, Path(item.name), ending)

    def _free_name(self, usual_folder: str, file: Path, ending: str) -> str:
        """With its `ending`, a name could be that of another input's drawing."""
        if usual_folder not in self.folders:
            self.folders[usual_folder] = self._outputs.free_folder(usual_folder)
        folder, wanted = Path(self.folders[usual_folder]), file.with_name(file.name + ending)
        names = (wanted.with_name(stem + wanted.suffix) for stem in numbered(wanted.stem))
        unreserved = (folder / n for n in names if n == file or n not in self._reserved)
        free = (name for name in unreserved if not os.path.lexists(self._outputs.folder / name))
        return next(free).as_posix()
