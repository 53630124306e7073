"""An exported detector, from BGR images to their boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dab_mm.exported.reading import Export
from dab_mm.exported.runtimes import Arrays, Network, require_finite
from dab_mm.inference.appearance import STRIPES, Embed, as_shares, embed_boxes
from dab_mm.inference.decoding import Placement, ScoredBoxes
from dab_mm.inference.placement import FramePlacement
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
        self.training_image_size = description.training_image_size
        self._network, self._decode = network, description.decoding
        self.trained_size = description.preprocessing.resizing.scale
        self._preprocessing = export.preprocessing_at(short_side)
        self._appearance = description.appearance
        self._resize = self._preprocessing.resizing

    def prepare(self, image: np.ndarray) -> PreparedImage:
        return PreparedImage(self._preprocessing.normalised(self._resize(image)), size_of(image))

    def predict(self, batch: Sequence[PreparedImage]) -> list[ScoredBoxes]:
        return self._predict(batch)[0]

    def predict_with_appearance(self, image: np.ndarray) -> tuple[ScoredBoxes, Embed | None]:
        prepared = self.prepare(image)
        (found,), outputs = self._predict([prepared])
        if not self._appearance:
            return found, None
        features, padding = outputs[self._appearance][0], outputs["padding"][0]
        _, resized, scale_factor = self._placement(prepared, size_of(padding))
        placement = FramePlacement(scale_factor, (0, 0, *resized))

        def embed(corners: np.ndarray) -> np.ndarray:
            shares = as_shares(placement.to_input(corners), padding.shape)
            return embed_boxes(features, shares, STRIPES)

        return found, embed

    def _predict(self, batch: Sequence[PreparedImage]) -> tuple[list[ScoredBoxes], Arrays]:
        """With all that the network returned, and its input `padding`."""
        images, padding = self._preprocessing.padded([image.values for image in batch])
        outputs = self._network(dict(images=images, padding=padding))
        logits, boxes = outputs["logits"], outputs["boxes"]
        require_finite(logits, boxes)
        placements = [self._placement(image, size_of(padding[0])) for image in batch]
        return list(map(self._decode, logits, boxes, placements)), {**outputs, "padding": padding}

    def _placement(self, image: PreparedImage, input_size: Size) -> Placement:
        resized, original = size_of(image.values[0]), image.original_size
        canvas = self._preprocessing.canvas
        box_unit = input_size if canvas and canvas["boxes_on_canvas"] else resized
        return Placement(box_unit, resized, (resized[0] / original[0], resized[1] / original[1]))
