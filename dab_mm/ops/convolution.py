"""Convolutions with what follows them, and upsampling."""

from collections.abc import Sequence

import torch.nn.functional as F
from mmdet.models.backbones import ResNet
from torch import Tensor, nn

from dab_mm.ops.backends import operator


@operator
def conv_relu(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """`conv` of `x` [B, D, H, W], then ReLU. Under autocast the result may be in float32."""
    return F.relu(conv(x))


@operator
def resnet_features(images: Tensor, resnet: ResNet) -> tuple[Tensor, ...]:
    """From `images` [B, 3, H, W] to a map for each stage in `resnet.out_indices`."""
    return ResNet.forward(resnet, images)


@operator
def upsample(x: Tensor, size: Sequence[int]) -> Tensor:
    """From `x` [B, D, H, W] to [B, D, *size], bilinearly, with the corners aligned."""
    return F.interpolate(x, size, mode="bilinear", align_corners=True)
