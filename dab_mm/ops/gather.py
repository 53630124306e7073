"""The weighted bilinear gather on which both deformable operators rest."""

from collections.abc import Sequence
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dab_mm.ops.backends import Backend, choose_backend
from dab_mm.ops.cpu.memory import zeros
from dab_mm.ops.cuda import mmcv_operators
from dab_mm.ops.transfer import upload

Sizes = Sequence[Sequence[int]]  # each level's height and width

_FAR_OUTSIDE = 1e6  # beyond any map, and still a valid 32-bit index


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def as_sizes(sizes: Sizes | Tensor) -> Sizes:
    return sizes.tolist() if isinstance(sizes, Tensor) else sizes


def widths_and_heights(sizes: Sizes, like: Tensor) -> Tensor:
    """[L, 2]. Made on the device, so that a GPU needn't wait for the host."""
    sides = [like.new_full((), side) for height, width in sizes for side in (width, height)]
    return torch.stack(sides).view(-1, 2)


def level_table(sizes: Sizes, like: Tensor) -> Tensor:
    starts = accumulate((height * width for height, width in sizes), initial=0)
    rows = [(*size, start) for size, start in zip(sizes, starts, strict=False)]
    return upload(rows, like, torch.long)


def gather(
    value: Tensor, sizes: Sizes, points: Tensor, weights: Tensor, normalised: bool
) -> Tensor:
    """Sample `value` [B, S, G, C], whose cells are the levels' row by row, and sum: [B, Q, G, C].

    `points` [B, Q, G, L, P, 2] are (x, y), in cells or `normalised` from 0 to 1 across their level.
    `weights` are [B, Q, G, L, P]. Outside a level the value is zero. A point that isn't finite
    gives NaN.
    """
    cells = sum(height * width for height, width in sizes)
    expected = (value.shape[0], points.shape[1], value.shape[2], len(sizes), points.shape[4])
    if (value.shape[1], weights.shape, points.shape) != (cells, expected, (*expected, 2)):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (value, points, weights))
        raise ValueError(f"value, points and weights of shapes {shapes} don't fit levels {sizes}")

    backend = choose_backend(value, points)
    if backend in (Backend.NUMBA, Backend.TRITON):
        device = "cpu" if backend is Backend.NUMBA else "cuda"
        kernel: Any = import_module(f"dab_mm.ops.{device}.gather_kernel")
        where = level_table(sizes, value), points.float().contiguous(), weights.float().contiguous()
        return _Gather.apply(kernel, kernel.readable(value), *where, normalised)[
            ..., : value.shape[3]
        ]
    value, points, weights = map(at_least_float32, (value, points, weights))
    points, weights = defused(points, weights, axis=-1)
    if not normalised:
        points = (points + 0.5) / widths_and_heights(sizes, points)[:, None]
    if backend is Backend.MMCV:
        joined = mmcv_operators.deformable_attention(
            value, level_table(sizes, value), points, weights
        )
        return joined.unflatten(-1, value.shape[2:])
    return _gather_by_grid_sample(value, sizes, points, weights)


def defused(points: Tensor, weights: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Safe `points`, with (x, y) along `axis`, and `weights` that are NaN for any not finite."""
    weights = weights + (points.detach() * 0).sum(axis)
    return points.nan_to_num().clamp(-_FAR_OUTSIDE, _FAR_OUTSIDE), weights


def _gather_by_grid_sample(value: Tensor, sizes: Sizes, points: Tensor, weights: Tensor) -> Tensor:
    batch, _, groups, channels = value.shape
    levels = value.permute(0, 2, 3, 1).split([height * width for height, width in sizes], -1)
    grids = (2 * points - 1).transpose(1, 2).flatten(0, 1).unbind(2)
    shares = weights.transpose(1, 2).flatten(0, 1)[:, None].unbind(3)
    total: Any = 0
    for level, size, grid, share in zip(levels, sizes, grids, shares, strict=True):
        image = level.reshape(batch * groups, channels, *size)
        total = total + (F.grid_sample(image, grid, align_corners=False) * share).sum(-1)
    return total.reshape(batch, groups, channels, points.shape[1]).permute(0, 3, 1, 2)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        kernel: Any,
        value: Tensor,
        levels: Tensor,
        points: Tensor,
        weights: Tensor,
        normalised: bool,
    ) -> Tensor:
        ctx.save_for_backward(value, levels, points, weights)
        ctx.kernel, ctx.normalised = kernel, normalised
        return kernel.gather(value, levels, points, weights, normalised)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        value, levels, points, weights = ctx.saved_tensors
        grad_value = zeros(value)
        grad_points, grad_weights = ctx.kernel.gather_backward(
            value, levels, points, weights, ctx.normalised, grad.contiguous(), grad_value
        )
        return None, grad_value, None, grad_points, grad_weights, None
