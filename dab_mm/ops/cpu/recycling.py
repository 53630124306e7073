"""Operators that are faster here only because they take no fresh memory from the system."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dab_mm.ops.autograd import needs_grad
from dab_mm.ops.cpu.memory import empty, empty_map
from dab_mm.ops.cpu.support import compute_dtype
from dab_mm.ops.folding import is_frozen_norm, scale_and_shift


def float_zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    return empty(like, *shape, dtype=torch.float32).zero_()


def norm_relu(x: Tensor, norm: Any) -> Tensor:
    if (
        not is_frozen_norm(norm)
        or needs_grad(x, norm.weight, norm.bias)
        or x.dtype != torch.float32
    ):
        return NotImplemented
    statistics = norm.running_mean, norm.running_var
    scale, shift = scale_and_shift(norm.weight, norm.bias, *statistics, norm.eps)
    output = empty_map(x, *x.shape)
    return torch.addcmul(shift[:, None, None], x, scale[:, None, None], out=output).relu_()


def upsample(x: Tensor, size: Sequence[int]) -> Tensor:
    if needs_grad(x) or not compute_dtype(x):
        return NotImplemented
    x = x.contiguous(memory_format=torch.channels_last)
    return torch.ops.aten.upsample_bilinear2d(x, size, True, out=empty_map(x, *x.shape[:2], *size))
