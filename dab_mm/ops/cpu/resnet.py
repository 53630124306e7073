"""MMDetection's ResNet, channels last, with frozen batch norm folded into its convolutions."""

from functools import partial
from typing import Any

import torch
from mmdet.models.backbones.resnet import ResNet
from torch import Tensor, nn

from dab_mm.compat.torch_modes import is_hooked
from dab_mm.ops.autograd import needs_grad
from dab_mm.ops.cpu.convolution import fused_conv
from dab_mm.ops.cpu.convolution_methods import Geometry, best_method
from dab_mm.ops.cpu.memory import empty_map
from dab_mm.ops.cpu.support import compute_dtype
from dab_mm.ops.folding import can_fold, folded_features, parts_of, scale_and_shift
from dab_mm.ops.prepared import is_constant, prepared

# More at once would be no faster, and would only take more memory.
_PIXELS_AT_ONCE = 500_000


def resnet_features(images: Tensor, resnet: ResNet) -> tuple[Tensor, ...]:
    dtype = compute_dtype(images)
    parts = parts_of(resnet)
    if dtype is None or any(map(is_hooked, parts)):
        return NotImplemented
    x = images.to(dtype).contiguous(memory_format=torch.channels_last)
    if not can_fold(resnet, parts):
        return ResNet.forward(resnet, x)
    max_pool = partial(_max_pool, pool=resnet.maxpool)
    run = partial(folded_features, resnet=resnet, convolve=_folded_conv, max_pool=max_pool)
    images_at_once = max(1, _PIXELS_AT_ONCE // x[0, 0].numel())
    if torch.is_grad_enabled() or images_at_once >= len(x):
        return run(x)
    features = map(run, x.split(images_at_once))
    return tuple(torch.cat(level) for level in zip(*features, strict=True))


def _max_pool(x: Tensor, pool: nn.MaxPool2d) -> Tensor:
    """On recycled memory, as are the indices, which PyTorch writes even if nobody reads them."""
    if needs_grad(x):
        return pool(x)
    size = pool(x[:0]).shape[2:]  # of no image, which costs nothing
    output = empty_map(x, *x.shape[:2], *size)
    indices = empty_map(x.new_empty(0, dtype=torch.long), *output.shape)
    settings = pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode
    torch.ops.aten.max_pool2d_with_indices(x, *settings, out=output, indices=indices)
    return output


def _folded_conv(
    x: Tensor, conv: Any, norm: Any, relu: bool = True, shortcut: Tensor | None = None
) -> Tensor:
    """``relu(norm(conv(x)) + shortcut)``. It may overwrite `shortcut`."""
    scale, bias = prepared(norm.weight, x.dtype, partial(_affine, norm, x.dtype))
    num_outputs = x.numel() // x.shape[1] * conv.out_channels
    if torch.is_grad_enabled() or 4 * num_outputs >= conv.weight.numel():
        return _scaled_conv(x, conv, scale, bias, relu, shortcut)

    # A small map has far fewer outputs to scale than the convolution has weights.
    y = _scaled_conv(x, conv, None, torch.zeros_like(bias), relu=False, shortcut=None)
    torch.addcmul(bias.view(-1, 1, 1), y, scale.view(-1, 1, 1), out=y)
    y = y if shortcut is None else y.add_(shortcut)
    return y.relu_() if relu else y


def _scaled_conv(
    x: Tensor, conv: Any, scale: Tensor | None, bias: Tensor, relu: bool, shortcut: Tensor | None
) -> Tensor:
    def scaled() -> Tensor:
        return (conv.weight if scale is None else conv.weight * scale).to(x.dtype)

    geometry = Geometry.of(conv)
    if not is_constant(conv.weight):
        return fused_conv(x, scaled(), bias, geometry, relu, shortcut)
    method = best_method(x, conv.weight, geometry)
    form = method, method.layout_for(x), scale is None
    weight = prepared(conv.weight, form, lambda: method(x, scaled(), geometry).packed_weight())
    return method(x, weight, geometry).output(bias, relu, shortcut, overwrite=True)


def _affine(norm: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The norm's scale [C, 1, 1, 1] and its bias [C]."""
    statistics = norm.running_mean, norm.running_var
    scale, shift = scale_and_shift(norm.weight, norm.bias, *statistics, norm.eps)
    return scale.view(-1, 1, 1, 1), shift.to(dtype)
