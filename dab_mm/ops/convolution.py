"""A convolution, a shortcut and ReLU in one pass, on channels-last CPU tensors."""

from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dab_mm.ops import winograd
from dab_mm.ops.linear import linear, relu_gradient, weight_gradient
from dab_mm.ops.memory import LARGE, as_map, empty_map
from dab_mm.ops.onednn import fast_dtype, needs_grad


class Geometry(NamedTuple):
    """A convolution's settings, in the order that oneDNN's operators take them."""

    padding: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @staticmethod
    def of(conv: Any) -> "Geometry":
        return Geometry(conv.padding, conv.stride, conv.dilation, conv.groups)

    def output_size(self, x: Tensor, weight: Tensor) -> list[int]:
        axes = zip(x.shape[2:], weight.shape[2:], *self[:3], strict=True)
        return [
            (n + 2 * pad - apart * (taps - 1) - 1) // step + 1 for n, taps, pad, step, apart in axes
        ]


_POINTWISE, _SAME_SIZE = Geometry((0, 0), (1, 1), (1, 1), 1), Geometry((1, 1), (1, 1), (1, 1), 1)


def conv_and_relu(x: Tensor, conv: Any) -> Tensor:
    """For an `nn.Conv2d` with a bias, on any device."""
    if (dtype := fast_dtype(x)) is None:
        return conv(x).relu_()
    x, weight = (
        t.to(dtype).contiguous(memory_format=torch.channels_last) for t in (x, conv.weight)
    )
    return fused_conv(x, weight, conv.bias.to(dtype), Geometry.of(conv), True, None)


def fused_conv(
    x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry, relu: bool, shortcut: Tensor | None
) -> Tensor:
    """``relu(conv(x) + shortcut)``. Where no gradient is needed, it overwrites `shortcut`."""
    if needs_grad(x, weight, bias, shortcut):
        return _FusedConv.apply(x, weight, bias, shortcut, geometry, relu)
    return _convolve(x, weight, bias, geometry, relu, shortcut)


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry, relu: bool, onto: Tensor | None
) -> Tensor:
    activation = "relu" if relu else None
    if onto is None:
        if geometry == _SAME_SIZE and winograd.pays(x, weight):
            return winograd.convolve(x, weight, bias, relu)
        shape = torch.Size([len(x), len(weight), *geometry.output_size(x, weight)])
        if shape.numel() * x.element_size() < LARGE:
            return torch.ops.mkldnn._convolution_pointwise.default(
                x, weight, bias, *geometry, activation or "none", [], ""
            )
        onto = empty_map(x, *shape).zero_()
    return torch.ops.mkldnn._convolution_pointwise_.binary(
        onto, x, weight, bias, *geometry, "add", 1.0, activation, [], ""
    )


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
        onto = None if shortcut is None else empty_map(x, *shortcut.shape).copy_(shortcut)
        y = _convolve(x, weight, bias, geometry, relu, onto)
        ctx.save_for_backward(x, weight, y if relu else None)
        ctx.geometry = geometry
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        for_x, for_weight, for_bias, for_shortcut, *_ = ctx.needs_input_grad
        if y is not None:
            grad = as_map(relu_gradient(_pixels(grad), _pixels(y)))
        grad = grad.contiguous(memory_format=torch.channels_last)
        return (
            _input_gradient(grad, x, weight, ctx.geometry) if for_x else None,
            _weight_gradient(grad, x, weight, ctx.geometry) if for_weight else None,
            _pixels(grad).sum((0, 1, 2)) if for_bias else None,
            grad if for_shortcut else None,
            None,
            None,
        )


def _input_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    if geometry == _SAME_SIZE and winograd.pays(x, weight):
        turned = weight.transpose(0, 1).flip(2, 3)
        return winograd.convolve(grad, turned, x.new_zeros(len(turned)), relu=False)
    if weight.shape[2:] != (1, 1) or geometry._replace(stride=(1, 1)) != _POINTWISE:
        return _by_pytorch(0, grad, x, weight, geometry)
    seen = as_map(linear(_pixels(grad), weight.flatten(1).T))
    if geometry == _POINTWISE:
        return seen
    whole = empty_map(x, *x.shape).zero_()
    whole[:, :, :: geometry.stride[0], :: geometry.stride[1]] = seen
    return whole


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """Each tap of the kernel is a linear layer on the pixels that it sees. For a pointwise or a
    strided convolution, that is up to five times as fast as oneDNN's own way.
    """
    (pad_y, pad_x), (stride_y, stride_x), (dilation_y, dilation_x), groups = geometry
    kernel, (height, width) = weight.shape[2:], grad.shape[2:]
    if groups > 1 or (stride_y == 1 and (kernel != (1, 1) or x.dtype != torch.float32)):
        return _by_pytorch(1, grad, x, weight, geometry)
    if pad_y or pad_x:
        padded = empty_map(
            x, len(x), x.shape[1], x.shape[2] + 2 * pad_y, x.shape[3] + 2 * pad_x
        ).zero_()
        padded[:, :, pad_y : pad_y + x.shape[2], pad_x : pad_x + x.shape[3]] = x
        x = padded
    taps = []
    for row, column in product(*map(range, kernel)):
        seen = x[:, :, row * dilation_y :: stride_y, column * dilation_x :: stride_x]
        taps.append(weight_gradient(_pixels(grad), _pixels(seen[:, :, :height, :width])))
    return torch.stack(taps, -1).unflatten(-1, kernel)


def _by_pytorch(wanted: int, grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """The gradient of the input (0) or of the weight (1)."""
    padding, stride, dilation, groups = geometry
    which = [index == wanted for index in range(3)]
    return torch.ops.aten.convolution_backward(
        grad, x, weight, None, stride, padding, dilation, False, [0, 0], groups, which
    )[wanted]


def _pixels(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)
