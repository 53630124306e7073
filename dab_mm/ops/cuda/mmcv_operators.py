"""The back end of mmcv's deformable operators, which exist only where it was compiled for CUDA."""

import torch
from mmcv.ops import modulated_deform_conv2d
from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction
from torch import Tensor

from dab_mm.ops.cuda.resnet import resnet_features
from dab_mm.ops.deformable import ConvSettings
from dab_mm.ops.gather import (
    Sizes,
    at_least_float32,
    level_table,
    normalised_samples,
    without_nonfinite,
)

__all__ = ["deformable_conv", "resnet_features", "sum_samples"]

_MOST_IMAGES_AT_ONCE = 64  # mmcv's default `im2col_step`


def sum_samples(
    value: Tensor, sizes: Sizes, points: Tensor, weights: Tensor, normalised: bool
) -> Tensor:
    points, weights = normalised_samples(sizes, points, weights, normalised)
    levels = level_table(sizes, value)
    step = max(size for size in range(1, _MOST_IMAGES_AT_ONCE + 1) if len(value) % size == 0)
    tensors = at_least_float32(value), levels[:, :2], levels[:, 2], points, weights
    joined = MultiScaleDeformableAttnFunction.apply(*(x.contiguous() for x in tensors), step)
    return _differentiable_once(joined).unflatten(-1, value.shape[2:])


def deformable_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: ConvSettings,
) -> Tensor:
    offset, mask = without_nonfinite(offset, mask, axis=3)
    tensors = input, offset.flatten(1, 3), mask.flatten(1, 2), weight, bias
    contiguous = [None if x is None else x.contiguous() for x in tensors]
    return _differentiable_once(modulated_deform_conv2d(*contiguous, *settings))


def _differentiable_once(output: Tensor) -> Tensor:
    """mmcv would leave its operators out of a second derivative without a word."""

    def refuse_recording(grad: Tensor) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "mmcv's deformable operators have no second derivative: set DAB_MM_BACKEND=pytorch"
            )

    if output.requires_grad:
        output.register_hook(refuse_recording)
    return output
