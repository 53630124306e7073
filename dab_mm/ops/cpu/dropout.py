"""Dropout for the CPU, where PyTorch draws its random numbers one for each element."""

import math

import torch
from torch import Tensor

from dab_mm.ops.cpu.support import compute_dtype

_LEVELS = 2**16  # a probability is rounded to so many


def keep_mask(like: Tensor, *shape: int, dropout: float) -> Tensor:
    """A mask of `shape` that is False with probability `dropout`. One draw serves four elements."""
    count = math.prod(shape)
    numbers = like.new_empty(math.ceil(count / 4), dtype=torch.int64).random_(-(2**63), None)
    highest = max(1, round((1 - dropout) * _LEVELS)) - 1 - _LEVELS // 2
    return numbers.view(torch.int16)[:count].view(shape) <= highest


def dropout(x: Tensor, probability: float) -> Tensor:
    if not 0 < probability < 1 or not compute_dtype(x):
        return NotImplemented
    kept = keep_mask(x, *x.shape, dropout=probability)
    return (x * kept.view(torch.uint8)).div_(1 - probability)
