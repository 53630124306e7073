"""The weighted bilinear gather on which both deformable operators rest."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dab_mm.ops.backends import operator
from dab_mm.ops.transfer import upload

Sizes = Sequence[Sequence[int]]  # each level's height and width

_FAR_OUTSIDE = 1e6  # beyond any map, and still a valid 32-bit index


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def as_sizes(sizes: Sizes | Tensor) -> Sizes:
    return sizes.tolist() if isinstance(sizes, Tensor) else sizes


def widths_and_heights(sizes: Sizes, like: Tensor) -> Tensor:
    """[levels, 2]. Made on the device, so that a GPU needn't wait for the host."""
    sides = [like.new_full((), side) for height, width in sizes for side in (width, height)]
    return torch.stack(sides).view(-1, 2)


def level_table(sizes: Sizes, like: Tensor) -> Tensor:
    """[levels, 3]: each level's height, width and first cell, on the device of `like`."""
    starts = accumulate((height * width for height, width in sizes), initial=0)
    rows = [(*size, start) for size, start in zip(sizes, starts, strict=False)]
    return upload(rows, like, torch.long)


def gather(
    value: Tensor, sizes: Sizes, points: Tensor, weights: Tensor, normalised: bool
) -> Tensor:
    """Sample `value` [B, S, G, C], whose cells are the levels' row by row, and sum: [B, Q, G, C].

    `points` [B, Q, G, L, P, 2] are (x, y), in cells or `normalised` from 0 to 1 across their level.
    `weights` are [B, Q, G, L, P]. Here G counts groups of C channels, and L levels of P points.
    Outside a level the value is zero. A point that isn't finite gives NaN.
    """
    cells = sum(height * width for height, width in sizes)
    expected = (value.shape[0], points.shape[1], value.shape[2], len(sizes), points.shape[4])
    if (value.shape[1], weights.shape, points.shape) != (cells, expected, (*expected, 2)):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (value, points, weights))
        raise ValueError(f"value, points and weights of shapes {shapes} don't fit levels {sizes}")
    return sum_samples(value, sizes, points, weights, normalised)


@operator
def sum_samples(
    value: Tensor, sizes: Sizes, points: Tensor, weights: Tensor, normalised: bool
) -> Tensor:
    """`gather`, of arguments whose shapes have been checked."""
    batch, _, groups, channels = value.shape
    points, weights = normalised_samples(sizes, points, weights, normalised)
    cells = [height * width for height, width in sizes]
    levels = at_least_float32(value).permute(0, 2, 3, 1).split(cells, -1)
    grids = (2 * points - 1).transpose(1, 2).flatten(0, 1).unbind(2)
    shares = weights.transpose(1, 2).flatten(0, 1)[:, None].unbind(3)
    total: Any = 0
    for level, size, grid, share in zip(levels, sizes, grids, shares, strict=True):
        image = level.reshape(batch * groups, channels, *size)
        samples = F.grid_sample(image, grid, align_corners=False) * share
        # Summing an axis of one point took OpenVINO a third of an exported TransCenter's time.
        total = total + (samples.squeeze(-1) if samples.shape[-1] == 1 else samples.sum(-1))
    return total.reshape(batch, groups, channels, points.shape[1]).permute(0, 3, 1, 2)


def normalised_samples(
    sizes: Sizes, points: Tensor, weights: Tensor, normalised: bool
) -> tuple[Tensor, Tensor]:
    """`gather`'s `points` and `weights` in at least float32, the points finite and normalised."""
    points, weights = without_nonfinite(at_least_float32(points), at_least_float32(weights), -1)
    if not normalised:
        points = (points + 0.5) / widths_and_heights(sizes, points)[:, None]
    return points, weights


def without_nonfinite(points: Tensor, weights: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Finite `points`, with (x, y) along `axis`, and `weights` that are NaN where they were not."""
    weights = weights + (points.detach() * 0).sum(axis)
    return points.nan_to_num().clamp(-_FAR_OUTSIDE, _FAR_OUTSIDE), weights
