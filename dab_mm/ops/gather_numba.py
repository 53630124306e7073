"""The weighted bilinear gather as Numba loops, forward and backward.

Arrays are contiguous float32: `value` [B, S, G, C] holds the levels' cells row by row, `points`
[B, Q, G, L, P, 2] are (x, y), and `weights` are [B, Q, G, L, P]. `levels` [L, 3] has each level's
height, width and first cell. `normalised` points run from 0 to 1 across a level; else in cells.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba import float32, uint64
from torch import Tensor

from dab_mm.compat.openmp import in_parallel

# All of `fastmath=True` but its promise that no value is NaN or infinite.
_OPTIONS: dict[str, Any] = dict(
    cache=True, nogil=True, error_model="numpy", fastmath={"contract", "reassoc", "nsz"}
)
_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)
_NEXT = np.uint64(1)


def gather(
    value: Tensor, levels: Tensor, points: Tensor, weights: Tensor, normalised: bool
) -> Tensor:
    """The weighted sum of each query's samples, [B, Q, G, C]."""
    output = value.new_empty((*weights.shape[:3], value.shape[3]))
    _launch(_forward, (value, levels, points, weights, output), normalised)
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
    grads = points.new_empty((slices, *points.shape)), weights.new_empty((slices, *weights.shape))
    tensors = (value, levels, points, weights, grad_output, grad_value, *grads)
    _launch(_backward, tensors, normalised)
    grad_points, grad_weights = (grad.sum(0) if slices > 1 else grad[0] for grad in grads)
    return grad_points, grad_weights


def _launch(kernel: Callable, tensors: tuple[Tensor, ...], normalised: bool) -> None:
    arrays, parts = tuple(tensor.detach().numpy() for tensor in tensors), torch.get_num_threads()
    in_parallel(lambda part: kernel(arrays, normalised, part, parts), parts)


@numba.njit(inline="always")
def _share(count: int, part: int, parts: int) -> tuple[int, int]:
    return count * part // parts, count * (part + 1) // parts


@numba.njit(**_OPTIONS)
def _neighbours(position: Any, size: int, normalised: bool) -> tuple:
    """Along one axis: the two cells around `position`, and for each its share and that share's
    slope. A cell outside has share 0, a position that isn't finite NaN, and both an index inside.
    """
    cell = position * float32(size) - _HALF if normalised else position
    slope = float32(size) if normalised else _ONE
    if _ZERO <= cell < float32(size - 1):
        low = int(cell)
        share = cell - float32(low)
        return low, low + 1, _ONE - share, share, -slope, slope
    if -_ONE <= cell < _ZERO:
        return 0, 0, _ZERO, cell + _ONE, _ZERO, slope
    if _ZERO <= cell < float32(size):
        return size - 1, size - 1, float32(size) - cell, _ZERO, -slope, _ZERO
    share = _ZERO if math.isfinite(position) else float32(np.nan)
    return 0, 0, share, share, share, share


@numba.njit(inline="always")
def _corners(origin: int, row_step: int, cell_step: int, rows: tuple, columns: tuple) -> tuple:
    """Flat indices. Unsigned, so that Numba's test for negative ones doesn't stop vectorising."""
    top, bottom = origin + rows[0] * row_step, origin + rows[1] * row_step
    left, right = columns[0] * cell_step, columns[1] * cell_step
    return uint64(top + left), uint64(top + right), uint64(bottom + left), uint64(bottom + right)


