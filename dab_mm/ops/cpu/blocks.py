"""For kernels: multiplying and copying blocks of matrices, small enough for the cache."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import uint64
from numba.core.codegen import get_host_cpu_features

from dab_mm.ops.cpu.kernels import inlined, kernel
from dab_mm.ops.cpu.vectors import load, multiply_add, prefetch, rectified, store, transpose, zeros

FEATURES = get_host_cpu_features()
# The sums for six rows and so many columns just fit the registers.
LANES = 64 if "+avx512f" in FEATURES else 16
COLUMNS = min(32, LANES)  # a product has a multiple of so many
OFF = np.False_  # for Python's own False, Numba would compile a function once more
LINE = 16  # floats in a line of the cache


@inlined
def multiply(a: Any, b: Any, y: Any) -> None:
    multiply_and_add(a, b, y[:0, 0], y[:0], OFF, y)


@inlined
def accumulate(a: Any, b: Any, y: Any) -> None:
    multiply_and_add(a, b, y[:0, 0], y, OFF, y)


@kernel
def multiply_and_add(a: Any, b: Any, bias: Any, addend: Any, relu: bool, y: Any) -> None:
    """``y = relu(a @ b + bias + addend)``. Either of those two may be empty.

    The rows of all but `a` are contiguous.
    """
    for top in range(0, len(y), 6):
        for left in range(0, y.shape[1], LANES):
            if left + LANES <= y.shape[1]:
                _wide_tile(a, b, bias, addend, relu, y, top, left)
            else:
                _narrow_tile(a, b, bias, addend, relu, y, top, left)


def _tile_of(lanes: int) -> Callable:
    @inlined
    def tile(
        a: Any, b: Any, bias: Any, addend: Any, relu: bool, y: Any, top: int, left: int
    ) -> None:
        p = q = r = s = t = u = load(bias, left, lanes) if len(bias) else zeros(lanes)
        rows = _six_rows(top, len(a) - 1)
        for k in range(len(b)):
            if k % LINE == 0:
                _fetch_for_the_tile_below(a, addend, y, top + 6, left, k, lanes)
            vector, column = load(b, (k, left), lanes), uint64(k)
            p = multiply_add(a[rows[0], column], vector, p)
            q = multiply_add(a[rows[1], column], vector, q)
            r = multiply_add(a[rows[2], column], vector, r)
            s = multiply_add(a[rows[3], column], vector, s)
            t = multiply_add(a[rows[4], column], vector, t)
            u = multiply_add(a[rows[5], column], vector, u)
        for row in range(top, min(top + 6, len(y))):
            value = p + load(addend, (row, left), lanes) if len(addend) else p
            store(y, (row, left), rectified(value) if relu else value)
            p, q, r, s, t = q, r, s, t, u

    return tile


_wide_tile, _narrow_tile = _tile_of(LANES), _tile_of(COLUMNS)


@inlined
def _fetch_for_the_tile_below(
    a: Any, addend: Any, y: Any, top: int, left: int, start: int, lanes: int
) -> None:
    """A little at a time, so that the wait for memory hides behind the sums."""
    if left == 0:
        for n in range(LINE):  # a diagonal meets every line, whether or not `a` is transposed
            prefetch(a, ((top + n % 8) * a.strides[0] + (start + n) * a.strides[1]) >> 2)
    if start < lanes:
        for row in range(top, top + 6):
            prefetch(y, (row, left + start))
            prefetch(addend, (row, left + start))


@inlined
def _six_rows(top: int, last: int) -> tuple:
    def row(index: int) -> Any:
        return uint64(min(top + index, last))  # unsigned, it needs no test for being negative

    return row(0), row(1), row(2), row(3), row(4), row(5)


@kernel
def copy(source: Any, room: Any) -> Any:
    """Put `source` in the corner of `room`, whose rows are contiguous, and return that corner."""
    rows, columns = source.shape
    done_rows, done_columns = 0, columns // LINE * LINE
    if source.strides[1] == source.itemsize:
        done_rows = rows
        for i in range(rows):
            for j in range(0, done_columns, LINE):
                prefetch(source, (i + 24, j))
                store(room, (i, j), load(source, (i, j), LINE))
    elif source.strides[0] == source.itemsize:
        done_rows, turned = rows // LINE * LINE, source.T
        for j in range(0, done_columns, LINE):
            for i in range(0, done_rows, LINE):
                for ahead in range(j + LINE, j + 2 * LINE):
                    prefetch(turned, (ahead, i))
                transpose(turned, (j, i), room, (i, j))
    for i in range(rows):
        for j in range(done_columns if i < done_rows else 0, columns):
            room[i, j] = source[i, j]
    return room[:rows, :columns]
