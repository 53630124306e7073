"""A convolution, a shortcut and ReLU in one pass, on channels-last CPU tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dab_mm.ops.cpu.convolution_methods import Geometry, best_method
from dab_mm.ops.cpu.memory import as_map, pixels
from dab_mm.ops.fast_path import fast_dtype, needs_grad
from dab_mm.ops.linear import relu_gradient


def conv_and_relu(x: Tensor, conv: Any) -> Tensor:
    """For an `nn.Conv2d` with a bias, on any device. On a CPU autocast is ignored: for 3x3 kernels,
    Winograd's method is as fast.
    """
    if fast_dtype(x) is None:
        return conv(x).relu_()
    x = x.to(conv.weight.dtype).contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu", enabled=False):
        return fused_conv(x, conv.weight, conv.bias, Geometry.of(conv), True, None)


def fused_conv(
    x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry, relu: bool, shortcut: Tensor | None
) -> Tensor:
    """``relu(conv(x) + shortcut)``. Where no gradient is needed, it may overwrite `shortcut`."""
    if needs_grad(x, weight, bias, shortcut):
        return _FusedConv.apply(x, weight, bias, shortcut, geometry, relu)
    method = best_method(x, weight, geometry, shortcut is not None)
    return method.output(bias, relu, shortcut, overwrite=True)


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
        method = best_method(x, weight, geometry, shortcut is not None)
        y = method.output(bias, relu, shortcut, overwrite=False)
        ctx.save_for_backward(x, weight, y if relu else None)
        ctx.method, ctx.geometry = type(method), geometry
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        for_x, for_weight, for_bias, for_shortcut, *_ = ctx.needs_input_grad
        if y is not None:
            grad = as_map(relu_gradient(pixels(grad), pixels(y)))
        grad = grad.contiguous(memory_format=torch.channels_last)
        method = ctx.method(x, weight, ctx.geometry)
        return (
            method.input_gradient(grad) if for_x else None,
            method.weight_gradient(grad) if for_weight else None,
            pixels(grad).sum((0, 1, 2)) if for_bias else None,
            grad if for_shortcut else None,
            None,
            None,
        )
