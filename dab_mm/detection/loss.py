"""The set loss: match each layer's predictions to the true boxes, then compare the pairs."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from mmdet.models.losses import FocalLoss, QualityFocalLoss, VarifocalLoss
from mmdet.registry import TASK_UTILS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_overlaps, bbox_xyxy_to_cxcywh
from mmdet.utils import reduce_mean
from mmengine.dist import get_world_size
from torch import Tensor, nn

from dab_mm.detection.boxes import box_scale
from dab_mm.detection.matching import Matches, ToMatch, match
from dab_mm.detection.quality_focal_loss import scores_by_class
from dab_mm.errors import InputError
from dab_mm.ops.transfer import upload, without_blocking_uploads
from dab_mm.registry import PartConfig, build_part

LayerLosses = tuple[Tensor, ...]  # a scalar for each layer


class Predictions(NamedTuple):
    """What a loss is taken of."""

    logits: Tensor  # [L, B, Q, C]
    boxes: Tensor  # [L, B, Q, 4], as normalised (cx, cy, w, h)
    samples: list[DetDataSample]  # B of them, with `gt_instances`
    # [3, N], the indices of an image, a query, and a true box counted through the batch. If they
    # are given, they take the place of the matching in every layer.
    pairs: Tensor | None = None

    def to(self, dtype: torch.dtype) -> "Predictions":
        return self._replace(logits=self.logits.to(dtype), boxes=self.boxes.to(dtype))

    def last_layer(self) -> "Predictions":
        return self._replace(logits=self.logits[-1:], boxes=self.boxes[-1:])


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
        matches_per_box: int = 1,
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
        self.matches_per_box = matches_per_box

    def forward(self, *predictions: Predictions) -> list[dict[str, Tensor]]:
        """For each of `predictions`, which are of one batch: the last layer's three losses, and
        each earlier layer's under ``d0.``, ``d1.``...
        """
        logits, boxes, samples, _ = predictions[0]
        # In float16 an overflow is no fault: the loss is then NaN, and its scaler skips the step.
        may_overflow = logits.dtype == torch.float16
        dtype = torch.promote_types(boxes.dtype, torch.float32)
        device = logits.device
        with torch.autocast(device.type, enabled=False), without_blocking_uploads(device):
            exact = [pred.to(dtype) for pred in predictions]
            scales = upload([box_scale(sample) for sample in samples], boxes, dtype)
            corners = [bbox_cxcywh_to_xyxy(pred.boxes) * scales[:, None] for pred in exact]
            matches = self._matches(exact, corners, may_overflow)
            return [
                _by_name(*self._layer_losses(*inputs, scales))
                for inputs in zip(exact, corners, matches, strict=True)
            ]

    def _matches(
        self, predictions: list[Predictions], corners: list[Tensor], may_overflow: bool
    ) -> list[Matches]:
        """The given pairs, or else those of the matching."""
        if self.match_costs is None:
            raise InputError("training needs model.train_cfg.assigner in the config")
        tasks = []
        for (logits, _, samples, pairs), pred_corners in zip(predictions, corners, strict=True):
            if pairs is not None:
                continue
            if may_overflow:
                logits, pred_corners = logits.nan_to_num(0, 0, 0), pred_corners.nan_to_num(0, 0, 0)
            tasks.append(ToMatch(logits, pred_corners, samples))
        found = iter(match(tasks, self.match_costs, self.matches_per_box))
        return [
            next(found) if pred.pairs is None else _in_every_layer(pred.pairs, len(pred.logits))
            for pred in predictions
        ]

    def _layer_losses(
        self, predictions: Predictions, pred_corners: Tensor, matches: Matches, scales: Tensor
    ) -> tuple[LayerLosses, LayerLosses, LayerLosses]:
        pred_logits, pred_boxes, samples, _ = predictions
        num_layers, batch_size, num_queries, _ = pred_logits.shape
        layer, image, query, gt = (indices.flatten() for indices in matches)
        matched = layer, image, query
        matched_boxes, matched_corners = pred_boxes[matched], pred_corners[matched]
        gt_labels = torch.cat([sample.gt_instances.labels for sample in samples])[gt]
        gt_corners = torch.cat([sample.gt_instances.bboxes for sample in samples])[gt]
        gt_boxes = bbox_xyxy_to_cxcywh(gt_corners / scales[image])
        gt_classes = self._class_target(
            pred_logits, matched, gt_labels, matched_corners, gt_corners
        )

        loss_cls = self.loss_cls(pred_logits.flatten(0, 2), gt_classes, reduction_override="none")
        loss_bbox = self.loss_bbox(matched_boxes, gt_boxes, reduction_override="none")
        loss_iou = self.loss_iou(matched_corners, gt_corners, reduction_override="none")

        num_matched = matches.gt.shape[1]
        num_unmatched = batch_size * num_queries - num_matched
        cls_avg_factor, box_avg_factor = self._avg_factors(num_matched, num_unmatched, pred_boxes)
        return (
            _sum_by_layer(loss_cls / cls_avg_factor, num_layers),
            _sum_by_layer(loss_bbox / box_avg_factor, num_layers),
            _sum_by_layer(loss_iou / box_avg_factor, num_layers),
        )

    def _class_target(
        self,
        pred_logits: Tensor,
        matched: tuple[Tensor, Tensor, Tensor],
        gt_labels: Tensor,
        matched_corners: Tensor,
        gt_corners: Tensor,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The target of all L * B * Q queries, in the form that `loss_cls` takes."""
        shape = pred_logits.shape[:3]
        background = gt_labels.new_full(shape, self.num_classes)
        labels = background.index_put(matched, gt_labels).flatten()
        if isinstance(self.loss_cls, QualityFocalLoss | VarifocalLoss):
            ious = bbox_overlaps(matched_corners.detach(), gt_corners, is_aligned=True)
            scores = ious.new_zeros(shape).index_put(matched, ious).flatten()
            if isinstance(self.loss_cls, VarifocalLoss):
                return scores_by_class(labels, scores, self.num_classes)
            return labels, scores
        if isinstance(self.loss_cls, FocalLoss):
            # Given labels on a GPU, it would call a compiled operator.
            return F.one_hot(labels, self.num_classes + 1)[:, :-1]
        return labels

    def _avg_factors(
        self, num_matched: int, num_unmatched: int, like: Tensor
    ) -> tuple[Tensor, Tensor]:
        """What a layer's class loss and its box losses are divided by."""
        cls_count = num_matched + self.background_weight * num_unmatched
        counts = upload([cls_count, num_matched], like)
        # The total of all processes is taken to be at least 1.
        cls_avg_factor, box_avg_factor = reduce_mean(counts).clamp(min=1 / get_world_size())
        if not self.sync_cls_avg_factor:
            cls_avg_factor = counts[0].clamp(min=1)
        return cls_avg_factor, box_avg_factor


def _in_every_layer(pairs: Tensor, num_layers: int) -> Matches:
    layers = torch.arange(num_layers, device=pairs.device)
    return Matches(*torch.broadcast_tensors(layers[:, None], *pairs))


def _by_name(
    loss_cls: LayerLosses, loss_bbox: LayerLosses, loss_iou: LayerLosses
) -> dict[str, Tensor]:
    losses = {}
    last = len(loss_cls) - 1
    for layer in (last, *range(last)):
        prefix = "" if layer == last else f"d{layer}."
        losses[f"{prefix}loss_cls"] = loss_cls[layer]
        losses[f"{prefix}loss_bbox"] = loss_bbox[layer]
        losses[f"{prefix}loss_iou"] = loss_iou[layer]
    return losses


def _sum_by_layer(losses: Tensor, num_layers: int) -> LayerLosses:
    if losses.dim() == 0:  # MMDetection's losses give a plain zero when there are no pairs
        return losses.expand(num_layers).unbind()
    return losses.reshape(num_layers, losses.numel() // num_layers).sum(1).unbind()
