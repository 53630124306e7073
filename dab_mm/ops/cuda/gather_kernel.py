# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202  (Triton reads annotations as its own types)
"""The weighted bilinear gather in Triton, with the functions and layouts of `cpu.gather_kernel`.

`value` may be in any floating type. Sums and gradients are in float32.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dab_mm.ops.backends import Backend, launcher

_NUMBERS_IN_A_BLOCK = 1024


def readable(value: Tensor) -> Tensor:
    return value.contiguous()


def gather(
    value: Tensor, levels: Tensor, points: Tensor, weights: Tensor, normalised: bool
) -> Tensor:
    output = weights.new_empty((*weights.shape[:3], value.shape[3]))
    _launch(_forward, value, levels, points, weights, output, normalised=normalised)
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
    grads = torch.empty_like(points), torch.empty_like(weights)
    tensors = value, levels, points, weights, grad_output, grad_value, *grads
    _launch(_backward, *tensors, normalised=normalised)
    return grads


def constants(value: Tensor, weights: Tensor, normalised: bool) -> dict[str, int]:
    """What a kernel is compiled for. No image size is among them."""
    padded = triton.next_power_of_2(value.shape[3])
    return dict(
        GROUPS=value.shape[2],
        CHANNELS=value.shape[3],
        LEVELS=weights.shape[3],
        POINTS=weights.shape[4],
        NORMALISED=normalised,
        BLOCK_ROWS=max(1, _NUMBERS_IN_A_BLOCK // padded),
        BLOCK_CHANNELS=padded,
    )


@launcher(Backend.TRITON)
def _launch(kernel: Any, *tensors: Tensor, normalised: bool) -> None:
    value, _, _, weights, *_ = tensors
    settings, rows = constants(value, weights, normalised), weights.shape[:3].numel()
    grid = (triton.cdiv(rows, settings["BLOCK_ROWS"]),)
    with torch.cuda.device_of(value):
        counts = rows, weights.shape[1], value.shape[1]
        kernel[grid](*tensors, *counts, **settings, enable_fp_fusion=True)


@triton.jit
def _block(
    rows,
    queries,
    cells,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    """This program's rows, each one group of one query, as a column; which of the rows, and of
    their channels, exist; and those channels' places in the output and in the image's first cell.
    """
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    channel = tl.arange(0, BLOCK_CHANNELS)[None, :]
    origin = (row // (queries * GROUPS) * cells * GROUPS + row % GROUPS) * CHANNELS + channel
    return row, row < rows, (row < rows) & (channel < CHANNELS), row * CHANNELS + channel, origin


@triton.jit
def _neighbour(position, size, NORMALISED: tl.constexpr, SIDE: tl.constexpr):
    """Along one axis, the cell before (0) or after (1) `position`: its index, whether it is inside,
    its share and that share's slope. The share is NaN for a position that isn't finite.
    """
    slope = size.to(tl.float32) if NORMALISED else 1.0
    cell = position * slope - 0.5 if NORMALISED else position
    cell = tl.where((cell > -2) & (cell < size + 1), cell, -2.0)
    share = cell - tl.floor(cell) + position * 0.0
    index = tl.floor(cell).to(tl.int32) + SIDE
    inside = (index >= 0) & (index < size)
    return index, inside, share if SIDE else 1 - share, slope if SIDE else -slope


@triton.jit
def _level(levels, level):
    """Its height, width and first cell."""
    entry = levels + 3 * level
    return tl.load(entry).to(tl.int32), tl.load(entry + 1).to(tl.int32), tl.load(entry + 2)


@triton.jit
def _sample(points, weights, sample, exists):
    x, y = tl.load(points + 2 * sample, exists, 0.0), tl.load(points + 2 * sample + 1, exists, 0.0)
    return x, y, tl.load(weights + sample, exists, 0.0)


@triton.jit(do_not_specialize=["rows", "queries", "cells"])
def _forward(
    value,
    levels,
    points,
    weights,
    output,
    rows,
    queries,
    cells,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    LEVELS: tl.constexpr,
    POINTS: tl.constexpr,
    NORMALISED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    row, exists, used, out, origin = _block(
        rows, queries, cells, GROUPS, CHANNELS, BLOCK_ROWS, BLOCK_CHANNELS
    )
    total = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    for index in range(LEVELS * POINTS):
        height, width, first = _level(levels, index // POINTS)
        x, y, weight = _sample(points, weights, row * LEVELS * POINTS + index, exists)
        for corner in tl.static_range(4):
            column, in_width, x_share, _ = _neighbour(x, width, NORMALISED, corner % 2)
            line, in_height, y_share, _ = _neighbour(y, height, NORMALISED, corner // 2)
            at = origin + (first + line * width + column) * (GROUPS * CHANNELS)
            found = tl.load(value + at, used & in_width & in_height, 0.0).to(tl.float32)
            total += weight * x_share * y_share * found
    tl.store(output + out, total, used)


@triton.jit(do_not_specialize=["rows", "queries", "cells"])
def _backward(
    value,
    levels,
    points,
    weights,
    grad_output,
    grad_value,
    grad_points,
    grad_weights,
    rows,
    queries,
    cells,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    LEVELS: tl.constexpr,
    POINTS: tl.constexpr,
    NORMALISED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    row, exists, used, out, origin = _block(
        rows, queries, cells, GROUPS, CHANNELS, BLOCK_ROWS, BLOCK_CHANNELS
    )
    grad = tl.load(grad_output + out, used, 0.0)
    for index in range(LEVELS * POINTS):
        height, width, first = _level(levels, index // POINTS)
        sample = row * LEVELS * POINTS + index
        x, y, weight = _sample(points, weights, sample, exists)
        for_x, for_y, for_weight = tl.zeros_like(x), tl.zeros_like(x), tl.zeros_like(x)
        for corner in tl.static_range(4):
            column, in_width, x_share, x_slope = _neighbour(x, width, NORMALISED, corner % 2)
            line, in_height, y_share, y_slope = _neighbour(y, height, NORMALISED, corner // 2)
            at = origin + (first + line * width + column) * (GROUPS * CHANNELS)
            inside = used & in_width & in_height
            found = tl.load(value + at, inside, 0.0).to(tl.float32)
            product = tl.sum(grad * found, 1)[:, None]
            for_x += x_slope * y_share * product
            for_y += x_share * y_slope * product
            for_weight += x_share * y_share * product
            tl.atomic_add(grad_value + at, weight * x_share * y_share * grad, inside, "relaxed")
        tl.store(grad_points + 2 * sample, weight * for_x, exists)
        tl.store(grad_points + 2 * sample + 1, weight * for_y, exists)
        tl.store(grad_weights + sample, for_weight, exists)
