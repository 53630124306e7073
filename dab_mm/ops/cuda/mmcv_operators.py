"""mmcv's deformable operators, which exist only where it was compiled for CUDA."""

from importlib import import_module
from typing import Any

from torch import Tensor

_MOST_IMAGES_AT_ONCE = 64  # mmcv's default `im2col_step`


def has_cuda_operators() -> bool:
    # Not `getattr`: our stand-in answers to any name. A build for the CPU knows no CUDA version.
    cuda_version = vars(import_module("mmcv._ext")).get("get_compiling_cuda_version")
    return cuda_version is not None and cuda_version() != "not available"


def deformable_attention(value: Tensor, levels: Tensor, points: Tensor, weights: Tensor) -> Tensor:
    from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction

    step = max(size for size in range(1, _MOST_IMAGES_AT_ONCE + 1) if len(value) % size == 0)
    tensors = value, levels[:, :2], levels[:, 2], points, weights
    return MultiScaleDeformableAttnFunction.apply(*(t.contiguous() for t in tensors), step)


def deformable_conv(*tensors: Tensor | None, settings: tuple[Any, ...]) -> Tensor:
    from mmcv.ops import modulated_deform_conv2d

    return modulated_deform_conv2d(
        *(t if t is None else t.contiguous() for t in tensors), *settings
    )
