"""Large CPU tensors in huge pages.

They come fresh from the system, and touching them 4 KB at a time can cost more than the arithmetic.
"""

import ctypes
import mmap
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

LARGE = 2**24  # bytes; smaller results mostly reuse the heap
_HUGE_PAGE = 2**21
_ADVISE = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def in_huge_pages(untouched: Tensor) -> Tensor:
    """`untouched` itself, which is straight from `empty`."""
    if _ADVISE and untouched.is_cpu and untouched.nbytes >= 2 * _HUGE_PAGE:
        start = untouched.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        _ADVISE(ctypes.c_void_p(start), ctypes.c_size_t(untouched.nbytes), mmap.MADV_HUGEPAGE)
    return untouched


def zeros_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return in_huge_pages(torch.empty_like(x, dtype=dtype)).zero_()


def empty_map(like: Tensor, *shape: int) -> Tensor:
    """[B, C, H, W], channels last."""
    return in_huge_pages(torch.empty(shape, dtype=like.dtype, memory_format=torch.channels_last))


def in_parts(function: Callable, tensors: Sequence[Tensor], parts: int, axis: int) -> Tensor:
    """`function` of `tensors`, whose entries along `axis` it treats each alone. No autograd."""
    whole, start = None, 0
    for arguments in zip(*(tensor.chunk(parts, axis) for tensor in tensors), strict=True):
        part = function(*arguments)
        if parts == 1:
            return part
        if whole is None:
            shape = (*part.shape[:axis], tensors[0].shape[axis], *part.shape[axis + 1 :])
            whole = in_huge_pages(part.new_empty(shape))
        whole.narrow(axis, start, part.shape[axis]).copy_(part)
        start += part.shape[axis]
    assert whole is not None
    return whole
