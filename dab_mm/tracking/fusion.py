"""From a decoder's tokens of every level to one map, twice as fine as the finest level."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dab_mm.layers import ModulatedDeformConv
from dab_mm.layers.cells import LazyMap
from dab_mm.ops.cpu.memory import empty_map, recomputed
from dab_mm.ops.fast_path import fast_dtype, needs_grad
from dab_mm.registry import MODELS


class FusionBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = ModulatedDeformConv(in_channels, out_channels)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self._activate(self.conv(x))

    def on_doubled(self, x: Tensor) -> Tensor:
        """That map is the network's largest, so training makes it twice and keeps none."""

        def convolve(x: Tensor) -> Tensor:
            return self.conv(_upsample(x, _doubled(x.shape[2:])))

        return self._activate((recomputed(convolve) if self.training else convolve)(x))

    def lazily(self, x: LazyMap) -> LazyMap:
        def compute(cells: Tensor) -> Tensor:
            return self._activate(self.conv.at(x, cells)[:, :, None, None]).flatten(1)

        return LazyMap(x.size, compute)

    def _activate(self, convolved: Tensor) -> Tensor:
        return self.norm(convolved).relu_()


@MODELS.register_module()
class DeformableFusion(nn.Module):
    """From the coarsest level on: upsample, add the next level, apply a deformable block."""

    def __init__(self, embed_dims: int, num_levels: int, out_channels: int = 64) -> None:
        super().__init__()
        self.out_channels = out_channels
        self.blocks: Any = nn.ModuleList(  # the finest first, as the levels are
            FusionBlock(embed_dims, embed_dims) for _ in range(num_levels - 1)
        )
        self.output_block = FusionBlock(embed_dims, out_channels)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        return self.output_block.on_doubled(self._merge(levels))

    def lazily(
        self, size: tuple[int, int], finest: Callable[[Tensor], Tensor], coarser: Sequence[Tensor]
    ) -> LazyMap:
        """The same for one image, computing its `finest` level, of `size`, only where needed."""
        above = _upsample(self._merge(coarser), size)[0].permute(1, 2, 0)
        summed = LazyMap(size, lambda cells: above[cells[:, 1], cells[:, 0]] + finest(cells))
        return self.output_block.lazily(self.blocks[0].lazily(summed).upsampled(_doubled(size)))

    def _merge(self, levels: Sequence[Tensor]) -> Tensor:
        *finer, fused = levels
        for level, block in zip(reversed(finer), reversed(self.blocks), strict=False):
            fused = block(_upsample(fused, level.shape[2:]) + level)
        return fused


def _doubled(size: Sequence[int]) -> tuple[int, int]:
    return 2 * size[0], 2 * size[1]


def _upsample(x: Tensor, size: Sequence[int]) -> Tensor:
    if needs_grad(x) or not fast_dtype(x):
        return F.interpolate(x, size, mode="bilinear", align_corners=True)
    x = x.contiguous(memory_format=torch.channels_last)
    return torch.ops.aten.upsample_bilinear2d(x, size, True, out=empty_map(x, *x.shape[:2], *size))
