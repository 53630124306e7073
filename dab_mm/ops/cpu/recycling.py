"""Operators that are faster here only because they take no fresh memory from the system."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dab_mm.ops.autograd import needs_grad
from dab_mm.ops.cpu.memory import empty, empty_map
from dab_mm.ops.cpu.support import compute_dtype


def float_zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    return empty(like, *shape, dtype=torch.float32).zero_()


def upsample(x: Tensor, size: Sequence[int]) -> Tensor:
    if needs_grad(x) or not compute_dtype(x):
        return NotImplemented
    x = x.contiguous(memory_format=torch.channels_last)
    return torch.ops.aten.upsample_bilinear2d(x, size, True, out=empty_map(x, *x.shape[:2], *size))
