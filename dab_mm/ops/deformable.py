"""Multi-scale deformable attention and modulated deformable convolution, with mmcv's arguments."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.utils import _pair

from dab_mm.ops.backends import log_deformable_backend, operator
from dab_mm.ops.gather import Sizes, as_sizes, at_least_float32, gather
from dab_mm.ops.linear import linear

Pair = int | tuple[int, ...]


class ConvSettings(NamedTuple):
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int
    deform_groups: int


def multi_scale_deformable_attn(
    value: Tensor,
    value_spatial_shapes: Sizes | Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """From `value` [B, S, heads, C], normalised (x, y) [B, Q, heads, levels, points, 2] and their
    weights [B, Q, heads, levels, points], to [B, Q, heads * C].
    """
    log_deformable_backend(value, sampling_locations)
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
    """A convolution of `input` [B, C, H, W] with `weight` [D, C / groups, rows, columns], whose
    taps move by `offset` [B, deform_groups * taps * (dy, dx), H', W'] and are scaled by `mask`
    [B, deform_groups * taps, H', W']. Returns [B, D, H', W'].
    """
    log_deformable_backend(input, offset)
    settings = ConvSettings(_pair(stride), _pair(padding), _pair(dilation), groups, deform_groups)
    tap_rows, tap_columns = _tap_positions(input, weight, settings)
    size = tap_rows.shape[0], tap_columns.shape[0]
    taps = weight.shape[2] * weight.shape[3]
    mask = at_least_float32(mask).unflatten(1, (deform_groups, taps))
    offset = at_least_float32(offset).unflatten(1, (deform_groups, taps, 2))
    expected = (input.shape[0], deform_groups, taps, *size)
    if mask.shape != expected or offset[:, :, :, 0].shape != expected:
        raise ValueError(f"offset and mask must cover {len(input)} outputs of size {size}")
    return deformable_conv(input, offset, mask, weight, bias, settings)


@operator
def deformable_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: ConvSettings,
) -> Tensor:
    """`modulated_deform_conv2d`, of a checked `offset` [B, deform_groups, taps, (dy, dx), H', W']
    and `mask` [B, deform_groups, taps, H', W'].
    """
    size = mask.shape[3:]
    tap_rows, tap_columns = _tap_positions(input, weight, settings)
    x, y = torch.broadcast_tensors(tap_columns[None, :, None, :], tap_rows[:, None, :, None])
    grid = torch.stack([x, y], -1).view(*size, -1, 1, 2)
    points = grid + offset.permute(0, 4, 5, 2, 1, 3).flip(-1)
    mask = mask.permute(0, 3, 4, 2, 1)
    if settings.groups > 1:
        blocks = [group.flatten(1) for group in weight.chunk(settings.groups)]
        weight = torch.block_diag(*blocks).unflatten(1, (-1, *weight.shape[2:]))
    output = convolve_at(input, points.flatten(1, 2), mask.flatten(1, 2), weight, bias)
    return output.unflatten(1, size).permute(0, 3, 1, 2)


def _tap_positions(input: Tensor, weight: Tensor, settings: ConvSettings) -> list[Tensor]:
    """For the rows, then for the columns, where each output's taps lie: [outputs, kernel]."""
    positions = []
    axes = zip(input.shape[2:], weight.shape[2:], *settings[:3], strict=True)
    for size, kernel, stride, padding, dilation in axes:
        end = size + padding - dilation * (kernel - 1)
        firsts = torch.arange(-padding, end, stride, device=input.device)
        positions.append(firsts[:, None] + dilation * torch.arange(kernel, device=input.device))
    return positions


def convolve_at(
    input: Tensor, points: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """N outputs [B, N, D] of a convolution of `input` [B, C, H, W], whose taps lie at `points`
    [B, N, taps, groups, (x, y)] and are scaled by `mask` [B, N, taps, groups].
    """
    groups = mask.shape[3]
    value = input.flatten(2).transpose(1, 2).unflatten(2, (groups, input.shape[1] // groups))
    matrix = weight.permute(0, 2, 3, 1).flatten(1)
    points, mask = points[..., None, None, :], mask[..., None, None]  # one level of one point
    return project_samples(value, [input.shape[2:]], points, mask, matrix, bias)


@operator
def project_samples(
    value: Tensor, sizes: Sizes, points: Tensor, mask: Tensor, matrix: Tensor, bias: Tensor | None
) -> Tensor:
    """Gather `value` [B, S, groups, C] at `points` [B, N, taps, groups, 1, 1, 2], scaled by `mask`,
    and multiply each output's samples by `matrix` [D, taps * groups * C]: [B, N, D].
    """
    samples = gather(value, sizes, points.flatten(1, 2), mask.flatten(1, 2), normalised=False)
    return linear(samples.unflatten(1, mask.shape[1:3]).flatten(2), matrix, bias)
