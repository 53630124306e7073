"""What the heads share: from logits and boxes to losses or to detections.

The heads' `loss` and `predict` have MMDetection's signatures, so they serve in its detectors too.
"""

import math

from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torchvision.ops import batched_nms

from dab_mm.detection.boxes import box_scale
from dab_mm.detection.loss import Predictions, SetLoss
from dab_mm.errors import not_finite
from dab_mm.layers import Linear
from dab_mm.ops.transfer import download_instances, upload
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
        logits, boxes = pred_logits[-1].float(), pred_boxes[-1].float()
        if not (logits.isfinite().all() & boxes.isfinite().all()):
            raise not_finite(samples)
        scores, labels, query_indices = self._top_scores(logits)
        corners = bbox_cxcywh_to_xyxy(boxes).clamp(0, 1)
        corners = corners.gather(1, query_indices[..., None].expand(-1, -1, 4))

        detections = []
        for image, sample in enumerate(samples):
            bboxes = _in_pixels(corners[image], sample, rescale)
            instances = InstanceData(bboxes=bboxes, scores=scores[image], labels=labels[image])
            if nms_iou := self.test_cfg.get("nms_iou"):
                instances = download_instances(instances)  # on a GPU, NMS would wait twice
                kept = batched_nms(instances.bboxes, instances.scores, instances.labels, nms_iou)
                instances = instances[kept]
            detections.append(instances)
        return detections

    def _top_scores(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From `logits` [B, Q, C] to the best detections' scores, labels and queries, [B, N]."""
        limit = self.test_cfg.get("max_per_img", logits.shape[1])
        if self.use_sigmoid:  # a query may be reported for several classes
            scores = logits.sigmoid().flatten(1)
            scores, indices = scores.topk(min(limit, scores.shape[1]))
            return scores, indices % self.num_classes, indices // self.num_classes
        scores, labels = logits.softmax(-1)[..., :-1].max(-1)
        scores, query_indices = scores.topk(min(limit, scores.shape[1]))
        return scores, labels.gather(1, query_indices), query_indices


def _in_pixels(corners: Tensor, sample: DetDataSample, rescale: bool) -> Tensor:
    """Normalised `corners` [N, 4] in the input's pixels, or with `rescale` in the original's."""
    corners = corners * upload(box_scale(sample), corners)
    if "content_box" in sample:  # the image fills only a part of `img_shape`
        right, bottom = sample.content_box[2:]
        corners = corners.minimum(upload([right, bottom, right, bottom], corners))
    if rescale:
        corners = corners / upload([*sample.scale_factor] * 2, corners)
    return corners
