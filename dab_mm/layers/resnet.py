"""MMDetection's ResNet with the authors' DC5, and a fast path for frozen batch norm."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.backbones import resnet
from torch import Tensor, nn

from dab_mm.ops.convolution import fused_conv
from dab_mm.ops.cpu.convolution_methods import Geometry
from dab_mm.ops.fast_path import fast_dtype
from dab_mm.registry import MODELS

# More at once would only take more memory, all of it fresh from the system for each layer.
_PIXELS_AT_ONCE = 500_000
_PLAIN_MODULES = (
    *(nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d, nn.Sequential),
    *(resnet.BasicBlock, resnet.Bottleneck, resnet.ResLayer),
)


@MODELS.register_module()
class ResNet(resnet.ResNet):
    """Takes all of `mmdet.ResNet`'s settings, and two more.

    Args:
        dc5: Dilate the last stage instead of striding it. As in torchvision, and unlike with
            `dilations`, that stage's first block is not dilated.
        stage_blocks: The number of blocks in each stage, where it differs from `depth`'s.
    """

    def __init__(
        self,
        depth: int,
        dc5: bool = False,
        stage_blocks: Sequence[int] | None = None,
        **settings: Any,
    ) -> None:
        if stage_blocks:
            self.arch_settings: dict = {depth: (self.arch_settings[depth][0], stage_blocks)}
        if dc5:
            settings.update(strides=(1, 2, 2, 1), dilations=(1, 1, 1, 2))
        super().__init__(depth, **settings)
        if dc5:
            for conv in self.layer4[0].modules():
                if getattr(conv, "kernel_size", None) == (3, 3):
                    conv.dilation = conv.padding = (1, 1)
        if isinstance(self.init_cfg, dict) and self.init_cfg["type"] == "Pretrained":
            self.init_cfg: Any = {**self.init_cfg, "type": "dab_mm.PretrainedBackbone"}

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        dtype = fast_dtype(x)
        if dtype is None:
            return super().forward(x)
        x = x.to(dtype).contiguous(memory_format=torch.channels_last)
        if not self._can_fold():
            return super().forward(x)
        images_at_once = max(1, _PIXELS_AT_ONCE // x[0, 0].numel())
        if torch.is_grad_enabled() or images_at_once >= len(x):
            return self._folded_forward(x)
        parts = map(self._folded_forward, x.split(images_at_once))
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    def _folded_forward(self, x: Tensor) -> tuple[Tensor, ...]:
        x = self.maxpool(_folded_conv(x, self.conv1, self.norm1))
        outputs = []
        for index, name in enumerate(self.res_layers):
            for block in getattr(self, name):
                x = _folded_block(x, block)
            if index in self.out_indices:
                outputs.append(x)
        return tuple(outputs)

    def _can_fold(self) -> bool:
        """Whether this is a plain ResNet with fixed statistics, whose insides nobody hooks."""
        if self.deep_stem or self.with_cp or self.plugins:
            return False
        return all(_is_plain(module) for module in self.modules() if module is not self)


def _is_plain(module: nn.Module) -> bool:
    if isinstance(module, nn.BatchNorm2d) and (
        module.training or not module.affine or not module.track_running_stats
    ):
        return False
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return type(module) in _PLAIN_MODULES and not hooked


def _folded_block(x: Tensor, block: resnet.BasicBlock | resnet.Bottleneck) -> Tensor:
    y = _folded_conv(x, block.conv1, block.norm1)
    last = block.conv2, block.norm2
    if isinstance(block, resnet.Bottleneck):
        y = _folded_conv(y, *last)
        last = block.conv3, block.norm3
    if block.downsample is not None:
        conv, norm = block.downsample
        x = _folded_conv(x, conv, norm, relu=False)
    return _folded_conv(y, *last, shortcut=x)


def _folded_conv(
    x: Tensor, conv: Any, norm: Any, relu: bool = True, shortcut: Tensor | None = None
) -> Tensor:
    """``relu(norm(conv(x)) + shortcut)``. It may overwrite `shortcut`.

    Folding at each call costs about 1% at COCO's sizes, and leaves no copy that could go stale.
    """
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    weight = (conv.weight * scale[:, None, None, None]).to(x.dtype)
    bias = (norm.bias - norm.running_mean * scale).to(x.dtype)
    return fused_conv(x, weight, bias, Geometry.of(conv), relu, shortcut)
