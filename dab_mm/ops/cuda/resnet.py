"""MMDetection's ResNet, channels last, with its frozen batch norm folded in."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.backbones.resnet import ResNet
from torch import Tensor, nn

from dab_mm.compat.torch_modes import autocast_dtype, is_hooked
from dab_mm.ops.autograd import needs_grad
from dab_mm.ops.folding import can_fold, folded_features, parts_of, scale_and_shift
from dab_mm.ops.prepared import prepared

Affines = dict[nn.Module, tuple[Tensor, Tensor]]  # each norm's scale [C, 1, 1, 1] and bias [C]


def resnet_features(images: Tensor, resnet: ResNet) -> tuple[Tensor, ...]:
    parts = parts_of(resnet)
    if any(map(is_hooked, parts)) or not can_fold(resnet, parts):
        return NotImplemented
    dtype = autocast_dtype("cuda") or images.dtype
    norms = [part for part in parts if isinstance(part, nn.BatchNorm2d)]
    affines = prepared(resnet.norm1.weight, dtype, partial(_affines, norms, dtype))
    x = images.to(dtype, memory_format=torch.channels_last)
    return folded_features(x, resnet, partial(_folded_conv, affines), resnet.maxpool)


def _affines(norms: list[Any], dtype: torch.dtype) -> Affines:
    """For many norms at once, because a launch takes longer than so little arithmetic."""
    groups: dict[tuple, list] = {}
    for norm in norms:
        groups.setdefault((norm.eps, needs_grad(norm.weight, norm.bias)), []).append(norm)
    affines: Affines = {}
    for (eps, _), group in groups.items():
        fields = ((x.weight, x.bias, x.running_mean, x.running_var) for x in group)
        weight, bias, mean, variance = map(torch.cat, zip(*fields, strict=True))
        scale, shift = scale_and_shift(weight, bias, mean, variance, eps)
        bias = shift.to(dtype)
        widths = [norm.num_features for norm in group]
        pairs = zip(scale.view(-1, 1, 1, 1).split(widths), bias.split(widths), strict=True)
        affines.update(zip(group, pairs, strict=True))
    return affines


def _folded_conv(
    affines: Affines,
    x: Tensor,
    conv: Any,
    norm: nn.Module,
    relu: bool = True,
    shortcut: Tensor | None = None,
) -> Tensor:
    scale, bias = affines[norm]

    def fold() -> Tensor:
        return (conv.weight * scale).to(x.dtype, memory_format=torch.channels_last)

    weight = prepared(conv.weight, x.dtype, fold)
    y = F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)
    y = y if shortcut is None else y.add_(shortcut)
    return y.relu_() if relu else y
