"""Matrix products on the CPU, in float32, fused with a bias, an addend and ReLU.

MKL leaves AVX-512 unused on AMD processors. oneDNN, as PyTorch calls it, needs a transposed factor
copied first, and can't write to recycled memory.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dab_mm.compat import openmp
from dab_mm.ops.cpu.blocks import LANES, MIN_LANES, gemm, pack
from dab_mm.ops.cpu.jit import CPU_FEATURES, inlined, kernel
from dab_mm.ops.cpu.kernels import launch, partition, scratch
from dab_mm.ops.cpu.memory import converted, empty
from dab_mm.ops.cpu.vectors import CACHE_LINE
from dab_mm.ops.prepared import is_constant, prepared

# A packed block of `b`, of so many floats, stays in a core's cache while the rows of `a` pass by.
_BLOCK_SIZE = 2**17 if LANES == 64 else 2**16
_STRIP_ROWS = 48  # of a transposed `a`, packed at once: whole tiles and whole cache lines
# Where there is AMX, oneDNN is the faster in bfloat16.
_BFLOAT16_IS_FASTER = "avx512bf16" in CPU_FEATURES and "amx-bf16" not in CPU_FEATURES
_NO_BIAS = torch.empty(0, dtype=torch.float32, device="cpu")
_NO_ADDEND = torch.empty(0, 0, dtype=torch.float32, device="cpu")


def product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    relu: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """``a @ b + bias + addend``, followed by ReLU if `relu` is set. Autograd doesn't see it.

    `a` is [M, K], `b` [K, N], `bias` [N] and `addend` [M, N]. `out` [M, N] is contiguous, and may
    be `addend`. PyTorch computes what the kernel doesn't support, and refuses wrong shapes.
    """
    if not _supports(a, b, bias, addend, out):
        y = a @ b if bias is None else torch.addmm(bias, a, b)
        y = y if addend is None else y.add_(addend)
        y = y.relu_() if relu else y
        return y if out is None else out.copy_(y)
    y = empty(a, a.shape[0], b.shape[1]) if out is None else out
    bias = _NO_BIAS if bias is None else bias.contiguous()
    addend = _NO_ADDEND if addend is None else addend.contiguous()
    launch(_product, (a, b, bias, addend, y), relu, layout="A")
    return y


def _supports(
    a: Tensor, b: Tensor, bias: Tensor | None, addend: Tensor | None, out: Tensor | None
) -> bool:
    if not openmp.START_TEAM:  # Starting threads would take longer than most products do.
        return False
    (rows, depth), columns = a.shape, b.shape[1]
    if rows * depth * columns == 0 or columns % MIN_LANES:
        return False
    shapes = (rows, depth), (depth, columns), (columns,), (rows, columns), (rows, columns)
    return all(
        x is None or (x.shape == shape and x.dtype == torch.float32 and x.is_cpu)
        for x, shape in zip((a, b, bias, addend, out), shapes, strict=True)
    )


def bfloat16_product(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """``x @ weight.T + bias`` in float32, followed by ReLU if `relu` is set.

    `x` [M, K] and `weight` [N, K] are rounded to bfloat16 first. Ask `supports_bfloat16` before.
    """
    # The kernel reads two neighbours along K as one 32-bit element.
    x_pairs = converted(x, torch.bfloat16).view(torch.int32)
    weight_pairs = second_factor(weight, torch.bfloat16)
    bias = _NO_BIAS if bias is None else bias.float().contiguous()
    y = empty(x, len(x), len(weight), dtype=torch.float32)
    launch(_product, (x_pairs, weight_pairs, bias, _NO_ADDEND, y), relu, layout="A")
    return y


def supports_bfloat16(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether `bfloat16_product` suits this CPU, `x` [..., K], `weight` [N, K] and `bias` [N]."""
    outputs, inputs = weight.shape
    shapes_agree = x.shape[-1] == inputs and (bias is None or bias.shape == (outputs,))
    return _BFLOAT16_IS_FASTER and shapes_agree and inputs % 2 == 0 and outputs % MIN_LANES == 0