@numba.njit(**_OPTIONS)
def _forward(arrays: tuple, normalised: bool, part: int, parts: int) -> None:
    value, levels, points, weights, output = arrays
    batch, num_queries, groups, num_levels, num_points = weights.shape
    num_cells, channels = value.shape[1], value.shape[3]
    value, points, weights, output = value.ravel(), points.ravel(), weights.ravel(), output.ravel()
    cell_step = groups * channels
    for query in range(*_share(batch * num_queries, part, parts)):
        for group in range(groups):
            image = query // num_queries * num_cells * cell_step + group * channels
            out = uint64(query * cell_step + group * channels)
            sample = uint64((query * groups + group) * num_levels * num_points)
            for c in range(uint64(channels)):
                output[out + c] = 0
            for level in range(num_levels):
                height, width = levels[level, 0], levels[level, 1]
                origin = image + levels[level, 2] * cell_step
                for _ in range(num_points):
                    x = _neighbours(points[sample + sample], width, normalised)
                    y = _neighbours(points[sample + sample + _NEXT], height, normalised)
                    i, j, k, m = _corners(origin, width * cell_step, cell_step, y, x)
                    upper, lower = y[2] * weights[sample], y[3] * weights[sample]
                    wi, wj, wk, wm = upper * x[2], upper * x[3], lower * x[2], lower * x[3]
                    for c in range(uint64(channels)):
                        output[out + c] += (wi * value[i + c] + wj * value[j + c]) + (
                            wk * value[k + c] + wm * value[m + c]
                        )
                    sample += _NEXT


@numba.njit(**_OPTIONS)
def _backward(arrays: tuple, normalised: bool, part: int, parts: int) -> None:
    value, levels, points, weights, grad, grad_value, grad_points, grad_weights = arrays
    slices, batch, num_queries, groups, num_levels, num_points = grad_weights.shape
    num_cells, channels = value.shape[1], value.shape[3]
    value, points, weights, grad = value.ravel(), points.ravel(), weights.ravel(), grad.ravel()
    grad_value = grad_value.ravel()
    cell_step = groups * channels
    for task in range(*_share(slices * batch * groups, part, parts)):
        piece, image, group = task % slices, task // slices // groups, task // slices % groups
        first, last = _share(channels, piece, slices)
        count, channel = uint64(last - first), group * channels + first
        to_points, to_weights = grad_points[piece].ravel(), grad_weights[piece].ravel()
        for query in range(image * num_queries, (image + 1) * num_queries):
            out = uint64(query * cell_step + channel)
            sample = uint64((query * groups + group) * num_levels * num_points)
            for level in range(num_levels):
                height, width = levels[level, 0], levels[level, 1]
                origin = (image * num_cells + levels[level, 2]) * cell_step + channel
                for _ in range(num_points):
                    for_x, for_y, weight = sample + sample, sample + sample + _NEXT, weights[sample]
                    x = _neighbours(points[for_x], width, normalised)
                    y = _neighbours(points[for_y], height, normalised)
                    i, j, k, m = _corners(origin, width * cell_step, cell_step, y, x)
                    di = dj = dk = dm = _ZERO
                    for c in range(count):
                        di += grad[out + c] * value[i + c]
                        dj += grad[out + c] * value[j + c]
                        dk += grad[out + c] * value[k + c]
                        dm += grad[out + c] * value[m + c]
                    upper, lower = x[2] * di + x[3] * dj, x[2] * dk + x[3] * dm
                    left, right = y[2] * di + y[3] * dk, y[2] * dj + y[3] * dm
                    to_weights[sample] = y[2] * upper + y[3] * lower
                    to_points[for_x] = weight * (x[4] * left + x[5] * right)
                    to_points[for_y] = weight * (y[4] * upper + y[5] * lower)
                    _add(grad_value, i, weight * y[2] * x[2], grad, out, count)
                    _add(grad_value, j, weight * y[2] * x[3], grad, out, count)
                    _add(grad_value, k, weight * y[3] * x[2], grad, out, count)
                    _add(grad_value, m, weight * y[3] * x[3], grad, out, count)
                    sample += _NEXT


@numba.njit(**_OPTIONS)
def _add(
    target: Any, start: int, factor: float, source: Any, source_start: int, count: int
) -> None:
    for c in range(count):
        target[start + c] += factor * source[source_start + c]
