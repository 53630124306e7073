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
from numba import float32, int32, uint64
from torch import Tensor

from dab_mm.ops.cpu.kernels import inlined, kernel, launch, share
from dab_mm.ops.cpu.memory import empty
from dab_mm.ops.cpu.vectors import load, store, total, zeros

LANES = 16
_ZERO, _HALF, _ONE, _TWO = map(np.float32, (0, 0.5, 1, 2))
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
    output = empty(weights, *weights.shape[:3], value.shape[3])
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
    grads = [empty(like, slices, *like.shape) for like in (points, weights)]
    tensors = (value, levels, points, weights, grad_output, grad_value, *grads)
    launch(_backward, tensors, normalised)
    grad_points, grad_weights = (grad.sum(0) if slices > 1 else grad[0] for grad in grads)
    return grad_points, grad_weights


@inlined
def _neighbours(position: Any, size: Any, normalised: bool) -> tuple:
    """Along one axis: the two cells around `position`, and for each its share and that share's
    slope. A cell outside has share 0, a position that isn't finite NaN, and both an index inside.
    """
    slope = size if normalised else _ONE
    cell = position * size - _HALF if normalised else position
    cell = cell if cell > -_TWO else -_TWO
    cell = cell if cell < size else size
    low = np.floor(cell)
    high, beyond = low + _ONE, cell - low + position * _ZERO
    has_low, has_high = float32((low >= 0) & (low < size)), float32((high >= 0) & (high < size))
    return (
        int32(low * has_low),
        int32(high * has_high),
        (_ONE - beyond) * has_low,
        beyond * has_high,
        -slope * has_low,
        slope * has_high,
    )


@inlined
def _corners(first: Any, width: Any, y: tuple, x: tuple) -> tuple:
    top, bottom = first + y[0] * int32(width), first + y[1] * int32(width)
    return top + x[0], top + x[1], bottom + x[0], bottom + x[1]


@kernel
def _forward(arrays: tuple, normalised: bool, part: int, parts: int) -> None:
    value, levels, points, weights, output = arrays
    batch, num_queries, groups, num_levels, num_points = weights.shape
    num_cells, channels = value.shape[1], value.shape[3]
    cell_step, in_group = groups * channels, num_levels * num_points
    samples = groups * in_group  # of a query
    points, weights = points.ravel(), weights.ravel()
    level_of = np.arange(samples) // num_points % num_levels
    heights, widths = levels[level_of, 0].astype(float32), levels[level_of, 1].astype(float32)
    firsts = levels[level_of, 2].astype(int32)
    cells, shares = np.empty(4 * samples, int32), np.empty(4 * samples, float32)
    for query in range(*share(batch * num_queries, part, parts)):
        # With all its places known first, a query's reads overlap while they wait for memory.
        where, amounts = points[2 * query * samples :], weights[query * samples :]
        for s in range(samples):
            x = _neighbours(where[2 * s], widths[s], normalised)
            y = _neighbours(where[2 * s + 1], heights[s], normalised)
            i, j, k, m = _corners(firsts[s], widths[s], y, x)
            upper, lower, at = y[2] * amounts[s], y[3] * amounts[s], 4 * s
            cells[at], cells[at + 1], cells[at + 2], cells[at + 3] = i, j, k, m
            shares[at], shares[at + 1] = upper * x[2], upper * x[3]
            shares[at + 2], shares[at + 3] = lower * x[2], lower * x[3]
        image = query // num_queries * num_cells * cell_step
        for group in range(groups):
            for c in range(group * channels, (group + 1) * channels, LANES):
                summed = zeros(LANES)
                for sample in range(group * in_group, (group + 1) * in_group):
                    mixed = zeros(LANES)
                    for corner in range(4):
                        n = uint64(4 * sample + corner)
                        mixed += shares[n] * load(value, image + cells[n] * cell_step + c, LANES)
                    summed += mixed
                store(output, query * cell_step + c, summed)


@kernel
def _backward(arrays: tuple, normalised: bool, part: int, parts: int) -> None:
    value, levels, points, weights, grad, grad_value, grad_points, grad_weights = arrays
    slices, batch, num_queries, groups, num_levels, num_points = grad_weights.shape
    num_cells, channels = value.shape[1], value.shape[3]
    points, weights, cell_step = points.reshape(-1, 2), weights.ravel(), groups * channels
    for task in range(*share(slices * batch * groups, part, parts)):
        piece, image, group = task % slices, task // slices // groups, task // slices % groups
        first, last = share(channels // LANES, piece, slices)
        first, last = group * channels + first * LANES, group * channels + last * LANES
        to_points, to_weights = grad_points[piece].reshape(-1, 2), grad_weights[piece].ravel()
        for query in range(image * num_queries, (image + 1) * num_queries):
            out = query * cell_step
            sample = uint64((query * groups + group) * num_levels * num_points)
            for level in range(num_levels):
                height, width = float32(levels[level, 0]), float32(levels[level, 1])
                origin = image * num_cells + levels[level, 2]
                for _ in range(num_points):
                    x = _neighbours(points[sample, 0], width, normalised)
                    y = _neighbours(points[sample, 1], height, normalised)
                    i, j, k, m = _corners(origin, width, y, x)
                    i, j, k, m = i * cell_step, j * cell_step, k * cell_step, m * cell_step
                    weight = weights[sample]
                    di = dj = dk = dm = zeros(LANES)
                    for c in range(first, last, LANES):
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
