"""TransCenter's heads: a heatmap of centres, and what is read at each centre."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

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
from dab_mm.ops.linear import linear
from dab_mm.ops.transfer import upload
from dab_mm.registry import MODELS
from dab_mm.tracking.targets import STRIDE, Targets

HEATMAP_BIAS = -4.6  # a probability of 0.01
PROBABILITY_MARGIN = 1e-4
LOSS_WEIGHTS = dict(
    heatmap=1.0, subcell_offset=1.0, box_offset=0.1, size=0.1, displacement=1.0, box=0.5, giou=0.4
)


class Features(NamedTuple):
    """The heads' inputs, [B, D, H, W] each."""

    detection: Tensor
    tracking: Tensor
    previous_heatmap: Tensor


class Branch(nn.Module):
    """A 3x3 convolution, ReLU and a 1x1 convolution, on a whole map or on `patches` [N, 9, D]."""

    def __init__(self, inputs: int, hidden: int, outputs: int, positive: bool = False) -> None:
        super().__init__()
        self.hidden = nn.Conv2d(inputs, hidden, 3, padding=1)
        self.output = nn.Conv2d(hidden, outputs, 1)
        self.positive = positive
        for conv in (self.hidden, self.output):
            nn.init.zeros_(conv.get_parameter("bias"))
        if positive:  # else the last ReLU may start shut for every object, and never learn
            self.output.weight.data.abs_()

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 4:
            return self._read(conv_relu(x, self.hidden).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self._read(convolve_patches(x, self.hidden).relu())

    def _read(self, hidden: Tensor) -> Tensor:
        # In bfloat16, the cells at the top of a peak would tie, and each be an object.
        with torch.autocast(hidden.device.type, enabled=False):
            weight = self.output.weight.flatten(1)
            y = linear(hidden.to(weight.dtype), weight, self.output.bias)
        return y.relu() if self.positive else y


@MODELS.register_module()
class TransCenterHead(nn.Module):
    """Outputs are in cells of 4 pixels, x first.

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
        self.num_classes = num_classes
        self.loss_weights = LOSS_WEIGHTS | dict(loss_weights or {})
        self.heatmap = Branch(in_channels, hidden_channels, num_classes)
        nn.init.constant_(self.heatmap.output.get_parameter("bias"), HEATMAP_BIAS)
        names = ("subcell_offset", "box_offset", "size") if with_offsets else ("size",)
        self.box = nn.ModuleDict(
            {name: Branch(in_channels, hidden_channels, 2, name != "box_offset") for name in names}
        )
        self.displacement = Branch(2 * in_channels + 1, hidden_channels, 2)

    def forward(self, features: Features) -> dict[str, Tensor]:
        """Every output as a whole map."""
        return {"heatmap_logits": self.heatmap(features.detection), **self._regress(features, 1)}

    def _regress(self, features: Sequence[Tensor], channel_axis: int) -> dict[str, Tensor]:
        detection, *others = features
        outputs = {name: branch(detection) for name, branch in self.box.items()}
        joined = torch.cat([detection.detach(), *others], channel_axis)
        return {**outputs, "displacement": self.displacement(joined)}

    def loss(self, layers: Sequence[Features], targets: Targets) -> dict[str, Tensor]:
        """Each loss, summed over the decoder's layers."""
        objects = targets.objects
        counts = torch.stack([torch.ones_like(objects.was_seen), objects.was_seen]).sum(1)
        count, seen = reduce_mean(counts.float()).clamp(min=1 / get_world_size())
        divisors = {"displacement": 2 * seen, **dict.fromkeys(self.box, 2 * count)}
        sums = [self._layer_sums(features, targets) for features in layers]
        return {
            f"loss_{name}": torch.stack([layer[name] for layer in sums]).sum()
            * (self.loss_weights[name] / divisors.get(name, count))
            for name in sums[0]
        }

    def _layer_sums(self, features: Features, targets: Targets) -> dict[str, Tensor]:
        objects = targets.objects
        scores = self.heatmap(features.detection).sigmoid()
        scores = scores.clamp(PROBABILITY_MARGIN, 1 - PROBABILITY_MARGIN)
        focal = gaussian_focal_loss(scores, targets.heatmap, targets.counted, reduction="sum")

        pred = self._regress([patches(x, objects.images, objects.cells) for x in features], 2)
        errors = {name: (value - getattr(objects, name)).abs() for name, value in pred.items()}
        errors["displacement"] = errors["displacement"] * objects.was_seen[:, None]
        pred_boxes, gt_boxes = _boxes(objects.cells, pred), _boxes(objects.cells, objects._asdict())
        heights = ((pred_boxes[:, 3:] + gt_boxes[:, 3:]) / 2).detach().clamp(min=1)
        map_size = upload(scores.shape[:1:-1], heights).expand(len(heights), 2)
        errors["box"] = (pred_boxes - gt_boxes).abs() / torch.cat([map_size, heights, heights], 1)
        corners = map(bbox_cxcywh_to_xyxy, (pred_boxes, gt_boxes))
        errors["giou"] = 1 - bbox_overlaps(*corners, mode="giou", is_aligned=True)
        return {"heatmap": focal, **{name: error.sum() for name, error in errors.items()}}

    def predict(
        self,
        logits: Tensor,
        detection: Tensor,
        tracking: LazyMap,
        previous_heatmap: Tensor,
        max_per_img: int,
        score_thr: float,
    ) -> InstanceData:
        """One image's peaks in the heatmap's `logits` [C, H, W], and what is read there, in pixels.

        `displacements` take each box to where it was in the previous frame.
        """
        is_peak = (logits == F.max_pool2d(logits, 3, 1, 1)) & (logits.sigmoid() >= score_thr)
        scores, best = logits[is_peak].sigmoid().sort(descending=True, stable=True)
        labels, y, x = is_peak.nonzero()[best[:max_per_img]].unbind(1)
        cells = torch.stack([x, y], 1)

        around = patches(detection, 0, cells)
        tracked = tracking.patches(cells) if len(cells) else torch.empty_like(around)
        pred = self._regress([around, tracked, patches(previous_heatmap, 0, cells)], 2)
        boxes = _boxes(cells, pred)
        return InstanceData(
            bboxes=bbox_cxcywh_to_xyxy(boxes) * STRIDE,
            scores=scores[:max_per_img],
            labels=labels,
            embeddings=around[:, 4].float(),
            displacements=(cells + pred["displacement"] - boxes[:, :2]) * STRIDE,
        )


def _boxes(cells: Tensor, outputs: Mapping[str, Tensor]) -> Tensor:
    """(cx, cy, w, h) in cells."""
    centres = cells + outputs.get("subcell_offset", 0.5) + outputs.get("box_offset", 0.0)
    return torch.cat([centres, outputs["size"]], 1)
