"""The GEMM micro-kernel, and the packing of its operand, for blocks that fit the cache.

Only compiled code calls these functions.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import uint64

from dab_mm.ops.cpu.jit import CPU_FEATURES, inlined, kernel
from dab_mm.ops.cpu.vectors import (
    CACHE_LINE,
    load,
    maximum,
    multiply_add,
    prefetch,
    store,
    transpose_16x16,
    zeros,
)

# A tile of the output has six rows of `LANES` columns. Its sums take 24 of AVX-512's 32 registers,
# or 12 of AVX2's 16.
_TILE_ROWS = 6
LANES = 64 if "avx512f" in CPU_FEATURES else 16
# The last tile may be this narrow, so a product's columns must be a multiple of it.
MIN_LANES = min(32, LANES)

NO_RELU = np.False_  # For Python's literal False, Numba would compile the callee once more.
_PREFETCH_ROWS = 24  # how far ahead `pack` fetches


@inlined
def multiply(a: Any, b: Any, y: Any) -> None:
    """``y = a @ b``."""
    no_bias, no_addend = y[:0, 0], y[:0]
    gemm(a, b, no_bias, no_addend, NO_RELU, y)


@inlined
def accumulate(a: Any, b: Any, y: Any) -> None:
    """``y += a @ b``."""
    no_bias = y[:0, 0]
    gemm(a, b, no_bias, y, NO_RELU, y)


@kernel
def gemm(a: Any, b: Any, bias: Any, addend: Any, relu: bool, y: Any) -> None:
    """``y = a @ b + bias + addend``, followed by ReLU if `relu` is set.

    `a` [M, K] may have any strides. `b` [K, N], `bias` [N], `addend` [M, N] and `y` [M, N] have
    contiguous rows. An empty `bias` or `addend` is left out.
    """
    for top in range(0, len(y), _TILE_ROWS):
        for left in range(0, y.shape[1], LANES):
            if left + LANES <= y.shape[1]:
                _wide_tile(a, b, bias, addend, relu, y, top, left)
            else:
                _narrow_tile(a, b, bias, addend, relu, y, top, left)


def _define_micro_kernel(lanes: int) -> Callable:
    @inlined
    def tile(
        a: Any, b: Any, bias: Any, addend: Any, relu: bool, y: Any, top: int, left: int
    ) -> None:
        initial = load(bias, left, lanes) if len(bias) else zeros(lanes)
        sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = initial
        rows = _tile_rows(top, len(a) - 1)
        for k in range(len(b)):
            if k % CACHE_LINE == 0:
                _prefetch_tile(a, addend, y, top + _TILE_ROWS, left, k, lanes)
            b_row, column = load(b, (k, left), lanes), uint64(k)
            sum0 = multiply_add(a[rows[0], column], b_row, sum0)
            sum1 = multiply_add(a[rows[1], column], b_row, sum1)
            sum2 = multiply_add(a[rows[2], column], b_row, sum2)
            sum3 = multiply_add(a[rows[3], column], b_row, sum3)
            sum4 = multiply_add(a[rows[4], column], b_row, sum4)
            sum5 = multiply_add(a[rows[5], column], b_row, sum5)
        for row in range(top, min(top + _TILE_ROWS, len(y))):
            result = sum0 + load(addend, (row, left), lanes) if len(addend) else sum0
            store(y, (row, left), maximum(result, zeros(lanes)) if relu else result)
            # Registers can't be indexed, so the next row's sum moves up into `sum0`.
            sum0, sum1, sum2, sum3, sum4 = sum1, sum2, sum3, sum4, sum5

    return tile


_wide_tile = _define_micro_kernel(LANES)
_narrow_tile = _define_micro_kernel(MIN_LANES)


@inlined
def _tile_rows(top: int, last: int) -> tuple:
    """The indices of a tile's rows. Past the end of the matrix, its `last` row is repeated."""

    def row(offset: int) -> Any:
        return uint64(min(top + offset, last))  # Numba tests a signed index for being negative.

    return row(0), row(1), row(2), row(3), row(4), row(5)


@inlined
def _prefetch_tile(a: Any, addend: Any, y: Any, top: int, left: int, k: int, lanes: int) -> None:
    """Fetch a little of a later tile at each step `k`, so that the arithmetic hides the wait."""
    if left == 0:
        # A diagonal meets every cache line, whether or not `a` is transposed.
        for step in range(CACHE_LINE):
            byte_offset = (top + step % 8) * a.strides[0] + (k + step) * a.strides[1]
            prefetch(a, byte_offset >> 2)
    if k < lanes:
        for row in range(top, top + _TILE_ROWS):
            prefetch(y, (row, left + k))
            prefetch(addend, (row, left + k))


@kernel
def pack(source: Any, target: Any) -> Any:
    """Copy `source` [M, N], of any strides, to ``target[:M, :N]``, and return that view.

    The rows of `target` are contiguous.
    """
    rows, columns = source.shape
    # Vectors copy so many rows and columns, and a scalar loop copies the rest.
    vector_rows, vector_columns = 0, columns // CACHE_LINE * CACHE_LINE
    if source.strides[1] == source.itemsize:
        vector_rows = rows
        for i in range(rows):
            for j in range(0, vector_columns, CACHE_LINE):
                prefetch(source, (i + _PREFETCH_ROWS, j))
                store(target, (i, j), load(source, (i, j), CACHE_LINE))
    elif source.strides[0] == source.itemsize:
        vector_rows = rows // CACHE_LINE * CACHE_LINE
        transposed = source.T
        for j in range(0, vector_columns, CACHE_LINE):
            for i in range(0, vector_rows, CACHE_LINE):
                for next_j in range(j + CACHE_LINE, j + 2 * CACHE_LINE):
                    prefetch(transposed, (next_j, i))
                transpose_16x16(transposed, (j, i), target, (i, j))
    for i in range(rows):
        for j in range(vector_columns if i < vector_rows else 0, columns):
            target[i, j] = source[i, j]
    return target[:rows, :columns]
