"""From the maps of every level to the one map that the head reads."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from dab_mm.layers import ModulatedDeformConv
from dab_mm.layers.cells import LazyMap
from dab_mm.ops.convolution import norm_relu, upsample
from dab_mm.ops.memory import recomputed
from dab_mm.registry import MODELS


class FusionBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = ModulatedDeformConv(in_channels, out_channels)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self._activate(self.conv(x))

    def on_doubled(self, x: Tensor) -> Tensor:
        """The block on `x` [B, D, H, W] upsampled to twice its size.

        That map is the network's largest, so training computes it again rather than keep it.
        """

        def convolve(x: Tensor) -> Tensor:
            return self.conv(upsample(x, _doubled(x.shape[2:])))

        convolved = recomputed(convolve)(x) if self.training else convolve(x)
        return self._activate(convolved)

    def lazily(self, x: LazyMap) -> LazyMap:
        def compute(cells: Tensor) -> Tensor:
            return self._activate(self.conv.at(x, cells)[:, :, None, None]).flatten(1)

        return LazyMap(x.size, compute)

    def _activate(self, convolved: Tensor) -> Tensor:
        return norm_relu(convolved, self.norm)


@MODELS.register_module()
class DeformableFusion(nn.Module):
    """From the coarsest level on: upsample, add the next level, apply a deformable block.

    A last block gives the `out_channels`. With `doubles_size`, its input is upsampled once more.
    """

    def __init__(
        self, embed_dims: int, num_levels: int, out_channels: int = 64, doubles_size: bool = True
    ) -> None:
        super().__init__()
        self.out_channels, self.doubles_size = out_channels, doubles_size
        self.blocks: Any = nn.ModuleList(  # the finest first, as the levels are
            FusionBlock(embed_dims, embed_dims) for _ in range(num_levels - 1)
        )
        self.output_block = FusionBlock(embed_dims, out_channels)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        """From `levels` [B, D, H, W], the finest first, to one map [B, out_channels, h, w]."""
        fused = self._merge(levels)
        if self.doubles_size:
            return self.output_block.on_doubled(fused)
        return self.output_block(fused)

    def lazily(
        self, size: tuple[int, int], finest: Callable[[Tensor], Tensor], coarser: Sequence[Tensor]
    ) -> LazyMap:
        """The same for one image, computing its `finest` level, of `size`, only where needed."""
        above = upsample(self._merge(coarser), size)[0].permute(1, 2, 0)
        summed = LazyMap(size, lambda cells: above[cells[:, 1], cells[:, 0]] + finest(cells))
        fused = self.blocks[0].lazily(summed)
        return self.output_block.lazily(
            fused.upsampled(_doubled(size)) if self.doubles_size else fused
        )

    def _merge(self, levels: Sequence[Tensor]) -> Tensor:
        *finer, fused = levels
        for level, block in zip(reversed(finer), reversed(self.blocks), strict=False):
            fused = block(upsample(fused, level.shape[2:]).add_(level))
        return fused


def _doubled(size: Sequence[int]) -> tuple[int, int]:
    return 2 * size[0], 2 * size[1]
