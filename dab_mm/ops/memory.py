"""Operators whose point is the memory that they use."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dab_mm.ops.backends import operator


@operator
def float_zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros of `shape` in float32, on the device of `like`."""
    return like.new_zeros(shape, dtype=torch.float32)


def recomputed(function: Callable) -> Callable:
    """A form of `function` that keeps only its inputs for the backward pass."""
    return partial(checkpoint, function, use_reentrant=False)
