"""The weighted bilinear gather as Numba loops, forward and backward.

Arrays are contiguous float32. `value` [B, S, G, C] holds the levels' cells row by row, and may also
be bfloat16. Its C is a multiple of `LANES`. `points` [B, Q, G, L, P, 2] are (x, y), and `weights`
are [B, Q, G, L, P]. `levels` [L, 3] has each level's height, width and first cell. Points are
measured in cells, or run from 0 to 1 across their level if they are `normalised`.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numba import float32, int32, uint64
from torch import Tensor

from dab_mm.ops.cpu.jit import inlined, kernel
from dab_mm.ops.cpu.kernels import launch, partition
from dab_mm.ops.cpu.memory import empty
from dab_mm.ops.cpu.vectors import load, reduce_sum, store, zeros

LANES = 16
# With Python's own numbers, Numba would compute in float64.
_ZERO, _HALF, _ONE, _TWO = map(np.float32, (0, 0.5, 1, 2))


def readable(value: Tensor) -> Tensor:
    """`value` [B, S, G, C] as the kernels need it, with C padded by zeros to whole vectors."""
    value = value if value.dtype == torch.bfloat16 else value.float()
    padding = -value.shape[3] % LANES
    return (F.pad(value, (0, padding)) if padding else value).contiguous()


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
    """Add to `grad_value` [B, S, G, C], and return the gradients of `points` and `weights`.

    `grad_output` is [B, Q, G, C].
    """
    # A task is one group of one image, so that no two threads add to the same place. If there are
    # more threads than that, the channels are split into slices of at least one vector. Each slice
    # needs its own gradients of the points and the weights, which are summed afterwards.
    batch, _, groups, channels = value.shape
    threads_per_group = math.ceil(torch.get_num_threads() / max(1, batch * groups))
    num_slices = min(threads_per_group, channels // LANES)
    grad_points = empty(points, num_slices, *points.shape)
    grad_weights = empty(weights, num_slices, *weights.shape)
    tensors = value, levels, points, weights, grad_output, grad_value, grad_points, grad_weights
    launch(_backward, tensors, normalised)
    if num_slices == 1:
        return grad_points[0], grad_weights[0]
    return grad_points.sum(0), grad_weights.sum(0)


class _Neighbours(NamedTuple):
    """The two cells around a position on one axis.

    Each has a coefficient in the interpolation, and that coefficient's slope with the position.
    """

    low: Any
    high: Any
    low_coefficient: Any
    high_coefficient: Any
    low_slope: Any
    high_slope: Any


@inlined
def _neighbours(position: Any, size: Any, normalised: bool) -> _Neighbours:
    """A cell outside the level has index 0 and coefficient 0, so that reading it is harmless."""
    slope = size if normalised else _ONE
    in_cells = position * size - _HALF if normalised else position
    clamped = in_cells if in_cells > -_TWO else -_TWO  # This replaces a NaN too.
    clamped = clamped if clamped < size else size
    low = np.floor(clamped)
    high = low + _ONE
    fraction = clamped - low + position * _ZERO  # This is NaN if the position isn't finite.
    low_inside = float32((low >= 0) & (low < size))
    high_inside = float32((high >= 0) & (high < size))
    return _Neighbours(
        int32(low * low_inside),
        int32(high * high_inside),
        (_ONE - fraction) * low_inside,
        fraction * high_inside,
        -slope * low_inside,
        slope * high_inside,
    )


@inlined
def _corner_cells(first_cell: Any, width: Any, y: _Neighbours, x: _Neighbours) -> tuple:
    """The cells to the north-west, north-east, south-west and south-east of a point."""
    north = first_cell + y.low * int32(width)
    south = first_cell + y.high * int32(width)
    return north + x.low, north + x.high, south + x.low, south + x.high


@inlined
def _corner_weights(weight: Any, y: _Neighbours, x: _Neighbours) -> tuple:
    """A sample's `weight`, divided among the same four cells."""
    north, south = weight * y.low_coefficient, weight * y.high_coefficient
    west, east = x.low_coefficient, x.high_coefficient
    return north * west, north * east, south * west, south * east


