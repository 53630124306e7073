"""What TransCenter is told of the previous frame, and the displacements that it should predict.

Version 1 gets a heatmap, and points backwards from each object. Version 2 gets a query for each
previous object, and points forwards. Units are as in `targets`.
"""

from typing import NamedTuple

import torch
from mmdet.structures import DetDataSample
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dab_mm.inference.centres import STRIDE, draw_previous_centres, in_pixels
from dab_mm.tracking.targets import Size, clipped_boxes, visible_instances


class BackwardTargets(NamedTuple):
    """For the N objects of `ObjectTargets`."""

    previous_heatmap: Tensor  # [B, 1, h, w]
    displacement: Tensor  # [N, 2]: from the cell's corner to the centre in the previous frame
    has_previous: Tensor  # [N]: whether the object is in the previous frame


class ForwardTargets(NamedTuple):
    """For Q queries in each image."""

    previous_centres: Tensor  # [B, Q, 2]
    displacement: Tensor  # [B, Q, 2]: from there to the centre now, or zero if the object is gone
    is_supervised: Tensor  # [B, Q]
    padding: Tensor  # [B, Q], True at the queries that only fill up the batch


class Noise(NamedTuple):
    """The errors that training adds to the previous heatmap, so that it resembles a tracker's."""

    jitter: float = 0.05  # a centre's standard deviation, as a share of its box
    omitted: float = 0.4  # the rate of false negatives
    doubled: float = 0.1  # the rate of false positives beside a true one


class QueryNoise(NamedTuple):
    """The errors that training adds to the queries, so that they resemble a tracker's."""

    jitter: float = 0.05  # a centre's standard deviation, as a share of its box
    doubled: float = 0.1  # the rate of second queries for an object, which have no loss


def backward_targets(
    frames: list[DetDataSample],
    previous_frames: list[DetDataSample],
    size: Size,
    max_objects: int,
    noise: Noise,
) -> BackwardTargets:
    """The targets of B `frames`, whose `gt_instances` have `instances_ids`, on maps of `size`."""
    previous_heatmaps, displacements, has_previous = [], [], []
    for frame, previous_frame in zip(frames, previous_frames, strict=True):
        gt = visible_instances(frame, size)[:max_objects]
        cells = clipped_boxes(gt.bboxes / STRIDE, size)[0].floor()
        previous_gt = visible_instances(previous_frame, size)
        previous_heatmap, previous_centres = _noisy_heatmap(previous_gt.bboxes, size, noise)
        same_id = gt.instances_ids[:, None] == previous_gt.instances_ids
        previous_heatmaps.append(previous_heatmap)
        displacements.append(_displacements(cells, previous_centres, same_id))
        has_previous.append(same_id.any(1))
    return BackwardTargets(
        torch.stack(previous_heatmaps), torch.cat(displacements), torch.cat(has_previous)
    )


def forward_targets(
    frames: list[DetDataSample],
    previous_frames: list[DetDataSample],
    size: Size,
    max_objects: int,
    noise: QueryNoise,
) -> ForwardTargets:
    """As `backward_targets`. Every image has at least one query that is not padding."""
    queries, displacements, is_supervised = [], [], []
    for frame, previous_frame in zip(frames, previous_frames, strict=True):
        gt = visible_instances(frame, size)
        centres, _ = clipped_boxes(gt.bboxes / STRIDE, size)
        previous_gt = visible_instances(previous_frame, size)[:max_objects]
        previous_centres, box_sizes = clipped_boxes(previous_gt.bboxes / STRIDE, size)
        jittered, second_queries = _jittered_twice(previous_centres, box_sizes, noise.jitter)
        extra = second_queries[torch.rand(len(jittered)) < noise.doubled]
        if not len(jittered):  # attention needs a key, and DDP a gradient for every weight
            extra = torch.zeros(1, 2)
        same_id = previous_gt.instances_ids[:, None] == gt.instances_ids
        displacement = _displacements(jittered, centres, same_id)
        queries.append(torch.cat([jittered, extra]))
        displacements.append(torch.cat([displacement, torch.zeros_like(extra)]))
        is_supervised.append(torch.arange(len(queries[-1])) < len(jittered))
    is_query = [torch.ones_like(flags) for flags in is_supervised]
    return ForwardTargets(
        previous_centres=pad_sequence(queries, batch_first=True),
        displacement=pad_sequence(displacements, batch_first=True),
        is_supervised=pad_sequence(is_supervised, batch_first=True),
        padding=~pad_sequence(is_query, batch_first=True),
    )


def _displacements(starts: Tensor, ends: Tensor, same_id: Tensor) -> Tensor:
    """From each of `starts` [N, 2] to the one of `ends` [M, 2] with the `same_id` [N, M], or 0."""
    start_indices, end_indices = same_id.nonzero().unbind(1)
    displacements = torch.zeros_like(starts)
    displacements[start_indices] = ends[end_indices] - starts[start_indices]
    return displacements


def _jittered_twice(centres: Tensor, box_sizes: Tensor, jitter: float) -> Tensor:
    """From [N, 2] to two independent draws, [2, N, 2]."""
    return centres + jitter * box_sizes * torch.randn_like(box_sizes.expand(2, -1, -1))


def _noisy_heatmap(corners: Tensor, size: Size, noise: Noise) -> tuple[Tensor, Tensor]:
    """The previous heatmap in training, and the centres [N, 2] that displacements point to."""
    centres, box_sizes = clipped_boxes(corners, in_pixels(size))
    jittered, false_positives = _jittered_twice(centres, box_sizes, noise.jitter)
    is_shown = torch.rand_like(centres[:, 0]) >= noise.omitted
    is_doubled = is_shown & (torch.rand_like(centres[:, 0]) < noise.doubled)
    heatmap = draw_previous_centres(
        torch.cat([jittered[is_shown], false_positives[is_doubled]]).numpy(),
        torch.cat([box_sizes[is_shown], box_sizes[is_doubled]]).numpy(),
        size,
    )
    return torch.from_numpy(heatmap), torch.where(is_shown[:, None], centres, jittered) / STRIDE
