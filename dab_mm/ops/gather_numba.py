"""The weighted bilinear gather as Numba loops, forward and backward.

Arrays are contiguous float32: `value` [B, S, G, C] holds the levels' cells row by row, `points`
[B, Q, G, L, P, 2] are (x, y), and `weights` are [B, Q, G, L, P]. `levels` [L, 3] has each level's
height, width and first cell. `normalised` points run from 0 to 1 across a level; else in cells.
C is a multiple of `LANES`, and `value` may also be in bfloat16.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import float32, uint64
from torch import Tensor

from dab_mm.ops.memory import in_huge_pages
from dab_mm.ops.vectors import inlined, kernel, launch, load, share, store, total, zeros

LANES = 16
_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)
_NEXT = np.uint64(1)  # unsigned indices need no test for negative ones


def readable(value: Tensor) -> Tensor:
    """`value` as the loops need it, with channels of zeros added if need be."""
    value = value if value.dtype == torch.bfloat16 else value.float()
    spare = -value.shape[3] % LANES
    return (F.pad(value, (0, spare)) if spare else value).contiguous()


def gather(
    value: Tensor, levels: Tensor, points: Tensor, weights: Tensor, normalised: bool
) -> Tensor:
    """The weighted sum of each query's samples, [B, Q, G, C]."""
    output = in_huge_pages(weights.new_empty((*weights.shape[:3], value.shape[3])))
    launch(_forward, (value, levels, points, weights, output), normalised)
    return output


def gather_backward(
    value: Tensor,
    levels: Tensor,
    points: Tensor,
    weights: Tensor,
    normalised: bool,
    grad_output: Tensor,
    grad_value: Tensor,
) -> tuple[Tensor, Tensor]:
    """Add to `grad_value`, and return the gradients of `points` and `weights`."""
    # A thread owns some channels of an image, so no two add to one place.
    slices = math.ceil(torch.get_num_threads() / max(1, value.shape[0] * value.shape[2]))
    grads = [in_huge_pages(like.new_empty((slices, *like.shape))) for like in (points, weights)]
    tensors = (value, levels, points, weights, grad_output, grad_value, *grads)
    launch(_backward, tensors, normalised)
    grad_points, grad_weights = (grad.sum(0) if slices > 1 else grad[0] for grad in grads)
    return grad_points, grad_weights


@inlined
def _neighbours(position: Any, size: int, normalised: bool) -> tuple:
    """Along one axis: the two cells around `position`, and for each its share and that share's
    slope. A cell outside has share 0, a position that isn't finite NaN, and both an index inside.
    """
    cell = position * float32(size) - _HALF if normalised else position
    slope = float32(size) if normalised else _ONE
    if _ZERO <= cell < float32(size - 1):
        low = int(cell)
        beyond = cell - float32(low)
        return low, low + 1, _ONE - beyond, beyond, -slope, slope
    if -_ONE <= cell < _ZERO:
        return 0, 0, _ZERO, cell + _ONE, _ZERO, slope
    if _ZERO <= cell < float32(size):
        return size - 1, size - 1, float32(size) - cell, _ZERO, -slope, _ZERO
    nothing = _ZERO if math.isfinite(position) else float32(np.nan)
    return 0, 0, nothing, nothing, nothing, nothing


@inlined
def _corners(origin: int, row_step: int, cell_step: int, rows: tuple, columns: tuple) -> tuple:
    top, bottom = origin + rows[0] * row_step, origin + rows[1] * row_step
    left, right = columns[0] * cell_step, columns[1] * cell_step
    return top + left, top + right, bottom + left, bottom + right


@kernel
def _forward(arrays: tuple, normalised: bool, part: int, parts: int) -> None:
    value, levels, points, weights, output = arrays
    batch, num_queries, groups, num_levels, num_points = weights.shape
    num_cells, channels = value.shape[1], value.shape[3]
    points, weights, cell_step = points.reshape(-1, 2), weights.ravel(), groups * channels
    for query in range(*share(batch * num_queries, part, parts)):
        for group in range(groups):
            image = query // num_queries * num_cells * cell_step + group * channels
            out = query * cell_step + group * channels
            sample = uint64((query * groups + group) * num_levels * num_points)
            for c in range(0, channels, LANES):
                store(output, out + c, zeros(LANES))
            for level in range(num_levels):
                height, width = levels[level, 0], levels[level, 1]
                origin = image + levels[level, 2] * cell_step
                for _ in range(num_points):
                    x = _neighbours(points[sample, 0], width, normalised)
                    y = _neighbours(points[sample, 1], height, normalised)
                    i, j, k, m = _corners(origin, width * cell_step, cell_step, y, x)
                    upper, lower = y[2] * weights[sample], y[3] * weights[sample]
                    for c in range(0, channels, LANES):
                        above = x[2] * load(value, i + c, LANES) + x[3] * load(value, j + c, LANES)
                        below = x[2] * load(value, k + c, LANES) + x[3] * load(value, m + c, LANES)
                        _add(output, out + c, upper * above + lower * below)
                    sample += _NEXT


@kernel
def _backward(arrays: tuple, normalised: bool, part: int, parts: int) -> None:
    value, levels, points, weights, grad, grad_value, grad_points, grad_weights = arrays
    slices, batch, num_queries, groups, num_levels, num_points = grad_weights.shape
    num_cells, channels = value.shape[1], value.shape[3]
    points, weights, cell_step = points.reshape(-1, 2), weights.ravel(), groups * channels
    for task in range(*share(slices * batch * groups, part, parts)):
        piece, image, group = task % slices, task // slices // groups, task // slices % groups
        first, last = share(channels // LANES, piece, slices)
        to_points, to_weights = grad_points[piece].reshape(-1, 2), grad_weights[piece].ravel()
        for query in range(image * num_queries, (image + 1) * num_queries):
            out = query * cell_step + group * channels
            sample = uint64((query * groups + group) * num_levels * num_points)
            for level in range(num_levels):
                height, width = levels[level, 0], levels[level, 1]
                origin = (image * num_cells + levels[level, 2]) * cell_step + group * channels
                for _ in range(num_points):
                    x = _neighbours(points[sample, 0], width, normalised)
                    y = _neighbours(points[sample, 1], height, normalised)
                    i, j, k, m = _corners(origin, width * cell_step, cell_step, y, x)
                    weight = weights[sample]
                    di = dj = dk = dm = zeros(LANES)
                    for c in range(first * LANES, last * LANES, LANES):
                        given = load(grad, out + c, LANES)
                        di, dj = (
                            di + given * load(value, i + c, LANES),
                            dj + given * load(value, j + c, LANES),
                        )
                        dk, dm = (
                            dk + given * load(value, k + c, LANES),
                            dm + given * load(value, m + c, LANES),
                        )
                        _add(grad_value, i + c, weight * y[2] * x[2] * given)
                        _add(grad_value, j + c, weight * y[2] * x[3] * given)
                        _add(grad_value, k + c, weight * y[3] * x[2] * given)
                        _add(grad_value, m + c, weight * y[3] * x[3] * given)
                    upper, lower = x[2] * di + x[3] * dj, x[2] * dk + x[3] * dm
                    left, right = y[2] * di + y[3] * dk, y[2] * dj + y[3] * dm
                    to_weights[sample] = total(y[2] * upper + y[3] * lower)
                    to_points[sample, 0] = weight * total(x[4] * left + x[5] * right)
                    to_points[sample, 1] = weight * total(y[4] * upper + y[5] * lower)
                    sample += _NEXT


@inlined
def _add(array: Any, index: int, vector: Any) -> None:
    store(array, index, load(array, index, LANES) + vector)
