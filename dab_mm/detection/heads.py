"""What the heads share: from logits and boxes to losses or to detections.

The heads' `loss` and `predict` have MMDetection's signatures, so they serve in its detectors too.
"""

import math

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor, nn

from dab_mm.detection.loss import Predictions, SetLoss
from dab_mm.errors import not_finite
from dab_mm.inference.decoding import Decoding, Placement
from dab_mm.layers import Linear
from dab_mm.layers.tokens import content_box
from dab_mm.ops.transfer import download, upload
from dab_mm.registry import PartConfig

CLASS_PRIOR = 0.01  # every class's probability before training


class SetHead(nn.Module):
    """The loss and the post-processing. A subclass adds the layers that predict.

    Its methods take `pred_logits` [L, B, Q, C] and `pred_boxes` [L, B, Q, 4], as normalised
    (cx, cy, w, h).

    Args:
        aux_loss: Train every decoder layer's predictions, not only the last one's.
        sync_cls_avg_factor: Divide the class loss by the number of boxes averaged across
            processes, as the box losses are, rather than by this process's own.
        matches_per_box: Match each true box to so many queries, where there are enough. More than
            one trains faster, and leaves duplicates for NMS to remove.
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
        matches_per_box: int = 1,
        train_cfg: PartConfig | None = None,
        test_cfg: PartConfig | None = None,
    ) -> None:
        super().__init__()
        assigner = (train_cfg or {}).get("assigner")
        self.criterion = SetLoss(
            num_classes,
            loss_cls,
            loss_bbox,
            loss_iou,
            assigner,
            sync_cls_avg_factor,
            matches_per_box,
        )
        self.num_classes = num_classes
        self.embed_dims = embed_dims
        self.aux_loss = aux_loss
        self.test_cfg = test_cfg or {}
        self.use_sigmoid: bool = self.criterion.loss_cls.use_sigmoid

    def build_classifier(self) -> Linear:
        """A layer with a logit for each class. For a softmax, one more means "no object"."""
        if not self.use_sigmoid:
            return Linear(self.embed_dims, self.num_classes + 1)
        classifier = Linear(self.embed_dims, self.num_classes)
        nn.init.constant_(classifier.bias, math.log(CLASS_PRIOR / (1 - CLASS_PRIOR)))
        return classifier

    def loss_by_feat(
        self, pred_logits: Tensor, pred_boxes: Tensor, samples: list[DetDataSample]
    ) -> dict[str, Tensor]:
        """The losses of `SetLoss.forward`."""
        return self.losses_of({"": Predictions(pred_logits, pred_boxes, samples)})

    def losses_of(self, predictions: dict[str, Predictions]) -> dict[str, Tensor]:
        """The same for several predictions, whose keys go into their losses' names."""
        trained = [pred if self.aux_loss else pred.last_layer() for pred in predictions.values()]
        return {
            name.replace("loss", f"{prefix}loss"): loss
            for prefix, losses in zip(predictions, self.criterion(*trained), strict=True)
            for name, loss in losses.items()
        }

    def predict_by_feat(
        self, pred_logits: Tensor, pred_boxes: Tensor, samples: list[DetDataSample], rescale: bool
    ) -> list[InstanceData]:
        """The last layer's best detections in each image, as corners in pixels."""
        outputs = download(pred_logits[-1].detach().float(), pred_boxes[-1].detach().float())
        logits, boxes = (output.numpy() for output in outputs)
        if not (np.isfinite(logits).all() and np.isfinite(boxes).all()):
            raise not_finite(samples)
        limits = self.test_cfg.get("max_per_img"), self.test_cfg.get("nms_iou")
        decode = Decoding(self.use_sigmoid, *limits)
        placements = [_placement(sample, rescale) for sample in samples]
        return [
            InstanceData(
                bboxes=upload(found.boxes, pred_boxes, torch.float32),
                scores=upload(found.scores, pred_boxes, torch.float32),
                labels=upload(found.labels, pred_boxes, torch.long),
            )
            for found in map(decode, logits, boxes, placements)
        ]


def _placement(sample: DetDataSample, rescale: bool) -> Placement:
    """With `rescale`, boxes are wanted in the original image's pixels, and else in the input's."""
    height, width = sample.img_shape[:2]
    scale_factor = sample.scale_factor if rescale else (1, 1)
    return Placement((width, height), content_box(sample)[2:], scale_factor)
