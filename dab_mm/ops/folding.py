"""MMDetection's ResNet with its frozen batch norm folded in, for a back end's convolutions."""

from collections.abc import Callable
from typing import Any

from mmdet.models.backbones.resnet import BasicBlock, Bottleneck, ResLayer, ResNet
from torch import Tensor, nn

from dab_mm.compat.torch_modes import is_hooked, is_ordinary

# ``(x, conv, norm, relu=True, shortcut=None)`` to ``relu(norm(conv(x)) + shortcut)``.
FoldedConv = Callable[..., Tensor]

_WITHOUT_WEIGHTS = (nn.ReLU, nn.MaxPool2d, nn.Sequential, BasicBlock, Bottleneck, ResLayer)


def parts_of(resnet: ResNet) -> list[nn.Module]:
    return list(resnet.modules())[1:]


def can_fold(resnet: ResNet, parts: list[nn.Module]) -> bool:
    is_usual = not (resnet.deep_stem or resnet.with_cp or resnet.plugins)
    return is_usual and all(map(_can_fold, parts))


def _can_fold(module: Any) -> bool:
    if type(module) is nn.Conv2d:
        return can_fuse(module) and module.bias is None
    if type(module) is nn.BatchNorm2d:
        return is_frozen_norm(module)
    return type(module) in _WITHOUT_WEIGHTS


def is_frozen_norm(norm: Any) -> bool:
    """Whether `scale_and_shift` can stand in for this module."""
    if not can_bypass(norm, nn.BatchNorm2d):
        return False
    return norm.affine and norm.track_running_stats and not norm.training


def can_fuse(conv: Any) -> bool:
    if not can_bypass(conv, nn.Conv2d):
        return False
    return conv.padding_mode == "zeros" and not isinstance(conv.padding, str)


def can_bypass(module: object, *classes: type[nn.Module]) -> bool:
    """Whether `module` is exactly one of `classes`, and nobody would miss the call to it."""
    if not isinstance(module, nn.Module) or type(module) not in classes or is_hooked(module):
        return False
    return all(x is None or is_ordinary(x) for x in module._parameters.values())


def scale_and_shift(
    weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """What a frozen batch norm multiplies each channel by, and then adds to it. All are [C]."""
    scale = weight * (variance + eps).rsqrt()
    return scale, bias.addcmul(mean, scale, value=-1)


def folded_features(
    x: Tensor, resnet: ResNet, convolve: FoldedConv, max_pool: Callable[[Tensor], Tensor]
) -> tuple[Tensor, ...]:
    x = max_pool(convolve(x, resnet.conv1, resnet.norm1))
    outputs = []
    for index, name in enumerate(resnet.res_layers):
        for block in getattr(resnet, name):
            x = _folded_block(x, block, convolve)
        if index in resnet.out_indices:
            outputs.append(x)
    return tuple(outputs)


def _folded_block(x: Tensor, block: BasicBlock | Bottleneck, convolve: FoldedConv) -> Tensor:
    shortcut = x
    y = convolve(x, block.conv1, block.norm1)
    if block.downsample is not None:
        conv, norm = block.downsample
        shortcut = convolve(x, conv, norm, relu=False)
    if isinstance(block, BasicBlock):
        return convolve(y, block.conv2, block.norm2, shortcut=shortcut)
    y = convolve(y, block.conv2, block.norm2)
    return convolve(y, block.conv3, block.norm3, shortcut=shortcut)
