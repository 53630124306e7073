"""What TransCenter is trained to output, and the heatmap of the previous frame that it is given.

Boxes come in as corners in pixels. The targets are in cells of `STRIDE` pixels, x first.
"""

from typing import NamedTuple

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from dab_mm.ops.transfer import upload

STRIDE = 4

Size = tuple[int, int]  # of the heatmap: height, width


class Objects(NamedTuple):
    """The N objects of a batch."""

    images: Tensor
    cells: Tensor
    subcell_offset: Tensor  # from the cell to the centre of the clipped box
    box_offset: Tensor  # from there to the centre of the whole box
    size: Tensor
    displacement: Tensor  # from the cell to the previous centre
    was_seen: Tensor  # whether there is a previous centre


class Targets(NamedTuple):
    heatmap: Tensor  # [B, C, H, W]
    counted: Tensor  # [B, C, H, W], False where the heatmap is ignored
    previous_heatmap: Tensor  # [B, 1, H, W]
    objects: Objects


class Noise(NamedTuple):
    """How training spoils the previous heatmap, to resemble a tracker's."""

    jitter: float = 0.05  # the spread of a centre, as a share of its box
    omitted: float = 0.4
    doubled: float = 0.1


def make_targets(
    frames: list[DetDataSample],
    previous_frames: list[DetDataSample],
    size: Size,
    num_classes: int,
    max_objects: int,
    noise: Noise,
) -> Targets:
    heatmaps, masks, previous_heatmaps, objects = [], [], [], []
    for image, (frame, previous) in enumerate(zip(frames, previous_frames, strict=True)):
        truth = _visible(frame, size)[:max_objects]
        boxes = truth.bboxes / STRIDE
        centres, extents = _clipped(boxes, size)
        cells = centres.long()
        heatmap = draw_peaks(cells, extents, truth.labels, (num_classes, *size))
        heatmaps.append(heatmap)
        masks.append((heatmap == 1) | ~_ignored_cells(frame, heatmap))

        before = _visible(previous, size)
        previous_heatmap, previous_centres = _noisy_heatmap(before.bboxes, size, noise)
        previous_heatmaps.append(previous_heatmap)
        now, then = (truth.instances_ids[:, None] == before.instances_ids).nonzero().unbind(1)
        displacement = torch.zeros_like(centres)
        displacement[now] = previous_centres[then] - cells[now]
        objects.append(
            Objects(
                images=torch.full_like(truth.labels, image),
                cells=cells,
                subcell_offset=centres - cells,
                box_offset=(boxes[:, :2] + boxes[:, 2:]) / 2 - centres,
                size=boxes[:, 2:] - boxes[:, :2],
                displacement=displacement,
                was_seen=torch.isin(truth.instances_ids, before.instances_ids),
            )
        )
    return Targets(
        heatmap=torch.stack(heatmaps),
        counted=torch.stack(masks),
        previous_heatmap=torch.stack(previous_heatmaps),
        objects=Objects(*map(torch.cat, zip(*objects, strict=True))),
    )


def heatmap_of(boxes: Tensor, size: Size) -> Tensor:
    """The previous heatmap [1, H, W] of tracked `boxes`."""
    centres, extents = _clipped(boxes, _in_pixels(size))
    visible = (extents > 0).all(1)
    return _pixel_heatmap(centres[visible], extents[visible], size)


def draw_peaks(
    centres: Tensor, extents: Tensor, channels: Tensor, shape: tuple[int, int, int], step: int = 1
) -> Tensor:
    """Gaussians at integer `centres` [N, 2], as wide as suits boxes of `extents` [N, 2].

    The map, of `shape`, has a cell at each `step`-th position. Overlaps take the maximum.
    """
    heatmap = extents.new_zeros(shape)
    if not len(centres):
        return heatmap
    width, height = extents.ceil().double().unbind(1)
    radii = (0.49 * (width + height) ** 2 + 0.84 * width * height).sqrt() - 0.7 * (width + height)
    radii = radii.floor().to(extents.dtype)[:, None, None]
    reach = int(radii.max()) // step + 1
    cells = centres[..., None] // step + torch.arange(-reach, reach + 1, device=centres.device)
    distances = cells * step - centres[..., None]  # [N, 2, window]
    limits = upload([[shape[2]], [shape[1]]], cells)
    inside = (distances.abs() <= radii) & (cells >= 0) & (cells < limits)
    along_x, along_y = (inside * (-18 * (distances / (2 * radii + 1)) ** 2).exp()).unbind(1)
    x, y = (cells * inside).unbind(1)
    index = (channels[:, None, None] * shape[1] + y[:, :, None]) * shape[2] + x[:, None]
    peaks = along_y[:, :, None] * along_x[:, None]
    return heatmap.view(-1).scatter_reduce(0, index.flatten(), peaks.flatten(), "amax").view(shape)


def _in_pixels(size: Size) -> Size:
    return size[0] * STRIDE, size[1] * STRIDE


def _clipped(boxes: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    """The centres and extents of `boxes` clipped to a map of `size`, in the same unit."""
    corners = boxes.unflatten(1, (2, 2)).clamp(min=0).minimum(upload(size[::-1], boxes))
    return corners.mean(1), corners[:, 1] - corners[:, 0]


def _visible(frame: DetDataSample, size: Size) -> InstanceData:
    # Of a thinner sliver, the centre could round to the map's edge.
    _, extents = _clipped(frame.gt_instances.bboxes, _in_pixels(size))
    return frame.gt_instances[(extents > 0.01).all(1)]


def _ignored_cells(frame: DetDataSample, heatmap: Tensor) -> Tensor:
    ignored = torch.zeros_like(heatmap, dtype=torch.bool)
    if regions := frame.get("ignored_instances"):
        corners = (regions.bboxes / STRIDE).floor().long().tolist()
        for label, (left, top, right, bottom) in zip(regions.labels.tolist(), corners, strict=True):
            rows = slice(max(top, 0), max(bottom + 1, 0))
            ignored[label, rows, max(left, 0) : max(right + 1, 0)] = True
    return ignored


def _pixel_heatmap(centres: Tensor, extents: Tensor, size: Size) -> Tensor:
    channels = centres.new_zeros(len(centres), dtype=torch.long)
    return draw_peaks(centres.floor().long(), extents, channels, (1, *size), step=STRIDE)


def _noisy_heatmap(boxes: Tensor, size: Size, noise: Noise) -> tuple[Tensor, Tensor]:
    """The heatmap, and for each box the centre, in cells, that its displacement points to."""
    centres, extents = _clipped(boxes, _in_pixels(size))
    first, second = centres + noise.jitter * extents * torch.randn_like(extents.expand(2, -1, -1))
    shown = torch.rand_like(centres[:, 0]) >= noise.omitted
    doubled = shown & (torch.rand_like(centres[:, 0]) < noise.doubled)
    heatmap = _pixel_heatmap(
        torch.cat([first[shown], second[doubled]]),
        torch.cat([extents[shown], extents[doubled]]),
        size,
    )
    return heatmap, torch.where(shown[:, None], centres, first) / STRIDE
