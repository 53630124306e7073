"""A convolution, a shortcut and ReLU in one pass, on channels-last tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dab_mm.ops.autograd import Gradients, Kernel, needs_grad
from dab_mm.ops.cpu.convolution_methods import Geometry, best_method
from dab_mm.ops.cpu.linear import relu_gradient
from dab_mm.ops.cpu.memory import as_map, pixels
from dab_mm.ops.cpu.support import compute_dtype
from dab_mm.ops.folding import can_bypass, can_fuse, scale_and_shift

_OUTPUT_MULTIPLE = 32
_POINTWISE = Geometry(padding=(0, 0), stride=(1, 1), dilation=(1, 1), groups=1)


def narrow_conv(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """Filters of zeros fill up the last vector of channels, which Winograd's method needs."""
    if compute_dtype(x) != torch.float32 or not can_fuse(conv):
        return NotImplemented
    if conv.bias is None or conv.groups > 1:
        return NotImplemented
    spare = -conv.out_channels % _OUTPUT_MULTIPLE
    weight, bias = F.pad(conv.weight, (0,) * 7 + (spare,)), F.pad(conv.bias, (0, spare))
    x = x.contiguous(memory_format=torch.channels_last)
    return fused_conv(x, weight, bias, Geometry.of(conv), relu=False)[:, : conv.out_channels]


def hidden_conv(
    x: Tensor, conv: nn.Conv2d, activation: Callable[[Tensor], Tensor] = F.relu
) -> Tensor:
    """Autocast is ignored: for 3x3 kernels, Winograd's method in float32 is as fast."""
    if not compute_dtype(x) or not can_fuse(conv) or conv.bias is None:
        return NotImplemented
    x = x.to(conv.weight.dtype).contiguous(memory_format=torch.channels_last)
    is_relu = activation is F.relu or can_bypass(activation, nn.ReLU)
    with torch.autocast("cpu", enabled=False):
        y = fused_conv(x, conv.weight, conv.bias, Geometry.of(conv), is_relu)
    return y if is_relu else _activate(y, activation)


def _activate(y: Tensor, activation: Any) -> Tensor:
    """In place where that can be, which keeps the result on recycled memory."""
    if not needs_grad(y) and can_bypass(activation, nn.GELU):
        return torch.ops.aten.gelu_(y, approximate=activation.approximate)
    if not needs_grad(y) and can_bypass(activation, nn.SiLU):
        return F.silu(y, inplace=True)
    return activation(y)


def conv_group_norm(x: Tensor, conv: Any, norm: Any) -> Tensor:
    """Folds the norm into a 1x1 convolution that widens one image, in inference.

    The output's statistics follow from the mean and covariance of the input, which is far smaller.
    """
    if not (can_fuse(conv) and can_bypass(norm, nn.GroupNorm) and norm.affine):
        return NotImplemented
    is_pointwise = conv.kernel_size == (1, 1) and Geometry.of(conv) == _POINTWISE
    if not is_pointwise or conv.bias is None or 2 * conv.in_channels > conv.out_channels:
        return NotImplemented
    if len(x) > 1 or compute_dtype(x) != torch.float32 or torch.is_grad_enabled():
        return NotImplemented
    cells, weight = pixels(x).flatten(0, 2), conv.weight.flatten(1)
    means = (weight @ cells.mean(0) + conv.bias).view(norm.num_groups, -1)
    variances = (weight @ cells.T.cov(correction=0) * weight).sum(1).view_as(means)
    group_means = means.mean(1, keepdim=True).expand_as(means)
    group_variances = (variances + (means - group_means) ** 2).mean(1, keepdim=True)
    statistics = group_means.flatten(), group_variances.expand_as(means).flatten()
    scale, shift = scale_and_shift(norm.weight, norm.bias, *statistics, norm.eps)
    x = x.contiguous(memory_format=torch.channels_last)
    folded = conv.weight * scale[:, None, None, None], conv.bias * scale + shift
    return fused_conv(x, *folded, _POINTWISE, relu=False)


def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    geometry: Geometry,
    relu: bool,
    shortcut: Tensor | None = None,
) -> Tensor:
    """``relu(conv(x) + shortcut)``. Where no gradient is needed, it may overwrite `shortcut`."""
    method = best_method(x, weight, geometry)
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
