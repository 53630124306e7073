"""Reading and computing a feature map only at some of its cells. A cell is an integer (x, y)."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dab_mm.inference.appearance import sample_points
from dab_mm.ops.gather import gather
from dab_mm.ops.linear import linear
from dab_mm.ops.memory import float_zeros
from dab_mm.ops.transfer import upload


def window(cells: Tensor, steps: range = range(-1, 2)) -> Tensor:
    """[..., 2] to the square of cells around each, row by row: by default [..., 9, 2]."""
    return cells[..., None, :] + upload([(x, y) for y in steps for x in steps], cells)


def patches(features: Tensor, images: Tensor | int, cells: Tensor) -> Tensor:
    """What a 3x3 convolution of `features` [B, D, H, W] sees at `cells` [N, 2]: [N, 9, D]."""
    x, y = window(cells).unbind(-1)
    inside_x, inside_y = x.clamp(0, features.shape[3] - 1), y.clamp(0, features.shape[2] - 1)
    image = images[:, None] if isinstance(images, Tensor) else images
    values = features.permute(0, 2, 3, 1)[image, inside_y, inside_x]
    return values.mul_(((x == inside_x) & (y == inside_y))[..., None])


def convolve_patches(patches: Tensor, conv: nn.Conv2d) -> Tensor:
    """From `patches` [N, 9, D] to the convolution's output at their cells, [N, D']."""
    return linear(patches.flatten(1), conv.weight.permute(0, 2, 3, 1).flatten(1), conv.bias)


def sample_map(features: Tensor, points: Tensor) -> Tensor:
    """Bilinear samples [B, N, D] of `features` [B, D, H, W], which are zero outside the map.

    `points` [B, N, 2] are (x, y), from 0 to 1 between the map's outer edges.
    """
    grid = 2 * points[:, :, None] - 1
    samples = F.grid_sample(features.to(grid.dtype), grid, align_corners=False)
    return samples[..., 0].transpose(1, 2)


def embed_boxes(features: Tensor, corners: Tensor, pattern: np.ndarray) -> Tensor:
    """`dab_mm.inference.appearance.embed_boxes` of `features` [1, D, H, W], on their device."""
    points = sample_points(corners, upload(pattern, corners))
    samples = sample_map(features, points.reshape(1, -1, 2))[0]
    return samples.unflatten(0, points.shape[:3]).mean(2).flatten(1).float()


class LazyMap:
    """One image's feature map, whose cells are computed when they are first read. For inference.

    `compute` takes cells [N, 2] to their features [N, D].
    """

    def __init__(self, size: tuple[int, int], compute: Callable[[Tensor], Tensor]) -> None:
        self.size, self._compute = size, compute
        self._values: Tensor | None = None
        self._known: Tensor | None = None

    def covering(self, cells: Tensor) -> Tensor:
        """The map [1, D, H, W], right at least at `cells` [..., 2], of which there must be some."""
        height, width = self.size
        x, y = cells.unbind(-1)
        wanted = cells.new_zeros(height * width, dtype=torch.bool)
        wanted[y.clamp(0, height - 1) * width + x.clamp(0, width - 1)] = True
        known = torch.zeros_like(wanted) if self._known is None else self._known
        missing = (wanted & ~known).nonzero()[:, 0]
        self._known = wanted | known
        if len(missing):
            missing_cells = torch.stack([missing % width, missing // width], -1)
            found = self._compute(missing_cells).float()
            if self._values is None:
                self._values = float_zeros(found, (height * width, found.shape[1]))
            self._values[missing] = found
        assert self._values is not None
        return self._values.view(1, height, width, -1).permute(0, 3, 1, 2)

    def patches(self, cells: Tensor) -> Tensor:
        """What a 3x3 convolution sees at `cells` [N, 2]: [N, 9, D]."""
        return patches(self.covering(window(cells)), 0, cells)

    def around(self, points: Tensor) -> Tensor:
        """The map, right for bilinear samples at `points` [..., 2]."""
        return self.covering(window(points.floor().long(), range(2)))

    def upsampled(self, size: tuple[int, int]) -> "LazyMap":
        """As by bilinear interpolation with the corners aligned."""
        steps = [(old - 1) / max(new - 1, 1) for old, new in zip(self.size, size, strict=True)]

        def compute(cells: Tensor) -> Tensor:
            points = cells * upload(steps[::-1], cells, torch.float32)
            value = self.around(points).flatten(2).transpose(1, 2)[:, :, None]
            points = points.view(1, -1, 1, 1, 1, 2)
            weights = torch.ones_like(points[..., 0])
            return gather(value, [self.size], points, weights, normalised=False)[0, :, 0]

        return LazyMap(size, compute)
