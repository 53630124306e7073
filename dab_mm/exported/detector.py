"""An exported detector, from BGR images to their boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dab_mm.errors import no_size_to_change
from dab_mm.exported.reading import Export
from dab_mm.exported.runtimes import Arrays, Network
from dab_mm.inference.decoding import Placement, ScoredBoxes
from dab_mm.inference.resizing import Size, size_of


class PreparedImage(NamedTuple):
    values: np.ndarray  # [3, H, W], resized and normalised
    original_size: Size


class ExportedDetector:
    """A `Predictor` for the `network` of an `export`."""

    is_tracker = False
    is_on_cpu = True
    model = None

    def __init__(self, export: Export, network: Network, short_side: int | None) -> None:
        description = export.description
        self.classes, self.score_thr = tuple(description.classes), description.score_thr
        self._network, self._decode = network, description.decoding
        self._preprocessing = description.preprocessing
        self.trained_size = self._preprocessing.resizing.scale
        if short_side:
            if not self.trained_size:
                raise no_size_to_change(export.path)
            self._preprocessing = self._preprocessing.scaled_by(short_side / min(self.trained_size))
        self._resize = self._preprocessing.resizing

    def resized_size(self, size: Size) -> Size:
        return self._resize.size_for(size)

    def prepare(self, image: np.ndarray) -> PreparedImage:
        return PreparedImage(self._preprocessing.normalised(self._resize(image)), size_of(image))

    def predict(self, batch: Sequence[PreparedImage]) -> list[ScoredBoxes]:
        return self.predict_with_outputs(batch)[0]

    def predict_with_outputs(
        self, batch: Sequence[PreparedImage]
    ) -> tuple[list[ScoredBoxes], Arrays]:
        """With all that the network returned, and its input `padding`."""
        images, padding = self._preprocessing.padded([image.values for image in batch])
        outputs = self._network(dict(images=images, padding=padding))
        logits, boxes = outputs["logits"], outputs["boxes"]
        if not (np.isfinite(logits).all() and np.isfinite(boxes).all()):
            raise FloatingPointError("the model's outputs are not finite")
        placements = [self._placement(image, size_of(padding[0])) for image in batch]
        return list(map(self._decode, logits, boxes, placements)), {**outputs, "padding": padding}

    def _placement(self, image: PreparedImage, input_size: Size) -> Placement:
        resized, original = size_of(image.values[0]), image.original_size
        canvas = self._preprocessing.canvas
        box_unit = input_size if canvas and canvas["boxes_on_canvas"] else resized
        return Placement(box_unit, resized, (resized[0] / original[0], resized[1] / original[1]))