@kernel
def _forward(arrays: tuple, normalised: bool, thread: int, num_threads: int) -> None:
    value, levels, points, weights, output = arrays
    batch, num_queries, groups, num_levels, num_points = weights.shape
    num_cells, channels = value.shape[1], value.shape[3]
    cell_stride = groups * channels
    samples_per_group = num_levels * num_points
    samples_per_query = groups * samples_per_group
    points, weights = points.ravel(), weights.ravel()

    # These tables have an entry for each sample of a query, or for each of its four corners.
    level_of_sample = np.arange(samples_per_query) // num_points % num_levels
    heights = levels[level_of_sample, 0].astype(float32)
    widths = levels[level_of_sample, 1].astype(float32)
    first_cells = levels[level_of_sample, 2].astype(int32)
    cells = np.empty(4 * samples_per_query, int32)
    cell_weights = np.empty(4 * samples_per_query, float32)

    for query in range(*partition(batch * num_queries, thread, num_threads)):
        # With all cells known first, the reads below can overlap while they wait for memory.
        query_points = points[2 * query * samples_per_query :]
        query_weights = weights[query * samples_per_query :]
        for sample in range(samples_per_query):
            x = _neighbours(query_points[2 * sample], widths[sample], normalised)
            y = _neighbours(query_points[2 * sample + 1], heights[sample], normalised)
            corner_cells = _corner_cells(first_cells[sample], widths[sample], y, x)
            corner_weights = _corner_weights(query_weights[sample], y, x)
            _store_four(cells, sample, corner_cells)
            _store_four(cell_weights, sample, corner_weights)

        image_offset = query // num_queries * num_cells * cell_stride
        for group in range(groups):
            for channel in range(group * channels, (group + 1) * channels, LANES):
                total = zeros(LANES)
                for sample in range(group * samples_per_group, (group + 1) * samples_per_group):
                    interpolated = zeros(LANES)
                    for corner in range(4):
                        entry = uint64(4 * sample + corner)
                        offset = image_offset + cells[entry] * cell_stride + channel
                        interpolated += cell_weights[entry] * load(value, offset, LANES)
                    total += interpolated
                store(output, query * cell_stride + channel, total)


@inlined
def _store_four(table: Any, sample: int, corners: tuple) -> None:
    start = 4 * sample
    table[start], table[start + 1], table[start + 2], table[start + 3] = corners


@kernel
def _backward(arrays: tuple, normalised: bool, thread: int, num_threads: int) -> None:
    value, levels, points, weights, grad, grad_value, grad_points, grad_weights = arrays
    num_slices, batch, num_queries, groups, num_levels, num_points = grad_weights.shape
    num_cells, channels = value.shape[1], value.shape[3]
    cell_stride = groups * channels
    points, weights = points.reshape(-1, 2), weights.ravel()
    for task in range(*partition(batch * groups * num_slices, thread, num_threads)):
        image_and_group, slice_index = divmod(task, num_slices)
        image, group = divmod(image_and_group, groups)
        first_vector, end_vector = partition(channels // LANES, slice_index, num_slices)
        first_channel = group * channels + first_vector * LANES
        end_channel = group * channels + end_vector * LANES
        slice_grad_points = grad_points[slice_index].reshape(-1, 2)
        slice_grad_weights = grad_weights[slice_index].ravel()
        for query in range(image * num_queries, (image + 1) * num_queries):
            # Numba tests a signed index for being negative.
            sample = uint64((query * groups + group) * num_levels * num_points)
            for level in range(num_levels):
                height, width = float32(levels[level, 0]), float32(levels[level, 1])
                first_cell = image * num_cells + levels[level, 2]
                for _ in range(num_points):
                    x = _neighbours(points[sample, 0], width, normalised)
                    y = _neighbours(points[sample, 1], height, normalised)
                    weight = weights[sample]
                    cells = _corner_cells(first_cell, width, y, x)
                    nw_at, ne_at = cells[0] * cell_stride, cells[1] * cell_stride
                    sw_at, se_at = cells[2] * cell_stride, cells[3] * cell_stride
                    nw_weight, ne_weight, sw_weight, se_weight = _corner_weights(weight, y, x)

                    # These sum each corner's value times the output's gradient, lane by lane.
                    nw = ne = sw = se = zeros(LANES)
                    for channel in range(first_channel, end_channel, LANES):
                        grad_output = load(grad, query * cell_stride + channel, LANES)
                        nw += grad_output * load(value, nw_at + channel, LANES)
                        ne += grad_output * load(value, ne_at + channel, LANES)
                        sw += grad_output * load(value, sw_at + channel, LANES)
                        se += grad_output * load(value, se_at + channel, LANES)
                        _add(grad_value, nw_at + channel, nw_weight * grad_output)
                        _add(grad_value, ne_at + channel, ne_weight * grad_output)
                        _add(grad_value, sw_at + channel, sw_weight * grad_output)
                        _add(grad_value, se_at + channel, se_weight * grad_output)

                    grad_weight, grad_x, grad_y = _interpolate_with_slopes(nw, ne, sw, se, y, x)
                    slice_grad_weights[sample] = grad_weight
                    slice_grad_points[sample, 0] = weight * grad_x
                    slice_grad_points[sample, 1] = weight * grad_y
                    sample += uint64(1)


@inlined
def _add(array: Any, offset: int, vector: Any) -> None:
    store(array, offset, load(array, offset, LANES) + vector)


@inlined
def _interpolate_with_slopes(
    nw: Any, ne: Any, sw: Any, se: Any, y: _Neighbours, x: _Neighbours
) -> tuple:
    """The interpolation of four vectors, and its slopes with x and y, each summed over lanes."""
    north = x.low_coefficient * nw + x.high_coefficient * ne
    south = x.low_coefficient * sw + x.high_coefficient * se
    west = y.low_coefficient * nw + y.high_coefficient * sw
    east = y.low_coefficient * ne + y.high_coefficient * se
    return (
        reduce_sum(y.low_coefficient * north + y.high_coefficient * south),
        reduce_sum(x.low_slope * west + x.high_slope * east),
        reduce_sum(y.low_slope * north + y.high_slope * south),
    )
