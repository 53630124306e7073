"""What TransCenter's head is trained to detect.

Boxes come in as corners in pixels. The targets are in cells of `STRIDE` pixels, x first. They are
made on the host, because their sizes depend on the data, and a GPU would wait for each.
"""

from typing import Any, NamedTuple

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from dab_mm.inference import centres as on_arrays
from dab_mm.inference.centres import STRIDE, centres_of, in_pixels
from dab_mm.inference.gaussians import draw_gaussians
from dab_mm.layers.cells import window
from dab_mm.ops.transfer import upload

Size = tuple[int, int]  # of the heatmap: height, width


class ObjectTargets(NamedTuple):
    """The N objects of a batch. A box is "clipped" to the map."""

    image_indices: Tensor  # [N]
    cells: Tensor  # [N, 2]: the cell that holds the centre of the clipped box
    subcell_offset: Tensor  # [N, 2]: from the cell's corner to that centre
    box_offset: Tensor  # [N, 2]: from there to the centre of the whole box
    size: Tensor  # [N, 2]: of the whole box

    def around_centres(self, radius: int) -> "ObjectTargets":
        """The same boxes, as seen from each cell that is within `radius` of their own."""
        if not radius:
            return self
        cells = window(self.cells, range(-radius, radius + 1))  # [N, K, 2]
        box_offset = self.box_offset[:, None] + self.cells[:, None] - cells
        repeated = ObjectTargets(*(field.repeat_interleave(cells.shape[1], 0) for field in self))
        return repeated._replace(cells=cells.flatten(0, 1), box_offset=box_offset.flatten(0, 1))


class DetectionTargets(NamedTuple):
    heatmap: Tensor  # [B, C, h, w]
    valid: Tensor  # [B, C, h, w], False where the heatmap is ignored
    objects: ObjectTargets


def detection_targets(
    frames: list[DetDataSample], size: Size, num_classes: int, max_objects: int
) -> DetectionTargets:
    """The targets of B `frames`, on maps of `size`."""
    heatmaps, valid_masks, objects = [], [], []
    for image, frame in enumerate(frames):
        gt = visible_instances(frame, size)[:max_objects]
        corners = gt.bboxes / STRIDE
        centres, clipped_sizes = clipped_boxes(corners, size)
        cells = centres.long()
        gaussians = centres.numpy(), clipped_sizes.numpy(), gt.labels.numpy()
        heatmap = torch.from_numpy(draw_gaussians(*gaussians, (num_classes, *size)))
        heatmaps.append(heatmap)
        valid_masks.append((heatmap == 1) | ~_ignored_cells(frame, heatmap))
        objects.append(
            ObjectTargets(
                image_indices=torch.full_like(gt.labels, image),
                cells=cells,
                subcell_offset=centres - cells,
                box_offset=centres_of(corners) - centres,
                size=corners[:, 2:] - corners[:, :2],
            )
        )
    fields = zip(*objects, strict=True)
    return DetectionTargets(
        heatmap=torch.stack(heatmaps),
        valid=torch.stack(valid_masks),
        objects=ObjectTargets(*map(torch.cat, fields)),
    )


def on_device_of(like: Tensor, targets: Any) -> Any:
    """`targets`, a tensor or a named tuple of such, on the device of `like`."""
    if isinstance(targets, Tensor):
        return upload(targets, like, targets.dtype)
    return targets._make(on_device_of(like, field) for field in targets)


def clipped_boxes(corners: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    """The centres and sizes [N, 2] of `corners` [N, 4] clipped to `size`, all in one unit."""
    centres, box_sizes = on_arrays.clipped_boxes(corners.numpy(), size)
    return torch.from_numpy(centres), torch.from_numpy(box_sizes)


def visible_instances(frame: DetDataSample, size: Size) -> InstanceData:
    _, box_sizes = clipped_boxes(frame.gt_instances.bboxes, in_pixels(size))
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
