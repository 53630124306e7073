"""TransCenter's head: a heatmap of centres, and the box and displacement at each centre."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmdet.models.losses.gaussian_focal_loss import gaussian_focal_loss
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_overlaps
from mmdet.utils import reduce_mean
from mmengine.dist import get_world_size
from mmengine.structures import InstanceData
from torch import Tensor, nn

from dab_mm.layers.cells import LazyMap, convolve_patches, patches
from dab_mm.ops.convolution import conv_relu
from dab_mm.ops.transfer import upload, without_blocking_uploads
from dab_mm.registry import MODELS
from dab_mm.tracking.targets import STRIDE, ObjectTargets, Targets

HEATMAP_BIAS = -4.6  # a probability of 0.01
NO_PEAK = -1.0
SCORE_EPS = 1e-4  # keeps the focal loss's logarithms finite
LOSS_WEIGHTS = dict(
    heatmap=1.0, subcell_offset=1.0, box_offset=0.1, size=0.1, displacement=1.0, box=0.5, giou=0.4
)


class Features(NamedTuple):
    """The head's inputs: maps [B, D, h, w], or their 3x3 patches [N, 9, D] around N cells."""

    detection: Tensor
    tracking: Tensor
    previous_heatmap: Tensor  # has one channel


class Regression(NamedTuple):
    """What the head predicts for an object centred in a cell: maps [B, 2, h, w], or [N, 2].

    `ObjectTargets` describes the fields.
    """

    subcell_offset: Tensor | None
    box_offset: Tensor | None
    size: Tensor
    displacement: Tensor


class Branch(nn.Module):
    """A 3x3 convolution, ReLU and a 1x1 convolution. If `non_negative`, another ReLU follows."""

    def __init__(
        self, in_channels: int, hidden_channels: int, out_channels: int, non_negative: bool = False
    ) -> None:
        super().__init__()
        self.hidden = nn.Conv2d(in_channels, hidden_channels, 3, padding=1)
        self.output = nn.Conv2d(hidden_channels, out_channels, 1)
        self.non_negative = non_negative
        for conv in (self.hidden, self.output):
            nn.init.zeros_(conv.get_parameter("bias"))
        if non_negative:  # otherwise the last ReLU may be dead from the start
            self.output.weight.data.abs_()

    def forward(self, x: Tensor) -> Tensor:
        """From a map [B, D, h, w] to [B, out, h, w], or from patches [N, 9, D] to [N, out]."""
        if x.dim() == 4:
            return self._project(conv_relu(x, self.hidden))
        hidden = convolve_patches(x, self.hidden).relu()
        return self._project(hidden[:, :, None, None]).flatten(1)

    def _project(self, hidden: Tensor) -> Tensor:
        # In bfloat16, the cells at the top of a peak would tie, and each would be a detection.
        with torch.autocast(hidden.device.type, enabled=False):
            y = self.output(hidden.to(self.output.weight.dtype))
        return y.relu() if self.non_negative else y


