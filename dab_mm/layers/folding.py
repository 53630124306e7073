"""A convolution, its frozen batch norm, a shortcut and ReLU as one operation on the CPU."""

from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dab_mm.ops.onednn import Geometry, PackedConv

# Kept outside the modules, because oneDNN's tensors can be neither copied nor pickled.
_packed: WeakKeyDictionary[nn.Conv2d, tuple[object, PackedConv]] = WeakKeyDictionary()


def folded_conv(
    x: Tensor,
    conv: nn.Conv2d,
    norm: nn.BatchNorm2d,
    relu: bool = True,
    shortcut: Tensor | None = None,
) -> Tensor:
    """``relu(norm(conv(x)) + shortcut)`` for a channels-last `x`. It may overwrite `shortcut`."""
    sources = [conv.weight, norm.weight, norm.bias, norm.running_mean, norm.running_var]
    inputs = [tensor for tensor in (x, shortcut, *sources) if tensor is not None]
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
        return _packed_conv(x, conv, norm, sources)(x, relu, shortcut)

    _packed.pop(conv, None)
    weight, bias = (tensor.to(x.dtype) for tensor in _fold(conv, norm))
    y = F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)
    if shortcut is not None:
        y += shortcut
    return y.relu_() if relu else y


def _fold(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return conv.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale


def _packed_conv(x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d, sources: list) -> PackedConv:
    geometry = Geometry(conv.padding, conv.stride, conv.dilation, conv.groups)
    stamp = (x.dtype, geometry, norm.eps, [_stamp(tensor) for tensor in sources])
    if conv not in _packed or _packed[conv][0] != stamp:
        _packed[conv] = stamp, PackedConv(*_fold(conv, norm), geometry, x)
    return _packed[conv][1]


def _stamp(tensor: Tensor) -> tuple[int, int, float]:
    # The sum catches writes through `.data`, such as EMAHook's, which leave the version as it was.
    version = 0 if tensor.is_inference() else tensor._version
    return tensor.data_ptr(), version, tensor.sum(dtype=torch.float32).item()
