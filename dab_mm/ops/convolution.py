"""Convolutions with what follows them, and upsampling."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from mmdet.models.backbones import ResNet
from torch import Tensor, nn

from dab_mm.ops.backends import operator


@operator
def narrow_conv(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """`conv` of `x` [B, D, H, W], where it has few output channels, and an awkward number."""
    return conv(x)


@operator
def hidden_conv(
    x: Tensor, conv: nn.Conv2d, activation: Callable[[Tensor], Tensor] = F.relu
) -> Tensor:
    """`conv` of `x` [B, D, H, W], and its activation. Under autocast it may return float32."""
    return activation(conv(x))


@operator
def conv_group_norm(x: Tensor, conv: nn.Conv2d, norm: nn.GroupNorm) -> Tensor:
    """`conv` of `x` [B, D, H, W], then `norm`."""
    return norm(conv(x))


@operator
def norm_relu(x: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    """`norm` of `x` [B, D, H, W], then ReLU."""
    return norm(x).relu()


@operator
def resnet_features(images: Tensor, resnet: ResNet) -> tuple[Tensor, ...]:
    """From `images` [B, 3, H, W] to a map for each stage in `resnet.out_indices`."""
    return ResNet.forward(resnet, images)


@operator
def upsample(x: Tensor, size: Sequence[int]) -> Tensor:
    """From `x` [B, D, H, W] to [B, D, *size], bilinearly, with the corners aligned."""
    return F.interpolate(x, size, mode="bilinear", align_corners=True)
