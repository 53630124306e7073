"""The heads that predict each box as a step from its anchor."""

from functools import partial
from typing import Any

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor, nn

from dab_mm.detection.anchors import new_box_mlp, refine
from dab_mm.detection.heads import SetHead
from dab_mm.layers import FFN, Linear
from dab_mm.registry import MODELS


class AnchorHead(SetHead):
    """`forward` takes the last L layers' outputs and anchors to logits [L, B, Q, C] and boxes."""

    def loss(
        self, hidden_states: Tensor, references: Tensor, batch_data_samples: list[DetDataSample]
    ) -> dict[str, Tensor]:
        logits, boxes = self(hidden_states, references)
        return self.loss_by_feat(logits, boxes, batch_data_samples)

    def predict(
        self,
        hidden_states: Tensor,
        references: Tensor,
        batch_data_samples: list[DetDataSample],
        rescale: bool = True,
    ) -> list[InstanceData]:
        logits, boxes = self(hidden_states[-1:], references[-1:])
        return self.predict_by_feat(logits, boxes, batch_data_samples, rescale)


@MODELS.register_module()
class DABDETRHead(AnchorHead):
    """The decoder borrows its box MLP, `fc_reg`.

    Args:
        bbox_embed_diff_each_layer: Give each of `num_layers` decoder layers its own box MLP.
        class_embed_diff_each_layer: The same for the classifier. Our detectors fill in
            `num_layers`.
        settings: `SetHead`'s arguments.
    """

    def __init__(
        self,
        bbox_embed_diff_each_layer: bool = False,
        class_embed_diff_each_layer: bool = False,
        num_layers: int = 6,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.fc_reg: nn.Module = new_box_mlp(self.embed_dims)
        if bbox_embed_diff_each_layer:
            self.fc_reg = nn.ModuleList(new_box_mlp(self.embed_dims) for _ in range(num_layers))
        if class_embed_diff_each_layer:
            self.fc_cls = nn.ModuleList(self.new_classifier() for _ in range(num_layers))

    def forward(self, hidden_states: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
        logits = _by_layer(self.fc_cls, hidden_states)
        return logits, refine(references, partial(_by_layer, self.fc_reg), hidden_states)


def _by_layer(module: nn.Module, hidden_states: Tensor) -> Tensor:
    if not isinstance(module, nn.ModuleList):
        return module(hidden_states)
    last_layers = zip(list(module)[-len(hidden_states) :], hidden_states, strict=True)
    return torch.stack([layer_module(hidden) for layer_module, hidden in last_layers])


@MODELS.register_module()
class ConditionalDETRHead(AnchorHead):
    """Its box MLP has the names that MMDetection gives it in this model."""

    def __init__(self, num_reg_fcs: int = 2, **settings: Any) -> None:
        super().__init__(**settings)
        self.reg_ffn = FFN(self.embed_dims, self.embed_dims, num_reg_fcs, add_identity=False)
        self.fc_reg = Linear(self.embed_dims, 4)
        for parameter in self.fc_reg.parameters():
            nn.init.zeros_(parameter)

    def forward(self, hidden_states: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
        return self.fc_cls(hidden_states), refine(references, self._steps, hidden_states, eps=1e-5)

    def _steps(self, hidden_states: Tensor) -> Tensor:
        return self.fc_reg(self.reg_ffn(hidden_states).relu())
