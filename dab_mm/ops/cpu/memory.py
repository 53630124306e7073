"""Large CPU tensors on recycled memory.

The C allocator gives such memory back to the system at once, and taking it again, page by page, can
cost more than the arithmetic that fills it.
"""

import math
import weakref
from itertools import count

import numpy as np
import torch
from torch import Tensor

_MIN_BYTES = 2**21  # The C allocator recycles smaller blocks itself.
_MAX_IDLE_REQUESTS = 2000  # A block is released after going unused for a few training steps.
_ALIGNMENT = 64

_requests = count()
# The blocks that no tensor uses, by the number of the request that last had them. Any thread may
# change this at any time, so it is only read through copies and `pop`.
_idle: dict[int, np.ndarray] = {}


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """The same as `like.new_empty`."""
    dtype = dtype or like.dtype
    size = math.prod(shape) * dtype.itemsize
    if size < _MIN_BYTES or not like.is_cpu:
        return like.new_empty(shape, dtype=dtype)
    request = next(_requests)
    _release_unused_since(request - _MAX_IDLE_REQUESTS)
    block = _take_block(size + _ALIGNMENT)
    start = -block.ctypes.data % _ALIGNMENT
    # The tensor's storage holds `buffer`, which therefore outlives every view of the tensor.
    buffer = block[start : start + size]
    finalizer = weakref.finalize(buffer, _idle.__setitem__, request, block)
    finalizer.atexit = False  # By default it would also run at exit, while the tensor still lives.
    return torch.from_numpy(buffer).view(dtype).view(shape).detach()


def empty_cache() -> None:
    """Release the blocks that no tensor uses."""
    _idle.clear()


def _release_unused_since(request: int) -> None:
    for last_request in _idle.copy():
        if last_request < request:
            _idle.pop(last_request, None)


def _take_block(size: int) -> np.ndarray:
    """The smallest idle block of one to two times `size` bytes, or else a new one."""
    by_length = sorted((len(block), key) for key, block in _idle.copy().items())
    for length, key in by_length:
        if size <= length <= 2 * size:
            block = _idle.pop(key, None)
            if block is not None:
                return block
    # The new block replaces one that is a little too small, so that growing inputs leave no trail.
    outgrown = [key for length, key in by_length if size // 2 <= length < size]
    if outgrown:
        _idle.pop(outgrown[-1], None)
    return np.empty(size + size // 8, np.uint8)  # The spare eighth costs nothing until it is used.


def empty_map(like: Tensor, batch: int, channels: int, height: int, width: int) -> Tensor:
    """An uninitialised feature map [B, C, H, W] with the channels last in memory."""
    return as_map(empty(like, batch, height, width, channels))


def as_map(x: Tensor) -> Tensor:
    """From [B, H, W, C] to [B, C, H, W]. It is detached, as autograd won't add into a view."""
    return x.permute(0, 3, 1, 2).detach()


def pixels(x: Tensor) -> Tensor:
    """From [B, C, H, W] to [B, H, W, C], as a view."""
    return x.permute(0, 2, 3, 1)


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same as ``x.to(dtype).contiguous()``."""
    if x.dtype == dtype and x.is_contiguous():
        return x
    return empty(x, *x.shape, dtype=dtype).copy_(x)
