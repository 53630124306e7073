"""What a detector's backbone sees inside each box, for the tracker to tell objects apart.

The decoder's queries and the deepest maps describe an object's class. A map of stride 8 still shows
its colours and texture, and recognises the same person far more often.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmdet.models.backbones import ResNet
from mmdet.structures import DetDataSample
from torch import Tensor, nn

from dab_mm.layers.cells import sample_map
from dab_mm.layers.tokens import content_box
from dab_mm.ops.transfer import upload

RESNET_STAGE = 1  # of stride 8
STRIPES = 2  # from a box's top to its bottom
ROWS_A_STRIPE = 4
COLUMNS = (0.2, 0.4, 0.6, 0.8)  # shares of a box's width; its edges show mostly background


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


def box_features(features: Tensor, corners: Tensor, sample: DetDataSample) -> Tensor:
    """The mean of `features` [1, D, h, w] in each stripe of each box, [N, STRIPES * D].

    `corners` [N, 4] are on the host, in the original image's pixels. The result is on the device.
    """
    rows = (torch.arange(STRIPES * ROWS_A_STRIPE) + 0.5) / (STRIPES * ROWS_A_STRIPE)
    shares = torch.cartesian_prod(rows, torch.tensor(COLUMNS)).flip(1)
    pixels = torch.lerp(corners[:, None, :2], corners[:, None, 2:], shares.to(corners.dtype))
    in_input = pixels * torch.tensor(sample.scale_factor) + torch.tensor(content_box(sample)[:2])
    points = in_input / torch.tensor(sample.batch_input_shape[::-1])
    samples = sample_map(features, upload(points.reshape(1, -1, 2), features, torch.float32))
    stripes = samples[0].unflatten(0, (len(corners), STRIPES, len(shares) // STRIPES))
    return stripes.mean(2).flatten(1)
