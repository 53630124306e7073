"""DETR's head, which has no anchors."""

from typing import Any

import torch
import torch.nn.functional as F
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from dab_mm.detection.heads import SetHead
from dab_mm.layers import FFN, Linear
from dab_mm.registry import MODELS
from dab_mm.weights import UNUSED_CLASSES, Weights


@MODELS.register_module()
class DETRHead(SetHead):
    """Predicts each box outright. The last of the C + 1 logits means "no object".

    A COCO classifier with a row for each category id has rows for ids that COCO never used. They
    count in its softmax, so they are loaded as `unused_classes` and added to "no object".
    """

    unused_classes: Tensor | None  # [rows, D + 1]: weights, then bias

    def __init__(self, num_reg_fcs: int = 2, **settings: Any) -> None:
        super().__init__(**settings)
        self.fc_cls = self.build_classifier()
        self.reg_ffn = FFN(self.embed_dims, self.embed_dims, num_reg_fcs, add_identity=False)
        self.fc_reg = Linear(self.embed_dims, 4)
        self.register_buffer("unused_classes", None)

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """From `hidden_states` [L, B, Q, D] to logits [L, B, Q, C + 1] and boxes [L, B, Q, 4]."""
        with torch.autocast(hidden_states.device.type, enabled=False):
            pred_boxes = self.fc_reg(self.reg_ffn(hidden_states).relu()).sigmoid()
        pred_logits = self.fc_cls(hidden_states)
        if self.unused_classes is not None:
            weight, bias = self.unused_classes[:, :-1], self.unused_classes[:, -1]
            unused_logits = F.linear(hidden_states, weight, bias)
            no_object = torch.cat([pred_logits[..., -1:], unused_logits], -1)
            no_object = no_object.logsumexp(-1, keepdim=True)
            pred_logits = torch.cat([pred_logits[..., :-1], no_object], -1)
        return pred_logits, pred_boxes

    def loss(
        self, hidden_states: Tensor, batch_data_samples: list[DetDataSample]
    ) -> dict[str, Tensor]:
        pred_logits, pred_boxes = self(hidden_states)
        return self.loss_by_feat(pred_logits, pred_boxes, batch_data_samples)

    def predict(
        self, hidden_states: Tensor, batch_data_samples: list[DetDataSample], rescale: bool = True
    ) -> list[InstanceData]:
        pred_logits, pred_boxes = self(hidden_states[-1:])
        return self.predict_by_feat(pred_logits, pred_boxes, batch_data_samples, rescale)

    def _load_from_state_dict(
        self, state_dict: Weights, prefix: str, metadata: dict, *rest: Any
    ) -> None:  # type: ignore[override]
        # The unused rows belong to their classifier, so they are replaced whenever it is.
        classifier = state_dict.get(f"{prefix}fc_cls.weight")
        if classifier is not None and classifier.shape == self.fc_cls.weight.shape:
            if UNUSED_CLASSES in metadata:  # as in a converted file
                state_dict[f"{prefix}{UNUSED_CLASSES}"] = metadata[UNUSED_CLASSES]
            rows = state_dict.get(f"{prefix}{UNUSED_CLASSES}")
            self.unused_classes = None if rows is None else self.fc_cls.weight.new_empty(rows.shape)
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
