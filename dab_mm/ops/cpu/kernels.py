"""Launching a kernel on tensors, and what every kernel needs: its part of the work, and scratch.

A kernel that is launched has the signature ``(arrays, *settings, thread, num_threads)``. It works
out from the last two which part of the output it has to write.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from dab_mm.ops.backends import Backend, launcher
from dab_mm.ops.cpu.jit import inlined, kernel
from dab_mm.ops.cpu.threads import run_in_parallel
from dab_mm.ops.cpu.vectors import CACHE_LINE, load, store


@launcher(Backend.NUMBA)
def launch(
    function: Callable, tensors: tuple[Tensor, ...], *settings: Any, layout: str = "C"
) -> None:
    """Run a kernel on each of PyTorch's threads, with `tensors` as its arrays.

    With Numba's `layout` "C" the tensors must be contiguous, and with "A" they may have any
    strides. NumPy has no bfloat16, so the kernel sees such a tensor as int16.
    """
    num_threads = torch.get_num_threads()
    _check_numba(num_threads)
    arrays = tuple(map(_as_array, tensors))
    run_in_parallel(function, arrays, settings, num_threads, layout)


def _as_array(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.int16)
    return tensor.numpy(force=True)


@inlined
def partition(count: int, part: int, num_parts: int) -> tuple[int, int]:
    """The start and stop of one of `num_parts` nearly equal parts of ``range(count)``."""
    return count * part // num_parts, count * (part + 1) // num_parts


@kernel
def scratch(rows: int, columns: int) -> Any:
    """An uninitialised float32 matrix whose rows are contiguous and start on cache lines."""
    # With an odd number of lines to a row, the rows don't compete for the same sets of the cache.
    lines_per_row = (columns + CACHE_LINE - 1) // CACHE_LINE | 1
    stride = lines_per_row * CACHE_LINE
    buffer = np.empty(rows * stride + CACHE_LINE, np.float32)
    start = -np.intp(buffer.ctypes.data) // buffer.itemsize % CACHE_LINE
    return buffer[start : start + rows * stride].reshape(rows, stride)[:, :columns]


@cache
def _check_numba(num_threads: int) -> None:
    """Our vectors and threads rest on Numba's internals, so try them on a known answer first."""
    source = np.arange(num_threads * 2 * CACHE_LINE, dtype=np.float32).reshape(num_threads, -1)
    source = source[:, CACHE_LINE:]
    target = np.zeros_like(source)
    run_in_parallel(_scale_rows, (source, target), (3,), num_threads, "A")
    if not np.array_equal(target, 3 * source + num_threads):
        raise RuntimeError(f"a test kernel gives a wrong result with Numba {numba.__version__}")


@kernel
def _scale_rows(arrays: tuple, factor: int, thread: int, num_threads: int) -> None:
    source, target = arrays
    store(target, (thread, 0), factor * load(source, (thread, 0), CACHE_LINE) + num_threads)
