"""A convolution, a shortcut and ReLU in one pass, on channels-last tensors."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dab_mm.ops.autograd import Gradients, Kernel, needs_grad
from dab_mm.ops.cpu.convolution_methods import Geometry, best_method
from dab_mm.ops.cpu.linear import relu_gradient
from dab_mm.ops.cpu.memory import as_map, pixels
from dab_mm.ops.cpu.support import compute_dtype
from dab_mm.ops.folding import can_fuse


def conv_relu(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """Autocast is ignored: for 3x3 kernels, Winograd's method in float32 is as fast."""
    if not compute_dtype(x) or not can_fuse(conv) or conv.bias is None:
        return NotImplemented
    x = x.to(conv.weight.dtype).contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu", enabled=False):
        return fused_conv(x, conv.weight, conv.bias, Geometry.of(conv), relu=True)


def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    geometry: Geometry,
    relu: bool,
    shortcut: Tensor | None = None,
) -> Tensor:
    """``relu(conv(x) + shortcut)``. Where no gradient is needed, it may overwrite `shortcut`."""
    method = best_method(x, weight, geometry, shortcut is not None)
    overwrite = not needs_grad(x, weight, bias, shortcut)
    return _FusedConv(method, geometry, relu, overwrite)(x, weight, bias, shortcut)


class _FusedConv(Kernel):
    def __init__(self, method: type, geometry: Geometry, relu: bool, overwrite: bool) -> None:
        self.method, self.geometry, self.overwrite = method, geometry, overwrite
        self.relu = self.saves_output = relu

    def plain(self, x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None) -> Tensor:
        padding, stride, dilation, groups = self.geometry
        y = F.conv2d(x, weight, bias, stride, padding, dilation, groups)
        y = y if shortcut is None else y + shortcut
        return y.relu() if self.relu else y

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None) -> Tensor:
        method = self.method(x, weight, self.geometry)
        return method.output(bias, self.relu, shortcut, self.overwrite)

    def backward(
        self, grad: Tensor, wanted: Sequence[bool], output: Tensor, *tensors: Tensor
    ) -> Gradients:
        x, weight, *_ = tensors
        for_x, for_weight, for_bias, for_shortcut = wanted
        if self.relu:
            grad = as_map(relu_gradient(pixels(grad), pixels(output)))
        grad = grad.contiguous(memory_format=torch.channels_last)
        method = self.method(x, weight, self.geometry)
        return (
            method.input_gradient(grad) if for_x else None,
            method.weight_gradient(grad) if for_weight else None,
            pixels(grad).sum((0, 1, 2)) if for_bias else None,
            grad if for_shortcut else None,
        )
