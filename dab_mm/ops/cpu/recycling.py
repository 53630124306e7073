"""Operators that are faster here only because they take no fresh memory from the system."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from dab_mm.compat.torch_modes import is_hooked
from dab_mm.ops.autograd import needs_grad
from dab_mm.ops.cpu.memory import empty, empty_map
from dab_mm.ops.cpu.support import compute_dtype

_NUMBERS_AT_ONCE = 2**21  # so few that the allocator keeps a layer's intermediate results


def float_zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    return empty(like, *shape, dtype=torch.float32).zero_()


def upsample(x: Tensor, size: Sequence[int]) -> Tensor:
    if needs_grad(x) or not compute_dtype(x):
        return NotImplemented
    x = x.contiguous(memory_format=torch.channels_last)
    return torch.ops.aten.upsample_bilinear2d(x, size, True, out=empty_map(x, *x.shape[:2], *size))


def map_queries(
    queries: Tensor, others: Sequence[Tensor], function: Callable[..., Tensor], layer: nn.Module
) -> Tensor:
    parts = math.ceil(queries.numel() / _NUMBERS_AT_ONCE)
    if parts == 1 or torch.is_grad_enabled():
        return NotImplemented
    if any(is_hooked(module) for module in layer.modules() if module is not layer):
        return NotImplemented
    chunks = [tensor.chunk(parts, 1) for tensor in (queries, *others)]
    outputs = [function(*arguments) for arguments in zip(*chunks, strict=True)]
    whole = empty(outputs[0], *queries.shape[:2], *outputs[0].shape[2:])
    return torch.cat(outputs, 1, out=whole)
