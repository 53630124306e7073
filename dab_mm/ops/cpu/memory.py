"""Large CPU tensors on recycled memory.

The C allocator gives such memory back to the system at once, and taking it again, page by page, can
cost more than the arithmetic that fills it.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_SMALLEST = 2**21
_KEPT_FOR = 2000  # requests: those of a few training steps
_ALIGNMENT = 64

_requests = count()
_idle: dict[int, np.ndarray] = {}  # by the number of the request that last had them


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """The same as `like.new_empty`."""
    dtype = dtype or like.dtype
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST or not like.is_cpu:
        return like.new_empty(shape, dtype=dtype)
    number = next(_requests)
    block = _take(size + _ALIGNMENT, number)
    lease = block[-block.ctypes.data % _ALIGNMENT :][:size]
    weakref.finalize(lease, _idle.__setitem__, number, block)
    return torch.from_numpy(lease).view(dtype).view(shape).detach()


def _take(size: int, number: int) -> np.ndarray:
    """The best fit up to twice the size; or else a new block, in the place of an outgrown one."""
    for key in [key for key in _idle.copy() if key < number - _KEPT_FOR]:
        _idle.pop(key, None)
    by_size = sorted((len(block), key) for key, block in _idle.copy().items())
    for length, key in by_size:  # another thread may take one first
        if size <= length <= 2 * size and (block := _idle.pop(key, None)) is not None:
            return block
    if outgrown := [key for length, key in by_size if size // 2 <= length < size]:
        _idle.pop(outgrown[-1], None)
    return np.empty(size + size // 8, np.uint8)  # untouched room to grow costs nothing


def empty_map(like: Tensor, batch: int, channels: int, height: int, width: int) -> Tensor:
    return as_map(empty(like, batch, height, width, channels))


def as_map(x: Tensor) -> Tensor:
    """[B, H, W, C] to [B, C, H, W]. Not as a view, to which autograd would not add in place."""
    return x.permute(0, 3, 1, 2).detach()


def pixels(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous, too."""
    if x.dtype == dtype and x.is_contiguous():
        return x
    return empty(x, *x.shape, dtype=dtype).copy_(x)


def zeros(like: Tensor) -> Tensor:
    """In float32."""
    return empty(like, *like.shape, dtype=torch.float32).zero_()


def recomputed(function: Callable) -> Callable:
    """A form of `function` that keeps only its inputs for the backward pass."""
    return partial(checkpoint, function, use_reentrant=False)


def in_parts(function: Callable, tensors: Sequence[Tensor], parts: int, axis: int) -> Tensor:
    """`function` of `tensors`, whose entries along `axis` it treats each alone. No autograd."""
    whole, start = None, 0
    for arguments in zip(*(tensor.chunk(parts, axis) for tensor in tensors), strict=True):
        part = function(*arguments)
        if parts == 1:
            return part
        if whole is None:
            shape = (*part.shape[:axis], tensors[0].shape[axis], *part.shape[axis + 1 :])
            whole = empty(part, *shape)
        whole.narrow(axis, start, part.shape[axis]).copy_(part)
        start += part.shape[axis]
    assert whole is not None
    return whole
