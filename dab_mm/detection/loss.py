"""The set loss: match each layer's predictions to the true boxes, then compare the pairs."""

import torch
import torch.nn.functional as F
from mmdet.models.losses import FocalLoss, QualityFocalLoss
from mmdet.registry import TASK_UTILS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_overlaps, bbox_xyxy_to_cxcywh
from mmdet.utils import reduce_mean
from mmengine.dist import get_world_size
from torch import Tensor, nn

from dab_mm.detection.matching import match
from dab_mm.errors import InputError
from dab_mm.ops.transfer import upload
from dab_mm.registry import PartConfig, build_part


class SetLoss(nn.Module):
    """MMDetection's DETR loss, from the same configs, with one call of each term for all layers.

    A softmax `loss_cls` may have `class_weight` and `bg_cls_weight`, as in `mmdet.DETRHead`.
    """

    def __init__(
        self,
        num_classes: int,
        loss_cls: PartConfig,
        loss_bbox: PartConfig,
        loss_iou: PartConfig,
        assigner: PartConfig | None,
        sync_cls_avg_factor: bool,
    ) -> None:
        super().__init__()
        loss_cls = dict(loss_cls)
        self.background_weight = 0.0
        if (class_weight := loss_cls.get("class_weight")) is not None:
            self.background_weight = loss_cls.pop("bg_cls_weight", class_weight)
            loss_cls["class_weight"] = [class_weight] * num_classes + [self.background_weight]
        self.num_classes = num_classes
        self.loss_cls = build_part(loss_cls)
        self.loss_bbox = build_part(loss_bbox)
        self.loss_iou = build_part(loss_iou)
        self.match_costs = TASK_UTILS.build(assigner).match_costs if assigner else None
        self.sync_cls_avg_factor = sync_cls_avg_factor

    def forward(
        self,
        logits: Tensor,
        boxes: Tensor,
        samples: list[DetDataSample],
        pairs: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """The last layer's three losses, and each earlier layer's under ``d0.``, ``d1.``...

        Known `pairs` [3, N] of image, query and true box take the place of the matching.
        """
        with torch.autocast(logits.device.type, enabled=False):
            dtype = torch.promote_types(boxes.dtype, torch.float32)
            terms = self._layer_losses(logits.to(dtype), boxes.to(dtype), samples, pairs)
        last = len(logits) - 1
        return {
            name if layer == last else f"d{layer}.{name}": losses[layer]
            for layer in (last, *range(last))
            for name, losses in terms.items()
        }

    def _layer_losses(
        self, logits: Tensor, boxes: Tensor, samples: list[DetDataSample], pairs: Tensor | None
    ) -> dict[str, tuple[Tensor, ...]]:
        if self.match_costs is None:
            raise InputError("training needs model.train_cfg.assigner in the config")
        image_sizes = upload([[*sample.img_shape[1::-1]] * 2 for sample in samples], boxes)
        corners = bbox_cxcywh_to_xyxy(boxes) * image_sizes[:, None]
        if pairs is None:
            layer, image, query, gt = match(logits, corners, samples, self.match_costs)
        else:
            layers = torch.arange(len(logits), device=logits.device)
            layer, image, query, gt = torch.broadcast_tensors(layers[:, None], *pairs)
        matched = layer.flatten(), image.flatten(), query.flatten()

        gt_labels = torch.cat([sample.gt_instances.labels for sample in samples])[gt.flatten()]
        gt_corners = torch.cat([sample.gt_instances.bboxes for sample in samples])[gt.flatten()]
        gt_boxes = bbox_xyxy_to_cxcywh(gt_corners / image_sizes[image.flatten()])
        class_target = self._class_target(logits, matched, gt_labels, corners, gt_corners)

        num_layers, num_pairs = gt.shape
        num_unmatched = logits.shape[1] * logits.shape[2] - num_pairs
        class_count = num_pairs + self.background_weight * num_unmatched
        counts = upload([num_pairs, class_count], boxes)
        mean_counts = reduce_mean(counts).clamp(min=1 / get_world_size())  # a total of at least 1
        box_divisor, class_divisor = mean_counts
        if not self.sync_cls_avg_factor:
            class_divisor = counts[1].clamp(min=1)

        terms = {
            "loss_cls": (self.loss_cls, logits.flatten(0, 2), class_target, class_divisor),
            "loss_bbox": (self.loss_bbox, boxes[matched], gt_boxes, box_divisor),
            "loss_iou": (self.loss_iou, corners[matched], gt_corners, box_divisor),
        }
        return {
            name: _sum_by_layer(loss(pred, target, reduction_override="none") / divisor, num_layers)
            for name, (loss, pred, target, divisor) in terms.items()
        }

    def _class_target(
        self,
        logits: Tensor,
        matched: tuple[Tensor, Tensor, Tensor],
        gt_labels: Tensor,
        corners: Tensor,
        gt_corners: Tensor,
    ) -> Tensor | tuple[Tensor, Tensor]:
        labels = gt_labels.new_full(logits.shape[:3], self.num_classes)
        labels = labels.index_put(matched, gt_labels).flatten()
        if isinstance(self.loss_cls, QualityFocalLoss):
            ious = bbox_overlaps(corners[matched].detach(), gt_corners, is_aligned=True)
            return labels, ious.new_zeros(logits.shape[:3]).index_put(matched, ious).flatten()
        if isinstance(self.loss_cls, FocalLoss):
            # Given labels on a GPU, it would call a compiled operator.
            return F.one_hot(labels, self.num_classes + 1)[:, :-1]
        return labels


def _sum_by_layer(losses: Tensor, num_layers: int) -> tuple[Tensor, ...]:
    if losses.dim() == 0:  # MMDetection's losses give a plain zero when there are no pairs
        return losses.expand(num_layers).unbind()
    return losses.reshape(num_layers, losses.numel() // num_layers).sum(1).unbind()
