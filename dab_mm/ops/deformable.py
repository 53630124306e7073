"""Multi-scale deformable attention and modulated deformable convolution, with mmcv's arguments."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.modules.utils import _pair

from dab_mm.ops.backends import Backend, choose_backend
from dab_mm.ops.cpu import gather_kernel
from dab_mm.ops.cpu.memory import empty, zeros
from dab_mm.ops.cpu.products import product
from dab_mm.ops.cuda import mmcv_operators
from dab_mm.ops.gather import Sizes, as_sizes, at_least_float32, defused, gather, level_table
from dab_mm.ops.linear import linear

Pair = int | tuple[int, ...]

_SAMPLES_AT_ONCE = 2**21  # 8 MB: they stay in the cache between the gather and the product


def multi_scale_deformable_attn(
    value: Tensor,
    value_spatial_shapes: Sizes | Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """From `value` [B, S, heads, C], normalised (x, y) [B, Q, heads, levels, points, 2] and their
    weights, to [B, Q, heads * C].
    """
    sizes = as_sizes(value_spatial_shapes)
    return gather(value, sizes, sampling_locations, attention_weights, normalised=True).flatten(2)


def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """A convolution whose taps move by `offset` [B, deform_groups * taps * (dy, dx), H, W] and are
    scaled by `mask` [B, deform_groups * taps, H, W].
    """
    tap_rows, tap_columns = (
        _tap_positions(input.device, *along_axis)
        for along_axis in zip(
            input.shape[2:], weight.shape[2:], *map(_pair, (stride, padding, dilation)), strict=True
        )
    )
    size, taps = (tap_rows.shape[0], tap_columns.shape[0]), weight.shape[2] * weight.shape[3]
    expected = (input.shape[0], deform_groups, taps, *size)
    mask = at_least_float32(mask).unflatten(1, (deform_groups, taps))
    offset = at_least_float32(offset).unflatten(1, (deform_groups, taps, 2))
    if mask.shape != expected or offset[:, :, :, 0].shape != expected:
        raise ValueError(f"offset and mask must cover {len(input)} outputs of size {size}")

    if choose_backend(input, offset) is Backend.MMCV:
        offset, mask = defused(offset, mask, axis=3)
        settings = stride, padding, dilation, groups, deform_groups
        tensors = input, offset.flatten(1, 3), mask.flatten(1, 2), weight, bias
        return mmcv_operators.deformable_conv(*tensors, settings=settings)

    grid = torch.broadcast_tensors(tap_columns[None, :, None, :], tap_rows[:, None, :, None])
    points = offset.permute(0, 4, 5, 2, 1, 3).flip(-1) + torch.stack(grid, -1).view(*size, -1, 1, 2)
    if groups > 1:
        blocks = [group.flatten(1) for group in weight.chunk(groups)]
        weight = torch.block_diag(*blocks).unflatten(1, (-1, *weight.shape[2:]))
    mask = mask.permute(0, 3, 4, 2, 1)
    output = convolve_at(input, points.flatten(1, 2), mask.flatten(1, 2), weight, bias)
    return output.unflatten(1, size).permute(0, 3, 1, 2)


def _tap_positions(
    device: torch.device, size: int, kernel: int, stride: int, padding: int, dilation: int
) -> Tensor:
    """Along one axis, where each output's taps lie: [outputs, kernel]."""
    firsts = torch.arange(-padding, size + padding - dilation * (kernel - 1), stride, device=device)
    return firsts[:, None] + dilation * torch.arange(kernel, device=device)


def convolve_at(
    input: Tensor, points: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """N outputs [B, N, D] of a convolution of `input` [B, C, H, W], whose taps lie at `points`
    [B, N, taps, groups, (x, y)] and are scaled by `mask` [B, N, taps, groups].
    """
    _, outputs, taps, groups = mask.shape
    sizes = [input.shape[2:]]
    value = input.flatten(2).transpose(1, 2).unflatten(2, (groups, input.shape[1] // groups))
    points, mask = points[..., None, None, :], mask[..., None, None]
    matrix = weight.permute(0, 2, 3, 1).flatten(1)
    if choose_backend(input, points) is Backend.NUMBA and value.shape[3] % gather_kernel.LANES == 0:
        where = level_table(sizes, input), points.float().contiguous(), mask.float().contiguous()
        output = _ConvInParts.apply(gather_kernel.readable(value), *where, matrix)
        return output if bias is None else output.add_(bias)
    samples = gather(value, sizes, points.flatten(1, 2), mask.flatten(1, 2), normalised=False)
    return linear(samples.unflatten(1, (outputs, taps)).flatten(2), matrix, bias)


def _parts(mask: Tensor, matrix: Tensor) -> list[tuple[int, slice]]:
    batch, outputs = mask.shape[:2]
    step = max(1, _SAMPLES_AT_ONCE // matrix.shape[1])
    starts = range(0, outputs, step)
    return [(image, slice(start, start + step)) for image in range(batch) for start in starts]


class _ConvInParts(torch.autograd.Function):
    """The samples are many times the input's size, so they never exist all at once."""

    @staticmethod
    def forward(
        ctx: Any, value: Tensor, levels: Tensor, points: Tensor, mask: Tensor, matrix: Tensor
    ) -> Tensor:
        ctx.save_for_backward(value, levels, points, mask, matrix)
        output = empty(mask, *mask.shape[:2], len(matrix))
        for part in _parts(mask, matrix):
            where = points[part].flatten(0, 1)[None], mask[part].flatten(0, 1)[None]
            samples = gather_kernel.gather(value[part[0], None], levels, *where, False)
            output[part] = linear(samples.view(-1, matrix.shape[1]), matrix)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        value, levels, points, mask, matrix = ctx.saved_tensors
        grads = map(zeros, (value, points, mask, matrix))
        grad_value, grad_points, grad_mask, grad_matrix = grads
        grad = grad.contiguous()
        for part in _parts(mask, matrix):
            where = points[part].flatten(0, 1)[None], mask[part].flatten(0, 1)[None]
            arguments = value[part[0], None], levels, *where, False
            samples = gather_kernel.gather(*arguments)
            seen = samples.view(-1, matrix.shape[1])
            product(grad[part].T, seen, addend=grad_matrix, out=grad_matrix)
            grad_samples = linear(grad[part], matrix.T).float().view_as(samples)
            of_points, of_mask = gather_kernel.gather_backward(
                *arguments, grad_samples, grad_value[part[0], None]
            )
            grad_points[part] = of_points.view_as(points[part])
            grad_mask[part] = of_mask.view_as(mask[part])
        return grad_value, None, grad_points, grad_mask, grad_matrix
