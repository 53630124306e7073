"""Padding every image to one size, as some models of transformers were trained."""

from typing import Any

import torch.nn.functional as F

from dab_mm.layers import DetDataPreprocessor
from dab_mm.layers.tokens import content_box
from dab_mm.registry import MODELS


@MODELS.register_module()
class CanvasPreprocessor(DetDataPreprocessor):
    """Puts each normalised image at the top left of a canvas of zeros, which the model masks.

    Args:
        size: The canvas's width and height. It grows to hold a larger image.
        boxes_on_canvas: The model's boxes are shares of the canvas, not of the image.
        settings: `DetDataPreprocessor`'s arguments.
    """

    def __init__(
        self, size: tuple[int, int], boxes_on_canvas: bool = True, **settings: Any
    ) -> None:
        super().__init__(**settings)
        self.size, self.boxes_on_canvas = size, boxes_on_canvas

    def forward(self, data: dict, training: bool = False) -> dict:
        batch = super().forward(data, training)
        height, width = batch["inputs"].shape[-2:]
        pad_right = max(0, self.size[0] - width)
        pad_bottom = max(0, self.size[1] - height)
        batch["inputs"] = F.pad(batch["inputs"], (0, pad_right, 0, pad_bottom))
        shape = height + pad_bottom, width + pad_right
        for sample in batch["data_samples"] or ():
            sample.set_metainfo(dict(content_box=content_box(sample), batch_input_shape=shape))
            if self.boxes_on_canvas:
                sample.set_metainfo(dict(img_shape=shape))
        return batch
