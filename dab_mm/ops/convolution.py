"""A convolution, a shortcut and ReLU in one pass of oneDNN, on channels-last CPU tensors."""

from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dab_mm.ops.linear import weight_gradient
from dab_mm.ops.onednn import needs_grad


class Geometry(NamedTuple):
    """A convolution's settings, in the order that oneDNN's operators take them."""

    padding: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


def fused_conv(
    x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry, relu: bool, shortcut: Tensor | None
) -> Tensor:
    """``relu(conv(x) + shortcut)``. Where no gradient is needed, it overwrites `shortcut`."""
    if needs_grad(x, weight, bias, shortcut):
        return _FusedConv.apply(x, weight, bias, shortcut, geometry, relu)
    if shortcut is None:
        return _convolve(x, weight, bias, geometry, relu, None)
    return torch.ops.mkldnn._convolution_pointwise_.binary(
        shortcut, x, weight, bias, *geometry, "add", 1.0, "relu" if relu else None, [], ""
    )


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

        # oneDNN's weight gradient is up to five times as slow for a wide kernel with a stride.
        by_taps = for_weight and groups == 1 and min(*stride, *weight.shape[2:]) > 1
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
    grad = grad.permute(0, 2, 3, 1).flatten(0, 2).T.contiguous().T  # transposed once, for all taps
    x = F.pad(x.permute(0, 2, 3, 1), (0, 0, pad_x, pad_x, pad_y, pad_y))
    taps = []
    for row, column in product(*map(range, kernel)):
        pixels = x[:, row * dilation_y :: stride_y, column * dilation_x :: stride_x]
        taps.append(weight_gradient(grad, pixels[:, :height, :width]))
    return torch.stack(taps, -1).unflatten(-1, kernel)
