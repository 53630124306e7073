"""A detector that searches each image in tiles."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dab_mm.apis.predictor import Predictor
from dab_mm.background import prefetch
from dab_mm.inference.decoding import ScoredBoxes
from dab_mm.inference.resizing import size_of
from dab_mm.inference.stitching import stitch
from dab_mm.inference.tiles import Tiling, views_of

_CPU_BATCH_PIXELS = 640 * 480


def tiles_per_batch(tiling: Tiling) -> int:
    """For PyTorch on a CPU. Tiles need no padding, so small ones are faster in batches."""
    return math.ceil(_CPU_BATCH_PIXELS / math.prod(tiling.limits))


class TiledPredictor:
    """Has a `Predictor`'s `prepare` and `predict`. Only two batches of tiles exist at a time."""

    def __init__(self, predictor: Predictor, tiling: Tiling, batch_size: int) -> None:
        self._predictor, self._tiling, self._batch_size = predictor, tiling, batch_size

    def prepare(self, image: np.ndarray) -> np.ndarray:
        return image

    def predict(self, batch: Sequence[np.ndarray]) -> list[ScoredBoxes]:
        return list(map(self._search, batch))

    def _search(self, image: np.ndarray) -> ScoredBoxes:
        windows = self._tiling.windows(size_of(image))
        batches = prefetch(self._batches(views_of(image, windows)))
        found = [boxes for batch in batches for boxes in self._predictor.predict(batch)]
        return stitch(windows, found)[0]

    def _batches(self, views: list[np.ndarray]) -> Iterator[list[Any]]:
        *tiles, whole = views
        for start in range(0, len(tiles), self._batch_size):
            yield list(map(self._predictor.prepare, tiles[start : start + self._batch_size]))
        yield [self._predictor.prepare(whole)]
