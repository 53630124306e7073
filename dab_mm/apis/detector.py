"""Detecting objects, with no knowledge of MMDetection."""

from collections.abc import Iterable, Iterator
from io import IOBase
from logging import WARNING
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from dab_mm.apis.predictor import labels_of, open_predictor
from dab_mm.apis.results import PICTURE_SCORE_THR, Detections
from dab_mm.apis.tiled_predictor import TiledPredictor, tiles_per_batch
from dab_mm.background import prefetch
from dab_mm.data.footage import open_footage
from dab_mm.data.frames import Footage
from dab_mm.data.images import ImageSource, as_bgr
from dab_mm.errors import InputError, require_score_threshold
from dab_mm.exported.reading import is_export
from dab_mm.inference.tiles import Tiling, require_tile
from dab_mm.log import log

if TYPE_CHECKING:
    import torch
    from mmengine import Config

GPU_BATCH_SIZE = 8
NOTHING_TO_EXPLAIN = "an exported model has no anchors or attention to explain: use its checkpoint"
NO_ONE_QUERY = "a detection that is merged from tiles has no one query to explain"
_BATCHES_SORTED_TOGETHER = 4


class Detector:
    """Finds objects in files or their bytes, PIL images, or uint8 BGR arrays [H, W, 3].

    Args:
        checkpoint: This and the next three are as for `load_model`. It may also be an exported
            ``.onnx`` file, which runs without PyTorch.
        classes: Report only the classes of these names.
        score_thr: Report only detections of at least this score.
        batch_size: By default 8 on a GPU, and 1 on a CPU, where padding costs more than it saves.
        short_side: Resize images to this short side, instead of the model's own. The limit on the
            long side changes in proportion.
        runtime: For an exported model, ``openvino`` or ``onnxruntime``. By default, the first of
            them that is installed.
        tile: Search an image in overlapping square tiles of this side, and as a whole. True is for
            tiles that show objects as large as training did. A batch then consists of tiles.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        config: "str | Path | Config | None" = None,
        device: "str | torch.device | None" = None,
        precision: str = "fp32",
        classes: Iterable[str] | None = None,
        score_thr: float = 0.0,
        batch_size: int | None = None,
        short_side: int | None = None,
        runtime: str | None = None,
        tile: bool | int | None = None,
    ) -> None:
        require_score_threshold(score_thr)
        require_tile(tile)
        predictor = open_predictor(checkpoint, config, device, precision, short_side, runtime)
        if predictor.is_tracker:
            raise InputError(
                f"{checkpoint}: is a tracker's checkpoint, for Tracker and dab-mm track"
            )
        self._predictor, self.classes = predictor, predictor.classes
        self.reported_labels = labels_of(classes, self.classes, checkpoint)
        self.score_thr, self.best_score_thr = score_thr, predictor.score_thr
        stored_thr = self.best_score_thr
        self._picture_thr = PICTURE_SCORE_THR if stored_thr is None else score_thr or stored_thr
        sizes = predictor.trained_size, predictor.training_image_size
        self.tiling = Tiling(tile, *sizes, short_side)
        cpu_batch_size = tiles_per_batch(self.tiling) if tile and not is_export(checkpoint) else 1
        batch_size = batch_size or (cpu_batch_size if predictor.is_on_cpu else GPU_BATCH_SIZE)
        self._search = TiledPredictor(predictor, self.tiling, batch_size) if tile else predictor
        self.batch_size = 1 if tile else batch_size  # of images

    @property
    def model(self) -> Any:
        """A checkpoint's MMDetection model, or None for an exported one.

        Once you have taken it, its weights are folded anew at each call, so you can change them.
        """
        return self._predictor.model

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
        if self.model is None:
            raise InputError(NOTHING_TO_EXPLAIN)
        if self.tiling.tile_size:
            raise InputError(NO_ONE_QUERY)
        from dab_mm.visualization.explanations import explain_detection

        _, packed = self._prepare(detections.image)
        return explain_detection(self.model, packed, detections.image, detections.boxes[index])

    def _prepare(self, source: ImageSource) -> tuple[np.ndarray, Any]:
        image = as_bgr(source)
        return image, self._search.prepare(image)

    def _detect(self, group: list[tuple[np.ndarray, Any]]) -> list[Detections]:
        """Images of like shape share a batch, so that little of it is padding."""
        aspect_ratios = [image.shape[0] / image.shape[1] for image, _ in group]
        order = sorted(range(len(group)), key=aspect_ratios.__getitem__)
        results = {}
        for start in range(0, len(order), self.batch_size):
            batch = order[start : start + self.batch_size]
            predictions = self._search.predict([group[index][1] for index in batch])
            for index, found in zip(batch, predictions, strict=True):
                is_wanted = np.isin(found.labels, self.reported_labels)
                found = found.select(is_wanted & (found.scores >= self.score_thr))
                image = group[index][0]
                results[index] = Detections(*found, self.classes, image, self._picture_thr)
        return [results[index] for index in range(len(group))]


def _are_several(images: Any) -> bool:
    if isinstance(images, ImageSource | IOBase):  # an open file would be taken for its lines
        return getattr(images, "ndim", 0) == 4
    return isinstance(images, Iterable) or hasattr(images, "__getitem__")


def _frames_of(source: str) -> Iterator[np.ndarray]:
    footage = open_footage(source)
    if footage.skipped:
        message = f"{source}: files skipped as hidden, or not pictures: {footage.skipped}"
        log(message, WARNING)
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
            log(message, WARNING)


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
