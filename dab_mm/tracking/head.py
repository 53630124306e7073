"""The head that both versions of TransCenter share: a heatmap of centres, and the box at each."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from mmdet.models.losses.gaussian_focal_loss import gaussian_focal_loss
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_overlaps
from mmdet.utils import reduce_mean
from mmengine.dist import get_world_size
from torch import Tensor, nn

from dab_mm.errors import InputError
from dab_mm.inference.centres import box_centres, box_ends
from dab_mm.layers.cells import convolve_patches, patches
from dab_mm.layers.feedforward import build_activation
from dab_mm.ops.convolution import hidden_conv
from dab_mm.ops.transfer import upload, without_blocking_uploads
from dab_mm.registry import MODELS, PartConfig
from dab_mm.tracking.targets import DetectionTargets, ObjectTargets

HEATMAP_BIAS = -4.6  # a probability of 0.01
SCORE_EPS = 1e-4  # keeps the focal loss's logarithms finite
LOSS_WEIGHTS = dict(
    heatmap=1.0, subcell_offset=1.0, box_offset=0.1, size=0.1, displacement=1.0, box=0.5, giou=0.4
)
NON_NEGATIVE = ("subcell_offset", "size")  # these pass a last ReLU


class Regression(NamedTuple):
    """What the head predicts for an object centred in a cell: maps [B, 2, h, w], or [N, 2].

    `ObjectTargets` describes the fields.
    """

    size: Tensor
    subcell_offset: Tensor | None = None
    box_offset: Tensor | None = None


class Branch(nn.Module):
    """A 3x3 convolution, an activation and a 1x1 convolution."""

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        act_cfg: PartConfig | None = None,
    ) -> None:
        super().__init__()
        self.hidden = nn.Conv2d(in_channels, hidden_channels, 3, padding=1)
        self.activation = build_activation(act_cfg)
        self.output = nn.Conv2d(hidden_channels, out_channels, 1)
        for conv in (self.hidden, self.output):
            nn.init.zeros_(conv.get_parameter("bias"))

    def forward(self, x: Tensor) -> Tensor:
        """From a map [B, D, h, w] to [B, out, h, w], or from patches [N, 9, D] to [N, out]."""
        if x.dim() == 3:
            hidden = self.activation(convolve_patches(x, self.hidden))
            return self._project(hidden[:, :, None, None]).flatten(1)
        return self._project(hidden_conv(x, self.hidden, self.activation))

    def _project(self, hidden: Tensor) -> Tensor:
        # In bfloat16, the cells at the top of a peak would tie, and each would be a detection.
        with torch.autocast(hidden.device.type, enabled=False):
            return self.output(hidden.to(self.output.weight.dtype))


@MODELS.register_module()
class CentreHead(nn.Module):
    """Predicts a heatmap of centres and a `Regression`, in cells of `STRIDE` pixels, x first.

    Args:
        with_offsets: Have the released models' two offsets. Without them, as in the paper, a box
            is centred on its cell.
        shared_box_branch: Predict the whole `Regression` with one branch, as Lite does.
        act_cfg: The branches' activation, by default ReLU.
        loss_weights: Changes to `LOSS_WEIGHTS`.
        box_radius: Train the box at all cells within so many of an object's own, so that a peak
            which is off by that much still gives the right box. The papers' is 0.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        hidden_channels: int = 256,
        with_offsets: bool = True,
        shared_box_branch: bool = False,
        act_cfg: PartConfig | None = None,
        loss_weights: Mapping[str, float] | None = None,
        box_radius: int = 0,
    ) -> None:
        super().__init__()
        if box_radius and not with_offsets:
            raise InputError("the head's box_radius needs with_offsets=True")
        self.box_radius = box_radius
        self.num_classes, self.hidden_channels = num_classes, hidden_channels
        self.loss_weights = LOSS_WEIGHTS | dict(loss_weights or {})
        self.box_fields = ("subcell_offset", "box_offset", "size") if with_offsets else ("size",)
        branch = partial(Branch, in_channels, hidden_channels, act_cfg=act_cfg)
        self.heatmap = branch(num_classes)
        nn.init.constant_(self.heatmap.output.get_parameter("bias"), HEATMAP_BIAS)
        self.box: Any = nn.ModuleDict()
        if shared_box_branch:
            self.box.shared = branch(2 * len(self.box_fields))
        else:
            self.box.update({name: branch(2) for name in self.box_fields})
        outputs = [each.get_parameter("output.weight").data for each in self.box.values()]
        weights = [rows for output in outputs for rows in output.split(2)]
        for name, rows in zip(self.box_fields, weights, strict=True):
            if name in NON_NEGATIVE:  # otherwise its ReLU may be dead from the start
                rows.abs_()

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        """From `features` [B, D, h, w] to `heatmap_logits` [B, C, h, w], and the fields of
        `Regression` as maps [B, 2, h, w].
        """
        pred = self._regress(features)
        box_maps = {name: getattr(pred, name) for name in self.box_fields}
        return {"heatmap_logits": self.heatmap(features), **box_maps}

    def _regress(self, features: Tensor) -> Regression:
        """From a map, or from its patches."""
        pairs = [pair for branch in self.box.values() for pair in branch(features).split(2, 1)]
        fields = zip(self.box_fields, pairs, strict=True)
        return Regression(**{name: x.relu() if name in NON_NEGATIVE else x for name, x in fields})

    def loss(
        self, layer_features: Sequence[Tensor], targets: DetectionTargets
    ) -> dict[str, Tensor]:
        """Each weighted loss, summed over the decoder's layers and averaged over the objects."""
        num_objects = _mean_count(targets.heatmap.new_full((), len(targets.objects.cells)))
        layer_losses = [self._layer_losses(features, targets) for features in layer_features]
        losses = {}
        for name in layer_losses[0]:
            total = torch.stack([layer[name] for layer in layer_losses]).sum()
            losses[f"loss_{name}"] = total * (self.loss_weights[name] / num_objects)
        return losses

    def _layer_losses(self, features: Tensor, targets: DetectionTargets) -> dict[str, Tensor]:
        """One layer's losses, summed over the objects, under the names of their weights."""
        scores = self.heatmap(features).sigmoid().clamp(SCORE_EPS, 1 - SCORE_EPS)
        focal_loss = gaussian_focal_loss(scores, targets.heatmap, targets.valid, reduction="sum")
        gt = targets.objects.around_centres(self.box_radius)
        box_losses = self._box_losses(features, gt)
        cells_per_object = (2 * self.box_radius + 1) ** 2
        return {"heatmap": focal_loss} | {k: x / cells_per_object for k, x in box_losses.items()}

    def _box_losses(self, features: Tensor, gt: ObjectTargets) -> dict[str, Tensor]:
        losses = {}
        pred = self._regress(patches(features, gt.image_indices, gt.cells))
        for name in self.box_fields:  # each is the mean of an x and a y
            losses[name] = (getattr(pred, name) - getattr(gt, name)).abs().sum() / 2

        pred_boxes, gt_boxes = _boxes(gt.cells, pred), _boxes(gt.cells, gt)
        losses["box"] = _box_l1_loss(pred_boxes, gt_boxes, features.shape[2:])
        pred_corners, gt_corners = bbox_cxcywh_to_xyxy(pred_boxes), bbox_cxcywh_to_xyxy(gt_boxes)
        with without_blocking_uploads(features.device):
            giou = bbox_overlaps(pred_corners, gt_corners, mode="giou", is_aligned=True)
        losses["giou"] = (1 - giou).sum()
        return losses

    def displacement_loss(
        self, layer_preds: Sequence[Tensor], gt: Tensor, is_supervised: Tensor
    ) -> dict[str, Tensor]:
        """As `loss`, for displacements [..., 2], of which those that are supervised [...] count."""
        errors = (torch.stack(list(layer_preds)) - gt).abs() * is_supervised[..., None]
        weight = self.loss_weights["displacement"] / (2 * _mean_count(is_supervised.sum()))
        return {"loss_displacement": errors.sum() * weight}

    def corners_at(self, features: Tensor, cells: Tensor) -> Tensor:
        """The boxes [N, 4] at `cells` [N, 2] of `features` [1, D, h, w], in the input's pixels."""
        regression = self._regress(patches(features, 0, cells))
        return torch.cat(box_ends(cells, regression._asdict()), 1)