def second_factor(weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """From a layer's `weight` [N, K] to [K, N], or to [K / 2, N] pairs of bfloat16."""

    def factor() -> Tensor:
        if dtype == torch.float32:
            return weight.T
        return converted(weight, dtype).view(torch.float32).T

    return prepared(weight, dtype, lambda: laid_out(factor())) if is_constant(weight) else factor()


def laid_out(b: Tensor) -> Tensor:
    """A second factor [K, N] with contiguous rows, which the kernel packs fastest."""
    if b.shape[1] % MIN_LANES:  # PyTorch multiplies it, and would round it differently
        return b
    # With a spare cache line, the rows don't compete for the same sets of the cache.
    rows = b.new_empty(len(b), b.shape[1] + CACHE_LINE)
    return rows[:, : b.shape[1]].copy_(b)


def transposed(x: Tensor) -> Tensor:
    """``x.T.contiguous()`` of a matrix, which PyTorch computes on one thread only."""
    if x.dtype != torch.float32:
        return x.T.contiguous()
    y = empty(x, *x.T.shape)
    launch(_copy, (x.T, y), layout="A")
    return y


@kernel
def _copy(arrays: tuple, thread: int, num_threads: int) -> None:
    source, target = arrays
    top, bottom = partition(len(source), thread, num_threads)
    pack(source[top:bottom], target[top:bottom])


@kernel
def _product(arrays: tuple, relu: bool, thread: int, num_threads: int) -> None:
    a, b, bias, addend, y = arrays
    top, bottom, left, right = _partition_matrix(y.shape, thread, num_threads)
    rows = slice(top, bottom)
    is_transposed = a.strides[1] != a.itemsize

    max_depth = 256 if is_transposed else 512
    block_depth = math.ceil(len(b) / math.ceil(len(b) / max_depth))
    block_width = _BLOCK_SIZE // block_depth // LANES * LANES
    buffer = scratch(block_depth, min(block_width, right - left))
    strip = scratch(block_depth if is_transposed else 0, _STRIP_ROWS)

    for column in range(left, right, block_width):
        columns = slice(column, min(column + block_width, right))
        block_y, block_bias, block_addend = y[rows, columns], bias[columns], addend[rows, columns]
        for k in range(0, len(b), block_depth):
            inner = slice(k, k + block_depth)
            is_last = k + block_depth >= len(b)
            block_b = pack(b[inner, columns], buffer)
            block = a[rows, inner], block_b, block_bias, block_addend, relu and is_last, block_y
            if is_transposed:
                _gemm_in_strips(*block, strip)
            else:
                gemm(*block)
            # The later blocks add to what the first has written.
            block_bias, block_addend = bias[:0], block_y


@kernel
def _gemm_in_strips(a: Any, b: Any, bias: Any, addend: Any, relu: bool, y: Any, strip: Any) -> None:
    """Each column of a transposed `a` is on another cache line, and few of those fit together."""
    for top in range(0, len(a), _STRIP_ROWS):
        rows = slice(top, top + _STRIP_ROWS)
        packed = pack(a[rows].T.view(np.float32), strip)  # `a` may hold pairs of bfloat16
        gemm(packed.T.view(a.dtype), b, bias, addend[rows], relu, y[rows])


@inlined
def _partition_matrix(shape: tuple, thread: int, num_threads: int) -> tuple:
    """The top, bottom, left and right of a thread's part of the output.

    The threads form the grid in which each reads and packs the least. Packing a column of `b` costs
    about twice as much as reading a row of `a`.
    """
    rows, columns = shape
    grid_columns, least_cost = 1, rows / num_threads + 2 * columns
    for candidate in range(2, num_threads + 1):
        divides = num_threads % candidate == 0 and columns % (candidate * LANES) == 0
        cost = rows * candidate / num_threads + 2 * columns / candidate
        if divides and cost < least_cost:
            grid_columns, least_cost = candidate, cost
    top, bottom = partition(rows, thread // grid_columns, num_threads // grid_columns)
    left, right = partition(columns, thread % grid_columns, grid_columns)
    return top, bottom, left, right
