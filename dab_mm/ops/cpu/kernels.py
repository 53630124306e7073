"""Numba kernels, and running them on PyTorch's threads."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from zlib import crc32

import numba
import numpy as np
import torch
from torch import Tensor

from dab_mm.ops.cpu.threads import in_parallel

# All of `fastmath=True` but its promise that no value is NaN or infinite.
FREEDOMS = ("contract", "reassoc", "nsz")
_OPTIONS: dict[str, Any] = dict(error_model="numpy", fastmath=set(FREEDOMS), no_cfunc_wrapper=True)
_SOURCES = crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))

inlined = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)


def kernel(function: Callable) -> Any:
    """Compiled at first use, and kept on disk."""
    # Numba's cache goes by the name, and would not notice a change to a helper in another file.
    function.__qualname__ += f"_{_SOURCES:x}"
    return numba.njit(cache=True, nogil=True, **_OPTIONS)(function)


def launch(work: Callable, tensors: tuple[Tensor, ...], *settings: Any, layout: str = "C") -> None:
    """Run ``work(arrays, *settings, part, parts)`` on each of PyTorch's threads.

    The tensors are contiguous, or with Numba's `layout` "A" have any strides.
    """
    bits = (t.view(torch.int16) if t.dtype == torch.bfloat16 else t for t in tensors)
    arrays = tuple(tensor.numpy(force=True) for tensor in bits)
    in_parallel(work, arrays, settings, torch.get_num_threads(), layout)


@inlined
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    return count * part // parts, count * (part + 1) // parts


@inlined
def scratch(rows: int, columns: int) -> Any:
    """Floats whose rows start on lines of the cache, and don't compete for the same few."""
    step = ((columns + 15) // 16 | 1) * 16
    array = np.empty(rows * step + 16, np.float32)
    aligned = array[-np.intp(array.ctypes.data) % 64 // 4 :]
    return aligned[: rows * step].reshape(rows, step)[:, :columns]
