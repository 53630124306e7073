"""A small feature pyramid, for wide maps that cost little to compute."""

from collections.abc import Sequence
from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn

from dab_mm.layers.feedforward import Linear
from dab_mm.ops.convolution import hidden_conv
from dab_mm.registry import MODELS


@MODELS.register_module()
class TopDownNeck(nn.Module):
    """Each map is narrowed, gets the coarser one added, and passes a residual 3x3 convolution.

    One more level is pooled from the coarsest.
    """

    def __init__(self, in_channels: Sequence[int], out_channels: int) -> None:
        super().__init__()
        width = out_channels
        self.laterals = nn.ModuleList(Linear(channels, width) for channels in in_channels)
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in in_channels)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in in_channels)

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """From `maps` [B, C, h, w] to one more than those, [B, D, h, w], the finest first."""
        outputs: list[Tensor] = []
        for level in reversed(range(len(maps))):
            x = _on_cells(self.laterals[level], maps[level])
            if outputs:
                coarser = F.interpolate(outputs[0], scale_factor=2.0, mode="nearest")
                x = x + coarser[:, :, : x.shape[2], : x.shape[3]]
            x = x + hidden_conv(x, cast(nn.Conv2d, self.convs[level]))
            outputs.insert(0, _on_cells(self.norms[level], x))
        return (*outputs, F.avg_pool2d(outputs[-1], 3, stride=2, padding=1))


def _on_cells(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
