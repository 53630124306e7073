"""Frozen batch norm, folded into the convolution before it."""

from typing import cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from dab_mm.ops.convolution import Geometry, fused_conv
from dab_mm.ops.onednn import needs_grad

# Outside the modules, so that a copied or pickled model carries none of it.
_folded: WeakKeyDictionary[nn.Module, tuple[object, tuple[Tensor, Tensor]]] = WeakKeyDictionary()


def folded_conv(
    x: Tensor,
    conv: nn.Conv2d,
    norm: nn.BatchNorm2d,
    relu: bool = True,
    shortcut: Tensor | None = None,
) -> Tensor:
    """``relu(norm(conv(x)) + shortcut)`` for a channels-last `x`. It may overwrite `shortcut`."""
    sources: list = [conv.weight, norm.weight, norm.bias, norm.running_mean, norm.running_var]
    if needs_grad(x, shortcut, *sources):
        _folded.pop(conv, None)
        weight, bias = _fold(x.dtype, norm.eps, *sources)
    else:
        stamp = (x.dtype, norm.eps, *map(_stamp, sources))
        if conv not in _folded or _folded[conv][0] != stamp:
            _folded[conv] = stamp, _fold(x.dtype, norm.eps, *sources)
        weight, bias = _folded[conv][1]
    geometry = Geometry(cast(tuple, conv.padding), conv.stride, conv.dilation, conv.groups)
    return fused_conv(x, weight, bias, geometry, relu, shortcut)


def _fold(dtype: torch.dtype, eps: float, *sources: Tensor) -> tuple[Tensor, Tensor]:
    weight, gain, shift, mean, variance = sources
    scale = gain * (variance + eps).rsqrt()
    weight = (weight * scale[:, None, None, None]).to(dtype, memory_format=torch.channels_last)
    return weight, (shift - mean * scale).to(dtype)


def _stamp(tensor: Tensor) -> tuple[int, int, float]:
    # The sum catches writes through `.data`, such as EMAHook's, which leave the version as it was.
    version = 0 if tensor.is_inference() else tensor._version
    return tensor.data_ptr(), version, tensor.sum(dtype=torch.float32).item()
