"""Matrix products on the CPU, in float32, with a bias, an addend and ReLU on the way out.

MKL leaves AVX-512 unused on AMD processors. oneDNN, as PyTorch calls it, needs a transposed factor
copied first, and can't write to recycled memory.
"""

import math

import torch
from torch import Tensor

from dab_mm.compat.openmp import START_TEAM
from dab_mm.ops.cpu.blocks import COLUMNS, FEATURES, LANES, copy, multiply_and_add
from dab_mm.ops.cpu.kernels import inlined, kernel, launch, scratch, share
from dab_mm.ops.cpu.memory import converted, empty

# A block of the second factor stays in a core's cache while the rows of the first pass by.
_BLOCK = 2**17 if LANES == 64 else 2**16
# Where there is AMX, oneDNN is the faster in bfloat16.
_ROUNDING_PAYS = "+avx512bf16" in FEATURES and "+amx-bf16" not in FEATURES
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

    What the kernel doesn't take, and any misfit, is left to PyTorch. So is everything where there
    is no team to borrow: starting threads would take longer than most products.
    """
    (rows, depth), columns = a.shape, b.shape[1]
    shapes = (rows, depth), (depth, columns), (columns,), (rows, columns), (rows, columns)
    fits = all(
        x is None or (x.shape == shape and x.dtype == torch.float32 and x.is_cpu)
        for x, shape in zip((a, b, bias, addend, out), shapes, strict=True)
    )
    if not (START_TEAM and fits and rows * depth * columns) or columns % COLUMNS:
        y = a @ b if bias is None else torch.addmm(bias, a, b)
        y = y if addend is None else y.add_(addend)
        y = y.relu_() if relu else y
        return y if out is None else out.copy_(y)
    y = empty(a, rows, columns) if out is None else out
    bias = _NO_BIAS if bias is None else bias.contiguous()
    addend = _NO_ADDEND if addend is None else addend.contiguous()
    launch(_multiply, (a, b, bias, addend, y), relu, layout="A")
    return y


def bfloat16_product(a: Tensor, b: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """``relu(a @ b.T + bias)`` in float32, of `a` and `b` rounded to bfloat16."""
    a, b = (converted(x, torch.bfloat16) for x in (a, b))
    y = empty(a, len(a), len(b), dtype=torch.float32)
    bias = _NO_BIAS if bias is None else bias.float().contiguous()
    pairs = a.view(torch.int32), b.view(torch.float32).T
    launch(_multiply, (*pairs, bias, _NO_ADDEND, y), relu, layout="A")
    return y


def supports_bfloat16(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    outputs, inputs = weight.shape
    fit = x.shape[-1] == inputs and (bias is None or bias.shape == (outputs,))
    return _ROUNDING_PAYS and fit and not (inputs % 2 or outputs % COLUMNS)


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
    deepest = 512 if a.strides[1] == a.itemsize else 128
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
