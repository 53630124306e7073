"""What a detector's backbone sees inside each box, for the tracker to tell objects apart.

The decoder's queries and the deepest maps describe an object's class. A map of stride 8 still shows
its colours and texture, and recognises the same person far more often.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from mmdet.models.backbones import ResNet
from mmdet.structures import DetDataSample
from torch import Tensor, nn

from dab_mm.inference.appearance import STRIPES, as_shares
from dab_mm.inference.placement import FramePlacement
from dab_mm.layers.cells import embed_boxes
from dab_mm.layers.tokens import content_box
from dab_mm.ops.transfer import upload

RESNET_STAGE = 1  # of stride 8


@contextmanager
def keeping_finest_map(backbone: Any) -> Iterator[list[Tensor]]:
    """Gives a list to which each call of `backbone` adds its finest map [B, D, h, w].

    A ResNet adds that of stride 8 even if the detector doesn't use it.
    """
    kept: list[Tensor] = []
    stages = getattr(backbone, "out_indices", ())
    lacks_stage = isinstance(backbone, ResNet) and min(stages) > RESNET_STAGE

    def keep(module: nn.Module, inputs: tuple, maps: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        kept.append(maps[0])
        return maps[1:] if lacks_stage else maps

    if lacks_stage:
        backbone.out_indices = (RESNET_STAGE, *stages)
    try:
        with backbone.register_forward_hook(keep):
            yield kept
    finally:
        if lacks_stage:
            backbone.out_indices = stages


def box_features(features: Tensor, sample: DetDataSample, corners: np.ndarray) -> np.ndarray:
    """The embeddings in `features` [1, D, h, w] of `corners` [N, 4] in the image's own pixels."""
    placement = FramePlacement(sample.scale_factor, content_box(sample))
    shares = as_shares(placement.to_input(corners), sample.batch_input_shape)
    return embed_boxes(features, upload(shares, features, torch.float32), STRIPES).cpu().numpy()
