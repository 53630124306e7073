"""What TransCenter is trained to output, and the heatmap of the previous frame that it is given.

Boxes come in as corners in pixels. The targets are in cells of `STRIDE` pixels, x first. They are
made on the host, because their sizes depend on the data, and a GPU would wait for each.
"""

from typing import NamedTuple

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from dab_mm.ops.transfer import upload
from dab_mm.tracking.gaussians import draw_gaussians

STRIDE = 4

Size = tuple[int, int]  # of the heatmap: height, width


class ObjectTargets(NamedTuple):
    """The N objects of a batch. A box is "clipped" to the map."""

    image_indices: Tensor  # [N]
    cells: Tensor  # [N, 2]: the cell that holds the centre of the clipped box
    subcell_offset: Tensor  # [N, 2]: from the cell's corner to that centre
    box_offset: Tensor  # [N, 2]: from there to the centre of the whole box
    size: Tensor  # [N, 2]: of the whole box
    displacement: Tensor  # [N, 2]: from the cell's corner to the centre in the previous frame
    has_previous: Tensor  # [N]: whether the object is in the previous frame


class Targets(NamedTuple):
    heatmap: Tensor  # [B, C, h, w]
    valid: Tensor  # [B, C, h, w], False where the heatmap is ignored
    previous_heatmap: Tensor  # [B, 1, h, w]
    objects: ObjectTargets

    def on_device_of(self, like: Tensor) -> "Targets":
        *maps, objects = self
        heatmap, valid, previous_heatmap = (upload(x, like, x.dtype) for x in maps)
        objects = ObjectTargets(*(upload(x, like, x.dtype) for x in objects))
        return Targets(heatmap, valid, previous_heatmap, objects)


class Noise(NamedTuple):
    """The errors that training adds to the previous heatmap, so that it resembles a tracker's."""

    jitter: float = 0.05  # a centre's standard deviation, as a share of its box
    omitted: float = 0.4  # the rate of false negatives
    doubled: float = 0.1  # the rate of false positives beside a true one


def make_targets(
    frames: list[DetDataSample],
    previous_frames: list[DetDataSample],
    size: Size,
    num_classes: int,
    max_objects: int,
    noise: Noise,
) -> Targets:
    """The targets of B `frames`, whose `gt_instances` have `instances_ids`, on maps of `size`."""
    heatmaps, valid_masks, previous_heatmaps, objects = [], [], [], []
    for image, (frame, previous_frame) in enumerate(zip(frames, previous_frames, strict=True)):
        gt = _visible_instances(frame, size)[:max_objects]
        corners = gt.bboxes / STRIDE
        centres, clipped_sizes = _clipped_boxes(corners, size)
        cells = centres.long()
        heatmap = draw_gaussians(cells, clipped_sizes, gt.labels, (num_classes, *size))
        heatmaps.append(heatmap)
        valid_masks.append((heatmap == 1) | ~_ignored_cells(frame, heatmap))

        previous_gt = _visible_instances(previous_frame, size)
        previous_heatmap, previous_centres = _noisy_heatmap(previous_gt.bboxes, size, noise)
        previous_heatmaps.append(previous_heatmap)

        same_id = gt.instances_ids[:, None] == previous_gt.instances_ids
        indices, previous_indices = same_id.nonzero().unbind(1)
        displacement = torch.zeros_like(centres)
        displacement[indices] = previous_centres[previous_indices] - cells[indices]
        objects.append(
            ObjectTargets(
                image_indices=torch.full_like(gt.labels, image),
                cells=cells,
                subcell_offset=centres - cells,
                box_offset=(corners[:, :2] + corners[:, 2:]) / 2 - centres,
                size=corners[:, 2:] - corners[:, :2],
                displacement=displacement,
                has_previous=same_id.any(1),
            )
        )
    fields = zip(*objects, strict=True)
    return Targets(
        heatmap=torch.stack(heatmaps),
        valid=torch.stack(valid_masks),
        previous_heatmap=torch.stack(previous_heatmaps),
        objects=ObjectTargets(*map(torch.cat, fields)),
    )


def heatmap_of(corners: Tensor, size: Size) -> Tensor:
    """The previous heatmap [1, h, w] in inference, of the tracks' `corners` [N, 4]."""
    centres, box_sizes = _clipped_boxes(corners, _in_pixels(size))
    is_visible = (box_sizes > 0).all(1)
    return _previous_heatmap(centres[is_visible], box_sizes[is_visible], size)


def _noisy_heatmap(corners: Tensor, size: Size, noise: Noise) -> tuple[Tensor, Tensor]:
    """The previous heatmap in training, and the centres [N, 2] that displacements point to."""
    centres, box_sizes = _clipped_boxes(corners, _in_pixels(size))
    shifts = noise.jitter * box_sizes * torch.randn_like(box_sizes.expand(2, -1, -1))
    jittered, false_positives = centres + shifts
    is_shown = torch.rand_like(centres[:, 0]) >= noise.omitted
    is_doubled = is_shown & (torch.rand_like(centres[:, 0]) < noise.doubled)
    heatmap = _previous_heatmap(
        torch.cat([jittered[is_shown], false_positives[is_doubled]]),
        torch.cat([box_sizes[is_shown], box_sizes[is_doubled]]),
        size,
    )
    return heatmap, torch.where(is_shown[:, None], centres, jittered) / STRIDE


def _previous_heatmap(centres: Tensor, box_sizes: Tensor, size: Size) -> Tensor:
    """It has one channel for all classes, and is drawn in pixels and sampled at every cell."""
    labels = centres.new_zeros(len(centres), dtype=torch.long)
    return draw_gaussians(centres.floor().long(), box_sizes, labels, (1, *size), STRIDE)


def _in_pixels(size: Size) -> Size:
    return size[0] * STRIDE, size[1] * STRIDE


def _clipped_boxes(corners: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    """The centres and sizes [N, 2] of `corners` [N, 4] clipped to `size`, all in one unit."""
    limits = corners.new_tensor(size[::-1])
    points = corners.unflatten(1, (2, 2)).clamp(min=0).minimum(limits)
    return points.mean(1), points[:, 1] - points[:, 0]


def _visible_instances(frame: DetDataSample, size: Size) -> InstanceData:
    _, box_sizes = _clipped_boxes(frame.gt_instances.bboxes, _in_pixels(size))
    # The centre of a thinner box could be rounded to just outside the map.
    return frame.gt_instances[(box_sizes > 0.01).all(1)]


def _ignored_cells(frame: DetDataSample, heatmap: Tensor) -> Tensor:
    ignored = torch.zeros_like(heatmap, dtype=torch.bool)
    if regions := frame.get("ignored_instances"):
        corners = (regions.bboxes / STRIDE).floor().long().tolist()
        for label, (left, top, right, bottom) in zip(regions.labels.tolist(), corners, strict=True):
            rows = slice(max(top, 0), max(bottom + 1, 0))
            columns = slice(max(left, 0), max(right + 1, 0))
            ignored[label, rows, columns] = True
    return ignored