@MODELS.register_module()
class TransCenterHead(CentreHead):
    """Version 1's head, which also has a branch for the displacement at each centre."""

    def __init__(self, num_classes: int, in_channels: int, **settings: Any) -> None:
        super().__init__(num_classes, in_channels, **settings)
        act_cfg = settings.get("act_cfg")
        self.displacement = Branch(2 * in_channels + 1, self.hidden_channels, 2, act_cfg)

    def displace(self, detection: Tensor, tracking: Tensor, previous_heatmap: Tensor) -> Tensor:
        """From three maps [B, D, h, w] to [B, 2, h, w], or from patches [N, 9, D] to [N, 2]."""
        channel_axis = 1 if detection.dim() == 4 else 2
        both_frames = torch.cat([detection.detach(), tracking, previous_heatmap], channel_axis)
        return self.displacement(both_frames)


def _mean_count(count: Tensor) -> Tensor:
    """The mean over all processes, whose total is taken to be at least 1."""
    return reduce_mean(count.float()).clamp(min=1 / get_world_size())


def _boxes(cells: Tensor, values: Regression | ObjectTargets) -> Tensor:
    """The boxes [N, 4] that `values` describe at `cells` [N, 2], as (cx, cy, w, h) in cells."""
    return torch.cat([box_centres(cells, values._asdict()), values.size], 1)


def _box_l1_loss(pred_boxes: Tensor, gt_boxes: Tensor, map_size: Sequence[int]) -> Tensor:
    """A centre's error counts as a share of the map, and a size's of the box's height."""
    heights = ((pred_boxes[:, 3:] + gt_boxes[:, 3:]) / 2).detach().clamp(min=1)
    map_sides = upload(map_size[::-1], heights).expand(len(heights), 2)
    scales = torch.cat([map_sides, heights, heights], 1)
    return ((pred_boxes - gt_boxes).abs() / scales).sum()
