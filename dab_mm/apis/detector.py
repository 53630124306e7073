"""Detecting objects, with no knowledge of MMDetection."""

from collections.abc import Iterable, Iterator
from io import IOBase
from logging import WARNING
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from mmengine import Config
from mmengine.logging import print_log

from dab_mm.apis.predictor import Predictor
from dab_mm.apis.results import PICTURE_SCORE_THR, Detections
from dab_mm.background import prefetch
from dab_mm.data.footage import open_footage
from dab_mm.data.frames import Footage
from dab_mm.data.images import ImageSource, as_bgr
from dab_mm.errors import InputError, require_score_threshold
from dab_mm.visualization.explanations import explain_detection

GPU_BATCH_SIZE = 8
_BATCHES_SORTED_TOGETHER = 4


class Detector:
    """Finds objects in files or their bytes, PIL images, or uint8 BGR arrays [H, W, 3].

    Args:
        checkpoint: This and the next three are as for `load_model`.
        classes: Report only the classes of these names.
        score_thr: Report only detections of at least this score.
        batch_size: By default 8 on a GPU, and 1 on a CPU, where padding costs more than it saves.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        config: str | Path | Config | None = None,
        device: str | torch.device | None = None,
        precision: str = "fp32",
        classes: Iterable[str] | None = None,
        score_thr: float = 0.0,
        batch_size: int | None = None,
    ) -> None:
        require_score_threshold(score_thr)
        self._predictor = Predictor(checkpoint, config, device, precision, classes)
        if self._predictor.is_tracker:
            raise InputError(
                f"{checkpoint}: is a tracker's checkpoint, for Tracker and dab-mm track"
            )
        self.model, self.classes = self._predictor.model, self._predictor.classes
        self.reported_labels, self.score_thr = self._predictor.wanted_labels, score_thr
        stored_thr = self.model.best_score_thr
        self._picture_thr = PICTURE_SCORE_THR if stored_thr is None else score_thr or stored_thr
        self.batch_size = batch_size or (
            1 if next(self.model.parameters()).is_cpu else GPU_BATCH_SIZE
        )

    @overload
    def __call__(self, images: ImageSource) -> Detections: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, images: Iterable[ImageSource]) -> list[Detections]: ...
    def __call__(self, images: Any) -> Detections | list[Detections]:
        """One image's detections, or a list for several."""
        if _are_several(images):
            return list(self.stream(images))
        return self._detect([self._prepare(images)])[0]

    def stream(self, images: Iterable[ImageSource] | str | Path) -> Iterator[Detections]:
        """The detections of each image in turn, or of each frame of a folder or a video. The next
        images are read while the model runs.
        """
        if isinstance(images, str | Path):
            images = _frames_of(str(images))
        prepared = map(self._prepare, images)
        count = self.batch_size * _BATCHES_SORTED_TOGETHER if self.batch_size > 1 else 1
        for group in prefetch(_groups(prepared, count)):
            yield from self._detect(group)

    def explain(self, detections: Detections, index: int = 0) -> np.ndarray:
        """A BGR picture of how one detection's anchor moved, and of where it attended."""
        _, packed = self._prepare(detections.image)
        return explain_detection(self.model, packed, detections.image, detections.boxes[index])

    def _prepare(self, source: ImageSource) -> tuple[np.ndarray, dict]:
        image = as_bgr(source)
        return image, self._predictor.prepare(image)

    def _detect(self, group: list[tuple[np.ndarray, dict]]) -> list[Detections]:
        """Images of like shape share a batch, so that little of it is padding."""
        aspect_ratios = [image.shape[0] / image.shape[1] for image, _ in group]
        order = sorted(range(len(group)), key=aspect_ratios.__getitem__)
        results = {}
        for start in range(0, len(order), self.batch_size):
            batch = order[start : start + self.batch_size]
            samples = self._predictor.predict([group[index][1] for index in batch])
            for index, sample in zip(batch, samples, strict=True):
                found = sample.pred_instances.numpy()
                kept = found.scores >= self.score_thr
                columns = found.bboxes[kept], found.scores[kept], found.labels[kept]
                image = group[index][0]
                results[index] = Detections(*columns, self.classes, image, self._picture_thr)
        return [results[index] for index in range(len(group))]


def _are_several(images: Any) -> bool:
    if isinstance(images, ImageSource | IOBase):  # an open file would be taken for its lines
        return getattr(images, "ndim", 0) == 4
    return isinstance(images, Iterable) or hasattr(images, "__getitem__")


def _frames_of(source: str) -> Iterator[np.ndarray]:
    footage = open_footage(source)
    if footage.skipped:
        message = f"{source}: files skipped as hidden, or not pictures: {footage.skipped}"
        print_log(message, "current", WARNING)
    return _pixels_of(footage)


def _pixels_of(footage: Footage) -> Iterator[np.ndarray]:
    num_dropped = 0
    try:
        for count, frame in enumerate(footage.frames, 1):
            num_dropped = frame.number - count
            yield frame.pixels
    finally:
        if footage.is_live and num_dropped:
            message = f"{footage.name}: frames dropped to keep up: {num_dropped}"
            print_log(message, "current", WARNING)


def _groups(items: Iterator, size: int) -> Iterator[list]:
    """Lists of up to `size` items. An `InputError` comes after all the items before it."""
    group = []
    try:
        for item in items:
            group.append(item)
            if len(group) == size:
                yield group
                group = []
    except InputError:
        yield group
        raise
    yield group
