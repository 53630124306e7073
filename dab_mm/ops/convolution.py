"""A convolution, a shortcut and ReLU in one pass of oneDNN, on channels-last CPU tensors."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dab_mm.ops.linear import weight_gradient
from dab_mm.ops.onednn import needs_grad

# The C library returns blocks of about this size to the system as soon as they are freed.
_LARGE_BYTES = 2**24


class Geometry(NamedTuple):
    """A convolution's settings, in the order that oneDNN's operators take them."""

    padding: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def output_size(self, x: Tensor, weight: Tensor) -> list[int]:
        sides = zip(x.shape[2:], weight.shape[2:], *self[:3], strict=True)
        return [
            (side + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for side, kernel, padding, stride, dilation in sides
        ]


def fused_conv(
    x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry, relu: bool, shortcut: Tensor | None
) -> Tensor:
    """``relu(conv(x) + shortcut)``. Where no gradient is needed, it overwrites `shortcut`."""
    if needs_grad(x, weight, bias, shortcut):
        return _FusedConv.apply(x, weight, bias, shortcut, geometry, relu)
    if shortcut is None:
        shortcut = _large_zeros(x, len(weight), *geometry.output_size(x, weight))
    if shortcut is None:
        return _convolve(x, weight, bias, geometry, relu, None)
    return torch.ops.mkldnn._convolution_pointwise_.binary(
        shortcut, x, weight, bias, *geometry, "add", 1.0, "relu" if relu else None, [], ""
    )


def _large_zeros(x: Tensor, channels: int, height: int, width: int) -> Tensor | None:
    """Room for a large output. NumPy asks for huge pages, which spares most page faults."""
    shape = (len(x), height, width, channels * x.element_size())
    if np.prod(shape) < _LARGE_BYTES:
        return None
    return torch.from_numpy(np.zeros(shape, np.uint8)).view(x.dtype).permute(0, 3, 1, 2)


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry, relu: bool, shortcut: Tensor | None
) -> Tensor:
    operator = torch.ops.mkldnn._convolution_pointwise
    activation = "relu" if relu else None
    if shortcut is None:
        return operator.default(x, weight, bias, *geometry, activation or "none", [], "")
    return operator.binary(x, shortcut, weight, bias, *geometry, "add", 1.0, activation, [], "")


class _FusedConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        shortcut: Tensor | None,
        geometry: Geometry,
        relu: bool,
    ) -> Tensor:
        y = _convolve(x, weight, bias, geometry, relu, shortcut)
        ctx.save_for_backward(x, weight, y if relu else None)
        ctx.geometry = geometry
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        for_x, for_weight, for_bias, for_shortcut, *_ = ctx.needs_input_grad
        padding, stride, dilation, groups = ctx.geometry
        if y is not None:
            grad = torch.ops.aten.threshold_backward(grad, y, 0)
        grad = grad.contiguous(memory_format=torch.channels_last)

        # oneDNN's own weight gradient is the faster one only for a wide kernel without a stride.
        by_taps = for_weight and groups == 1 and (max(stride) > 1 or weight.shape[2:] == (1, 1))
        wanted = [for_x, for_weight and not by_taps, for_bias]
        grad_x, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
            grad, x, weight, [len(weight)], stride, padding, dilation, False, [0, 0], groups, wanted
        )
        if by_taps:
            grad_weight = _weight_gradient_by_taps(grad, x, weight.shape[2:], ctx.geometry)
        return grad_x, grad_weight, grad_bias, grad if for_shortcut else None, None, None


def _weight_gradient_by_taps(
    grad: Tensor, x: Tensor, kernel: torch.Size, geometry: Geometry
) -> Tensor:
    """Each tap of the kernel is a linear layer on the pixels that it sees."""
    (pad_y, pad_x), (stride_y, stride_x), (dilation_y, dilation_x), _ = geometry
    height, width = grad.shape[2:]
    grad, x = grad.permute(0, 2, 3, 1), x.permute(0, 2, 3, 1)
    if pad_y or pad_x:
        x = F.pad(x, (0, 0, pad_x, pad_x, pad_y, pad_y))
    taps = []
    for row, column in product(*map(range, kernel)):
        pixels = x[:, row * dilation_y :: stride_y, column * dilation_x :: stride_x]
        taps.append(weight_gradient(grad, pixels[:, :height, :width]))
    return torch.stack(taps, -1).unflatten(-1, kernel)
