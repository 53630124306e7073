"""What the heads share, and DETR's: from the decoder's outputs to logits and boxes,
losses and detections.

`loss` and `predict` have MMDetection's signatures, so the heads serve in its detectors too.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torchvision.ops import batched_nms

from dab_mm.detection.loss import SetLoss
from dab_mm.errors import not_finite
from dab_mm.layers import FFN, Linear
from dab_mm.ops.transfer import upload
from dab_mm.registry import MODELS, PartConfig
from dab_mm.weights import Weights

CLASS_PRIOR = 0.01


class SetHead(nn.Module):
    """The classifier, the loss and the decoding that the heads share.

    Args:
        aux_loss: Train every decoder layer's predictions, not only the last one's.
        sync_cls_avg_factor: Divide the class loss by the number of boxes averaged across
            processes, as the box losses are, rather than by this process's own.
        test_cfg: `max_per_img` detections are reported. With `nms_iou`, which the papers don't
            use, those that overlap a better one of their class by more than that are dropped.
    """

    def __init__(
        self,
        num_classes: int,
        loss_cls: PartConfig,
        loss_bbox: PartConfig,
        loss_iou: PartConfig,
        embed_dims: int = 256,
        aux_loss: bool = True,
        sync_cls_avg_factor: bool = True,
        train_cfg: PartConfig | None = None,
        test_cfg: PartConfig | None = None,
    ) -> None:
        super().__init__()
        assigner = (train_cfg or {}).get("assigner")
        self.criterion = SetLoss(
            num_classes, loss_cls, loss_bbox, loss_iou, assigner, sync_cls_avg_factor
        )
        self.num_classes = num_classes
        self.embed_dims = embed_dims
        self.aux_loss = aux_loss
        self.test_cfg = test_cfg or {}
        self.use_sigmoid: bool = self.criterion.loss_cls.use_sigmoid
        self.fc_cls: Any = self.new_classifier()

    def new_classifier(self) -> Linear:
        classifier = Linear(self.embed_dims, self.num_classes + (not self.use_sigmoid))
        if self.use_sigmoid:
            nn.init.constant_(classifier.bias, math.log(CLASS_PRIOR / (1 - CLASS_PRIOR)))
        return classifier

    def loss_by_feat(
        self,
        logits: Tensor,
        boxes: Tensor,
        samples: list[DetDataSample],
        pairs: Tensor | None = None,
    ) -> dict[str, Tensor]:
        first = 0 if self.aux_loss else -1
        return self.criterion(logits[first:], boxes[first:], samples, pairs)

    def predict_by_feat(
        self, logits: Tensor, boxes: Tensor, samples: list[DetDataSample], rescale: bool
    ) -> list[InstanceData]:
        """The last layer's best detections, as corners in pixels."""
        if not (logits[-1].isfinite().all() & boxes[-1].isfinite().all()):
            raise not_finite(samples)
        scores, labels, queries = self._best(logits[-1].float())
        corners = bbox_cxcywh_to_xyxy(boxes[-1].float()).clamp(0, 1)
        corners = corners.gather(1, queries[..., None].expand(-1, -1, 4))
        detections = []
        for image, sample in enumerate(samples):
            bboxes = corners[image] * upload([*sample.img_shape[1::-1]] * 2, corners)
            if "content_box" in sample:  # the picture fills only a part of `img_shape`
                bboxes = bboxes.minimum(upload([*sample.content_box[2:]] * 2, corners))
            if rescale:
                bboxes = bboxes / upload([*sample.scale_factor] * 2, corners)
            found = InstanceData(bboxes=bboxes, scores=scores[image], labels=labels[image])
            if iou := self.test_cfg.get("nms_iou"):
                found = found[batched_nms(bboxes, found.scores, found.labels, iou)]
            detections.append(found)
        return detections

    def _best(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Scores, labels and query indices of each image's best detections."""
        limit = self.test_cfg.get("max_per_img", logits.shape[1])
        if self.use_sigmoid:  # a query may be reported for several classes
            scores = logits.sigmoid().flatten(1)
            scores, indices = scores.topk(min(limit, scores.shape[1]))
            return scores, indices % self.num_classes, indices // self.num_classes
        scores, labels = logits.softmax(-1)[..., :-1].max(-1)
        scores, queries = scores.topk(min(limit, scores.shape[1]))
        return scores, labels.gather(1, queries), queries


@MODELS.register_module()
class DETRHead(SetHead):
    """Predicts each box outright. The last of the C + 1 logits means "no object".

    A COCO classifier with a row for each category id has rows for ids that COCO never used. They
    count in its softmax, so they are loaded as `unused_classes` and added to "no object".
    """

    unused_classes: Tensor | None  # [rows, D + 1]: weights, then bias

    def __init__(self, num_reg_fcs: int = 2, **settings: Any) -> None:
        super().__init__(**settings)
        self.reg_ffn = FFN(self.embed_dims, self.embed_dims, num_reg_fcs, add_identity=False)
        self.fc_reg = Linear(self.embed_dims, 4)
        self.register_buffer("unused_classes", None)

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(hidden_states.device.type, enabled=False):
            boxes = self.fc_reg(self.reg_ffn(hidden_states).relu()).sigmoid()
        logits = self.fc_cls(hidden_states)
        if (rows := self.unused_classes) is not None:
            unused = F.linear(hidden_states, rows[:, :-1], rows[:, -1])
            no_object = torch.cat([logits[..., -1:], unused], -1).logsumexp(-1, keepdim=True)
            logits = torch.cat([logits[..., :-1], no_object], -1)
        return logits, boxes

    def loss(
        self, hidden_states: Tensor, batch_data_samples: list[DetDataSample]
    ) -> dict[str, Tensor]:
        logits, boxes = self(hidden_states)
        return self.loss_by_feat(logits, boxes, batch_data_samples)

    def predict(
        self, hidden_states: Tensor, batch_data_samples: list[DetDataSample], rescale: bool = True
    ) -> list[InstanceData]:
        logits, boxes = self(hidden_states[-1:])
        return self.predict_by_feat(logits, boxes, batch_data_samples, rescale)

    def _load_from_state_dict(self, state_dict: Weights, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        # The unused rows come and go with their classifier.
        classifier = state_dict.get(f"{prefix}fc_cls.weight")
        if classifier is not None and classifier.shape == self.fc_cls.weight.shape:
            rows = state_dict.get(f"{prefix}unused_classes")
            self.unused_classes = None if rows is None else self.fc_cls.weight.new_empty(rows.shape)
        super()._load_from_state_dict(state_dict, prefix, *rest)
