"""Matrix products on the CPU, in float32, with a bias, an addend and ReLU on the way out.

MKL leaves AVX-512 unused on AMD processors. oneDNN, as PyTorch calls it, needs a transposed factor
copied first, and can't write to recycled memory.
"""

import math

import torch
from torch import Tensor

from dab_mm.ops.blocks import COLUMNS, LANES, copy, multiply_and_add
from dab_mm.ops.kernels import inlined, kernel, launch, scratch, share
from dab_mm.ops.memory import empty

# A block of the second factor stays in a core's cache while the rows of the first pass by.
_BLOCK = 2**17 if LANES == 64 else 2**16
_NO_BIAS, _NO_ADDEND = (torch.empty([0] * n, dtype=torch.float32, device="cpu") for n in (1, 2))


def product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    relu: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """``relu(a @ b + bias + addend)``, without autograd. `out` is contiguous, and may be `addend`.

    What the kernel doesn't take, and any misfit, is left to PyTorch.
    """
    (rows, depth), columns = a.shape, b.shape[1]
    shapes = (rows, depth), (depth, columns), (columns,), (rows, columns), (rows, columns)
    fits = all(
        x is None or (x.shape == shape and x.dtype == torch.float32 and x.is_cpu)
        for x, shape in zip((a, b, bias, addend, out), shapes, strict=True)
    )
    if not (fits and rows * depth * columns) or columns % COLUMNS:
        y = a @ b if bias is None else torch.addmm(bias, a, b)
        y = y if addend is None else y.add_(addend)
        y = y.relu_() if relu else y
        return y if out is None else out.copy_(y)
    y = empty(a, rows, columns) if out is None else out
    bias = _NO_BIAS if bias is None else bias.contiguous()
    addend = _NO_ADDEND if addend is None else addend.contiguous()
    launch(_multiply, (a, b, bias, addend, y), relu, layout="A")
    return y


def transposed(x: Tensor) -> Tensor:
    """``x.T.contiguous()``, which PyTorch does on one thread."""
    if x.dtype != torch.float32:
        return x.T.contiguous()
    y = empty(x, *x.T.shape)
    launch(_copy, (x.T, y), layout="A")
    return y


@kernel
def _copy(arrays: tuple, part: int, parts: int) -> None:
    source, target = arrays
    top, bottom = share(len(source), part, parts)
    copy(source[top:bottom], target[top:bottom])


@kernel
def _multiply(arrays: tuple, relu: bool, part: int, parts: int) -> None:
    a, b, bias, addend, y = arrays
    top, bottom, left, right = _share_of(y.shape, part, parts)
    # Each column of a transposed `a` is another line, and few of those fit the cache together.
    deepest = 512 if a.strides[1] == a.itemsize else 256
    depth = math.ceil(len(b) / math.ceil(len(b) / deepest))
    width = _BLOCK // depth // LANES * LANES
    rows, block = slice(top, bottom), scratch(depth, min(width, right - left))
    for column in range(left, right, width):
        columns = slice(column, min(column + width, right))
        sums, first_bias, given = y[rows, columns], bias[columns], addend[rows, columns]
        for start in range(0, len(b), depth):
            inner, rectify = slice(start, start + depth), relu and start + depth >= len(b)
            second = copy(b[inner, columns], block)
            multiply_and_add(a[rows, inner], second, first_bias, given, rectify, sums)
            first_bias, given = bias[:0], sums


@inlined
def _share_of(shape: tuple, part: int, parts: int) -> tuple:
    """A part's top, bottom, left and right, in the grid in which the parts read and copy least."""
    rows, columns = shape
    across, least = 1, rows / parts + 2 * columns
    for count in range(2, parts + 1):
        cost = rows * count / parts + 2 * columns / count
        if parts % count == 0 and columns % (count * LANES) == 0 and cost < least:
            across, least = count, cost
    return share(rows, part // across, parts // across) + share(columns, part % across, across)
