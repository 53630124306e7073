"""A convolution, a shortcut and ReLU in one pass, on channels-last CPU tensors."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dab_mm.ops import winograd
from dab_mm.ops.linear import relu_gradient
from dab_mm.ops.memory import LARGE, as_map, empty, empty_map, pixels
from dab_mm.ops.onednn import fast_dtype, needs_grad
from dab_mm.ops.products import product, transposed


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


_SAME_SIZE = Geometry((1, 1), (1, 1), (1, 1), 1)


def conv_and_relu(x: Tensor, conv: Any) -> Tensor:
    """For an `nn.Conv2d` with a bias, on any device."""
    if (dtype := fast_dtype(x)) is None:
        return conv(x).relu_()
    x = x.to(dtype).contiguous(memory_format=torch.channels_last)
    return fused_conv(x, conv.weight.to(dtype), conv.bias.to(dtype), Geometry.of(conv), True, None)


def fused_conv(
    x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry, relu: bool, shortcut: Tensor | None
) -> Tensor:
    """``relu(conv(x) + shortcut)``. Where no gradient is needed, it may overwrite `shortcut`."""
    method = _method_for(x, weight, geometry, shortcut)
    if needs_grad(x, weight, bias, shortcut):
        return _FusedConv.apply(x, weight, bias, shortcut, method, relu)
    return method.convolve(x, weight, bias, relu, shortcut, overwrite=True)


class _General:
    """oneDNN's convolution."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor, relu: bool, shortcut: Tensor | None, overwrite: bool
    ) -> Tensor:
        operands = x, weight.contiguous(memory_format=torch.channels_last), bias, *self.geometry
        shape = torch.Size([len(x), len(weight), *self.geometry.output_size(x, weight)])
        if shortcut is not None:
            onto = shortcut if overwrite else empty_map(x, *shape).copy_(shortcut)
        elif shape.numel() * x.element_size() >= LARGE:
            onto = empty_map(x, *shape).zero_()
        else:
            activation = "relu" if relu else "none"
            return torch.ops.mkldnn._convolution_pointwise.default(*operands, activation, [], "")
        return torch.ops.mkldnn._convolution_pointwise_.binary(
            onto, *operands, "add", 1.0, "relu" if relu else None, [], ""
        )

    def input_gradient(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return self._gradients(grad, x, weight, [True, False, False])[0]

    def weight_gradient(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return self._gradients(grad, x, weight, [False, True, False])[1]

    def _gradients(self, grad: Tensor, x: Tensor, weight: Tensor, which: list[bool]) -> tuple:
        padding, stride, dilation, groups = self.geometry
        return torch.ops.aten.convolution_backward(
            grad, x, weight, None, stride, padding, dilation, False, [0, 0], groups, which
        )


class _Strided(_General):
    """For the weight's gradient, each tap of the kernel is a linear layer on the pixels that it
    sees. That is up to five times as fast as oneDNN's own way.
    """

    def weight_gradient(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        (pad_y, pad_x), (stride_y, stride_x), (dilation_y, dilation_x), _ = self.geometry
        (batch, channels, height, width), kernel = x.shape, weight.shape[2:]
        if pad_y or pad_x:
            padded = empty_map(x, batch, channels, height + 2 * pad_y, width + 2 * pad_x).zero_()
            padded[:, :, pad_y : pad_y + height, pad_x : pad_x + width] = x
            x = padded
        taps = []
        for row, column in itertools.product(*map(range, kernel)):
            seen = x[:, :, row * dilation_y :: stride_y, column * dilation_x :: stride_x]
            taps.append(product(_rows(grad).T, _rows(seen[:, :, : grad.shape[2], : grad.shape[3]])))
        return transposed(torch.stack(taps).flatten(1)).view(weight.shape)


class _Pointwise(_General):
    """A matrix product on the pixels, or with a stride on some of them."""

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor, relu: bool, shortcut: Tensor | None, overwrite: bool
    ) -> Tensor:
        if x.dtype != torch.float32:
            return super().convolve(x, weight, bias, relu, shortcut, overwrite)
        seen, addend = self._seen(x), None if shortcut is None else _rows(shortcut)
        y = product(_rows(seen), weight.flatten(1).T, bias, addend, relu, addend if overwrite else None)
        return _map_like(seen, y)

    def input_gradient(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        seen = _map_like(grad, product(_rows(grad), weight.flatten(1)))
        if seen.shape == x.shape:
            return seen
        whole = empty_map(x, *x.shape).zero_()
        self._seen(whole).copy_(seen)
        return whole

    def weight_gradient(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        if x.dtype != torch.float32 and self.geometry.stride == (1, 1):
            return super().weight_gradient(grad, x, weight)
        return product(_rows(grad).T, _rows(self._seen(x))).view(weight.shape)

    def _seen(self, x: Tensor) -> Tensor:
        return x[:, :, :: self.geometry.stride[0], :: self.geometry.stride[1]]


class _Winograd(_General):
    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor, relu: bool, shortcut: Tensor | None, overwrite: bool
    ) -> Tensor:
        return winograd.convolve(x, weight, bias, relu)

    def input_gradient(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return winograd.input_gradient(grad, weight)

    def weight_gradient(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return winograd.weight_gradient(grad, x)


def _method_for(x: Tensor, weight: Tensor, geometry: Geometry, shortcut: Tensor | None) -> _General:
    if geometry.groups > 1:
        return _General(geometry)
    if weight.shape[2:] == (1, 1) and not any(geometry.padding):
        return _Pointwise(geometry)
    if geometry == _SAME_SIZE and shortcut is None and winograd.pays(x, weight):
        return _Winograd(geometry)
    return _General(geometry) if geometry.stride == (1, 1) else _Strided(geometry)


class _FusedConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        shortcut: Tensor | None,
        method: _General,
        relu: bool,
    ) -> Tensor:
        y = method.convolve(x, weight, bias, relu, shortcut, overwrite=False)
        ctx.save_for_backward(x, weight, y if relu else None)
        ctx.method = method
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        for_x, for_weight, for_bias, for_shortcut, *_ = ctx.needs_input_grad
        if y is not None:
            grad = as_map(relu_gradient(pixels(grad), pixels(y)))
        grad = grad.contiguous(memory_format=torch.channels_last)
        return (
            ctx.method.input_gradient(grad, x, weight) if for_x else None,
            ctx.method.weight_gradient(grad, x, weight) if for_weight else None,
            _rows(grad).sum(0) if for_bias else None,
            grad if for_shortcut else None,
            None,
            None,
        )


def _rows(x: Tensor) -> Tensor:
    """A row for each pixel."""
    x = pixels(x)
    return (x if x.is_contiguous() else empty(x, *x.shape).copy_(x)).flatten(0, 2)


def _map_like(x: Tensor, rows: Tensor) -> Tensor:
    return as_map(rows.view(len(x), *x.shape[2:], -1))