@MODELS.register_module()
class TransCenterHead(nn.Module):
    """Predicts a heatmap of centres and a `Regression`, in cells of `STRIDE` pixels, x first.

    Args:
        with_offsets: Have the released model's two offset heads. Without them, as in the paper, a
            box is centred on its cell.
        loss_weights: Changes to `LOSS_WEIGHTS`.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        hidden_channels: int = 256,
        with_offsets: bool = True,
        loss_weights: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__()
        self.num_classes, self.with_offsets = num_classes, with_offsets
        self.loss_weights = LOSS_WEIGHTS | dict(loss_weights or {})
        self.heatmap = Branch(in_channels, hidden_channels, num_classes)
        nn.init.constant_(self.heatmap.output.get_parameter("bias"), HEATMAP_BIAS)
        self.box: Any = nn.ModuleDict()
        if with_offsets:
            self.box.subcell_offset = Branch(in_channels, hidden_channels, 2, non_negative=True)
            self.box.box_offset = Branch(in_channels, hidden_channels, 2)
        self.box.size = Branch(in_channels, hidden_channels, 2, non_negative=True)
        self.displacement = Branch(2 * in_channels + 1, hidden_channels, 2)

    def forward(self, features: Features) -> dict[str, Tensor]:
        """The result of ``mode="tensor"``: `heatmap_logits` [B, C, h, w], and the fields of
        `Regression` as maps [B, 2, h, w].
        """
        maps = {"heatmap_logits": self.heatmap(features.detection)}
        pred = self._regress(features, channel_axis=1)
        for name, values in zip(Regression._fields, pred, strict=True):
            if values is not None:
                maps[name] = values
        return maps

    def _regress(self, features: Features, channel_axis: int) -> Regression:
        detection, tracking, previous_heatmap = features
        subcell_offset = self.box.subcell_offset(detection) if self.with_offsets else None
        box_offset = self.box.box_offset(detection) if self.with_offsets else None
        size = self.box.size(detection)
        both_frames = torch.cat([detection.detach(), tracking, previous_heatmap], channel_axis)
        return Regression(subcell_offset, box_offset, size, self.displacement(both_frames))

    def loss(self, layer_features: Sequence[Features], targets: Targets) -> dict[str, Tensor]:
        """Each weighted loss, summed over the decoder's layers and averaged over the objects."""
        has_previous = targets.objects.has_previous
        counts = torch.stack([torch.ones_like(has_previous), has_previous]).sum(1)
        # The total of all processes is taken to be at least 1.
        num_objects, num_tracked = reduce_mean(counts.float()).clamp(min=1 / get_world_size())
        avg_factors = dict.fromkeys(("heatmap", "box", "giou"), num_objects)
        avg_factors |= dict.fromkeys(self.box, 2 * num_objects)  # each has an x and a y
        avg_factors["displacement"] = 2 * num_tracked

        layer_losses = [self._layer_losses(features, targets) for features in layer_features]
        losses = {}
        for name in layer_losses[0]:
            total = torch.stack([layer[name] for layer in layer_losses]).sum()
            losses[f"loss_{name}"] = total * (self.loss_weights[name] / avg_factors[name])
        return losses

    def _layer_losses(self, features: Features, targets: Targets) -> dict[str, Tensor]:
        """One layer's losses, summed over the objects, under the names of their weights."""
        scores = self.heatmap(features.detection).sigmoid().clamp(SCORE_EPS, 1 - SCORE_EPS)
        focal_loss = gaussian_focal_loss(scores, targets.heatmap, targets.valid, reduction="sum")
        losses = {"heatmap": focal_loss}

        gt = targets.objects
        at_centres = Features(*(patches(maps, gt.image_indices, gt.cells) for maps in features))
        pred = self._regress(at_centres, channel_axis=2)
        if pred.subcell_offset is not None and pred.box_offset is not None:
            losses["subcell_offset"] = (pred.subcell_offset - gt.subcell_offset).abs().sum()
            losses["box_offset"] = (pred.box_offset - gt.box_offset).abs().sum()
        losses["size"] = (pred.size - gt.size).abs().sum()
        displacement_errors = (pred.displacement - gt.displacement).abs()
        losses["displacement"] = (displacement_errors * gt.has_previous[:, None]).sum()

        pred_boxes, gt_boxes = _boxes(gt.cells, pred), _boxes(gt.cells, gt)
        losses["box"] = _box_l1_loss(pred_boxes, gt_boxes, scores.shape[2:])
        pred_corners, gt_corners = bbox_cxcywh_to_xyxy(pred_boxes), bbox_cxcywh_to_xyxy(gt_boxes)
        with without_blocking_uploads(scores.device):
            giou = bbox_overlaps(pred_corners, gt_corners, mode="giou", is_aligned=True)
        losses["giou"] = (1 - giou).sum()
        return losses

    def predict(
        self,
        logits: Tensor,
        detection_map: Tensor,
        tracking_map: Tensor | LazyMap,
        previous_heatmap: Tensor,
        max_per_img: int,
        score_thr: float,
    ) -> InstanceData:
        """One image's detections, in the input's pixels, at the peaks of its `logits` [C, h, w].

        The three maps are as in `Features`, with B = 1. A detection's `displacements` take its box
        to where it was in the previous frame. Rows with the score `NO_PEAK` are padding.
        """
        scores, labels, cells = _peaks(logits, max_per_img, score_thr)
        detection = patches(detection_map, 0, cells)
        if isinstance(tracking_map, Tensor):
            tracking = patches(tracking_map, 0, cells)
        else:
            tracking = tracking_map.patches(cells) if len(cells) else torch.empty_like(detection)
        at_peaks = Features(detection, tracking, patches(previous_heatmap, 0, cells))
        pred = self._regress(at_peaks, channel_axis=2)
        boxes = _boxes(cells, pred)
        previous_centres = cells + pred.displacement
        return InstanceData(
            bboxes=bbox_cxcywh_to_xyxy(boxes) * STRIDE,
            scores=scores,
            labels=labels,
            embeddings=detection[:, 4].float(),  # the middle of the 3x3 patch
            displacements=(previous_centres - boxes[:, :2]) * STRIDE,
        )


def _peaks(logits: Tensor, limit: int, score_thr: float) -> tuple[Tensor, Tensor, Tensor]:
    """The scores [N], labels [N] and cells [N, 2] of the best peaks of `logits` [C, h, w].

    To count them, a GPU would have to wait. So there N is `limit`, filled up with `NO_PEAK`.
    """
    _, height, width = logits.shape
    scores = logits.sigmoid()
    is_peak = (logits == F.max_pool2d(logits, 3, 1, 1)) & (scores >= score_thr)
    scores = scores.masked_fill(~is_peak, NO_PEAK).flatten()
    if logits.is_cpu:
        candidates = is_peak.flatten().nonzero()[:, 0]
    else:
        candidates = torch.arange(len(scores), device=scores.device)
    best = candidates[scores[candidates].sort(descending=True, stable=True).indices[:limit]]
    cells = torch.stack([best % width, best // width % height], 1)
    return scores[best], best // (height * width), cells


def _boxes(cells: Tensor, values: Regression | ObjectTargets) -> Tensor:
    """The boxes [N, 4] that `values` describe at `cells` [N, 2], as (cx, cy, w, h) in cells."""
    if values.subcell_offset is None or values.box_offset is None:
        centres = cells + 0.5
    else:
        centres = cells + values.subcell_offset + values.box_offset
    return torch.cat([centres, values.size], 1)


def _box_l1_loss(pred_boxes: Tensor, gt_boxes: Tensor, map_size: Sequence[int]) -> Tensor:
    """A centre's error counts as a share of the map, and a size's of the box's height."""
    heights = ((pred_boxes[:, 3:] + gt_boxes[:, 3:]) / 2).detach().clamp(min=1)
    map_sides = upload(map_size[::-1], heights).expand(len(heights), 2)
    scales = torch.cat([map_sides, heights, heights], 1)
    return ((pred_boxes - gt_boxes).abs() / scales).sum()
