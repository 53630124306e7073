"""The ways to compute a convolution and its gradients, on channels-last CPU tensors."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dab_mm.ops.cpu import support, winograd
from dab_mm.ops.cpu.memory import as_map, converted, empty_map, pixels
from dab_mm.ops.cpu.products import laid_out, product, transposed

MIN_RECYCLED_BYTES = 2**24  # the size of an output for which recycled memory is worth clearing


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
        sides = []
        axes = zip(x.shape[2:], weight.shape[2:], *self[:3], strict=True)
        for side, taps, padding, stride, dilation in axes:
            reach = dilation * (taps - 1) + 1
            sides.append((side + 2 * padding - reach) // stride + 1)
        return sides


_SAME_SIZE = Geometry((1, 1), (1, 1), (1, 1), 1)


def best_method(x: Tensor, weight: Tensor, geometry: Geometry) -> type["OneDNN"]:
    """The fastest way to convolve `x` [B, I, H, W] with `weight` [O, I / groups, rows, columns]."""
    if geometry.groups > 1 or not support.USE_OWN_PRODUCT:
        return OneDNN
    if weight.shape[2:] == (1, 1) and not any(geometry.padding) and x.dtype == torch.float32:
        return Pointwise
    if geometry == _SAME_SIZE and winograd.is_faster(x, weight):
        return Winograd
    return OneDNN if geometry.stride == (1, 1) else Strided


@dataclass
class OneDNN:
    x: Tensor
    weight: Tensor
    geometry: Geometry

    @staticmethod
    def layout_for(x: Tensor) -> tuple:
        """What the layout of `packed_weight` depends on."""
        return x.shape, x.dtype, torch.get_num_threads()

    def packed_weight(self) -> Tensor:
        """The weight in the layout that `output` reads fastest. It serves no gradient."""
        weight = self.weight.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._reorder_convolution_weight(weight, *self.geometry, self.x.shape)

    def output(self, bias: Tensor, relu: bool, shortcut: Tensor | None, overwrite: bool) -> Tensor:
        """With `overwrite`, it may take the place of `shortcut`."""
        x, weight = self.x, self.weight
        if not weight.is_mkldnn:
            weight = as_map(converted(pixels(weight), weight.dtype))  # channels last
        operands = x, weight, bias, *self.geometry
        shape = torch.Size([len(x), len(weight), *self.geometry.output_size(x, weight)])
        if shortcut is not None:
            onto = shortcut if overwrite else empty_map(x, *shape).copy_(shortcut)
        elif shape.numel() * x.element_size() >= MIN_RECYCLED_BYTES:
            onto = empty_map(x, *shape).zero_()
        else:
            activation = "relu" if relu else "none"
            return torch.ops.mkldnn._convolution_pointwise.default(*operands, activation, [], "")
        return torch.ops.mkldnn._convolution_pointwise_.binary(
            onto, *operands, "add", 1.0, "relu" if relu else None, [], ""
        )

    def input_gradient(self, grad: Tensor) -> Tensor:
        return self._gradients(grad, [True, False, False])[0]

    def weight_gradient(self, grad: Tensor) -> Tensor:
        return self._gradients(grad, [False, True, False])[1]

    def _gradients(self, grad: Tensor, wanted: list[bool]) -> tuple[Tensor, ...]:
        padding, stride, dilation, groups = self.geometry
        settings = stride, padding, dilation, False, [0, 0], groups
        return torch.ops.aten.convolution_backward(
            grad, self.x, self.weight, None, *settings, wanted
        )


class Strided(OneDNN):
    def weight_gradient(self, grad: Tensor) -> Tensor:
        """A product for each tap, with the pixels that it sees: up to five times oneDNN's speed."""
        (pad_y, pad_x), (stride_y, stride_x), (dilation_y, dilation_x), _ = self.geometry
        x, (batch, channels, height, width) = self.x, self.x.shape
        if pad_y or pad_x:
            x = empty_map(x, batch, channels, height + 2 * pad_y, width + 2 * pad_x).zero_()
            x[:, :, pad_y : pad_y + height, pad_x : pad_x + width] = self.x
        taps = []
        for row, column in itertools.product(*map(range, self.weight.shape[2:])):
            seen = x[:, :, row * dilation_y :: stride_y, column * dilation_x :: stride_x]
            taps.append(product(_rows(grad).T, _rows(seen[:, :, : grad.shape[2], : grad.shape[3]])))
        return transposed(torch.stack(taps).flatten(1)).view(self.weight.shape)


class Pointwise(OneDNN):
    """A matrix product on the pixels or, with a stride, on some of them."""

    @staticmethod
    def layout_for(x: Tensor) -> tuple:
        return ()

    def packed_weight(self) -> Tensor:
        return laid_out(self.weight.flatten(1).T).T[:, :, None, None]

    def output(self, bias: Tensor, relu: bool, shortcut: Tensor | None, overwrite: bool) -> Tensor:
        seen = self._seen(self.x)
        addend = None if shortcut is None else _rows(shortcut)
        out = addend if overwrite else None
        rows = product(_rows(seen), self.weight.flatten(1).T, bias, addend, relu, out)
        return _map_like(seen, rows)

    def input_gradient(self, grad: Tensor) -> Tensor:
        seen = _map_like(grad, product(_rows(grad), self.weight.flatten(1)))
        if seen.shape == self.x.shape:
            return seen
        whole = empty_map(self.x, *self.x.shape).zero_()
        self._seen(whole).copy_(seen)
        return whole

    def weight_gradient(self, grad: Tensor) -> Tensor:
        return product(_rows(grad).T, _rows(self._seen(self.x))).view(self.weight.shape)

    def _seen(self, x: Tensor) -> Tensor:
        return x[:, :, :: self.geometry.stride[0], :: self.geometry.stride[1]]


class Winograd(OneDNN):
    @staticmethod
    def layout_for(x: Tensor) -> tuple:
        return ()

    def packed_weight(self) -> Tensor:
        """Transformed filters are four times as large, and would take as long to read."""
        return self.weight

    def output(self, bias: Tensor, relu: bool, shortcut: Tensor | None, overwrite: bool) -> Tensor:
        if shortcut is None:
            return winograd.convolve(self.x, self.weight, bias, relu)
        total = winograd.convolve(self.x, self.weight, bias, relu=False).add_(shortcut)
        return total.relu_() if relu else total

    def input_gradient(self, grad: Tensor) -> Tensor:
        no_bias = grad.new_zeros(self.x.shape[1])
        return winograd.convolve(grad, self.weight.transpose(0, 1), no_bias, relu=False, flip=True)

    def weight_gradient(self, grad: Tensor) -> Tensor:
        return winograd.weight_gradient(grad, self.x)


def _rows(x: Tensor) -> Tensor:
    """A row for each pixel."""
    return converted(pixels(x), x.dtype).flatten(0, 2)


def _map_like(x: Tensor, rows: Tensor) -> Tensor:
    return as_map(rows.view(len(x), *x.shape[2:], rows.shape[1]))
