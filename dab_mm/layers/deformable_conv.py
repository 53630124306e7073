"""Modulated deformable convolution (Zhu et al., arXiv 1811.11168)."""

from torch import Tensor, nn

from dab_mm.layers.cells import LazyMap, convolve_patches, window
from dab_mm.ops.convolution import narrow_conv
from dab_mm.ops.deformable import convolve_at, modulated_deform_conv2d

TAPS = 9


class ModulatedDeformConv(nn.Conv2d):
    """3x3, predicting its own offsets and mask, as mmcv's `ModulatedDeformConv2dPack` does."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1)
        self.conv_offset = nn.Conv2d(in_channels, 3 * TAPS, 3, padding=1)
        for parameter in (*self.conv_offset.parameters(), self.get_parameter("bias")):
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        offset, mask = narrow_conv(input, self.conv_offset).split([2 * TAPS, TAPS], 1)
        return modulated_deform_conv2d(
            input, offset, mask.sigmoid(), self.weight, self.bias, padding=1
        )

    def at(self, input: LazyMap, cells: Tensor) -> Tensor:
        """The output [N, D] at `cells` [N, 2] alone."""
        predicted = convolve_patches(input.patches(cells), self.conv_offset).float()
        offset, mask = predicted.split([2 * TAPS, TAPS], 1)
        points = window(cells) + offset.unflatten(1, (TAPS, 2)).flip(-1)
        mask = mask.sigmoid()[None, :, :, None]  # one image, and one group of offsets
        features = input.around(points)
        return convolve_at(features, points[None, :, :, None], mask, self.weight, self.bias)[0]
