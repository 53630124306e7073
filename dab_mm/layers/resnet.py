"""MMDetection's ResNet with the authors' DC5."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from mmdet.models.backbones import resnet
from torch import Tensor

from dab_mm.compat.openmp import keep_teams_whole
from dab_mm.ops.convolution import resnet_features
from dab_mm.registry import MODELS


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
        keep_teams_whole()
        if dc5:
            for conv in self.layer4[0].modules():
                if getattr(conv, "kernel_size", None) == (3, 3):
                    conv.dilation = conv.padding = (1, 1)
        if isinstance(self.init_cfg, dict) and self.init_cfg["type"] == "Pretrained":
            self.init_cfg: Any = {**self.init_cfg, "type": "dab_mm.PretrainedBackbone"}

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return resnet_features(x, self)

    def finest_map(self, x: Tensor) -> Tensor:
        """The first of the maps that `forward` returns, without running the later stages."""
        stages = copy(self)  # it shares the weights
        stages.res_layers = self.res_layers[: min(self.out_indices) + 1]
        return resnet_features(x, stages)[0]
