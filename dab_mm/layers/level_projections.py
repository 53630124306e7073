"""A neck that only brings each level to one width."""

from collections.abc import Sequence

from mmdet.models.necks import ChannelMapper
from torch import Tensor

from dab_mm.ops.convolution import conv_group_norm
from dab_mm.registry import MODELS


@MODELS.register_module()
class LevelProjections(ChannelMapper):
    """Takes all of `mmdet.ChannelMapper`'s settings, and its weights.

    It is faster where each level has only a convolution and a group norm.
    """

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        first = self.convs[0]
        if self.extra_convs or first.norm_name != "gn" or first.with_activation:
            return super().forward(inputs)
        levels = zip(inputs, self.convs, strict=True)
        return tuple(conv_group_norm(x, layers.conv, layers.gn) for x, layers in levels)
