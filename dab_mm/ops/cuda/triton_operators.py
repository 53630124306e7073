"""The back end of our Triton kernel, which runs on a device once it has passed a check there."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor

from dab_mm.ops import deformable, gather
from dab_mm.ops.autograd import needs_grad
from dab_mm.ops.backends import Backend, launcher
from dab_mm.ops.cuda import gather_kernel
from dab_mm.ops.cuda.resnet import resnet_features
from dab_mm.ops.gather_autograd import sum_samples_on

__all__ = ["project_samples", "resnet_features", "sum_samples"]

_SAMPLES_AT_ONCE = 2**24  # 64 MB
_CHECKED_SIZES = [(6, 7), (3, 4), (2, 2), (1, 1)]


def sum_samples(
    value: Tensor, sizes: gather.Sizes, points: Tensor, weights: Tensor, normalised: bool
) -> Tensor:
    _check(gather_kernel, value.device)
    return sum_samples_on(gather_kernel, value, sizes, points, weights, normalised)


def project_samples(
    value: Tensor,
    sizes: gather.Sizes,
    points: Tensor,
    mask: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """In parts, or TransCenter's last convolution would hold 401 MB of samples a frame."""
    outputs_at_once = max(1, _SAMPLES_AT_ONCE // (len(value) * matrix.shape[1]))
    if outputs_at_once >= points.shape[1] or needs_grad(value, points, mask, matrix, bias):
        return NotImplemented
    project = partial(unwrap(deformable.project_samples), value.contiguous(), sizes)
    parts = zip(points.split(outputs_at_once, 1), mask.split(outputs_at_once, 1), strict=True)
    return torch.cat([project(*part, matrix, bias) for part in parts], 1)


@cache
@launcher(Backend.TRITON)
def _check(kernels: Any, device: torch.device) -> None:
    # A new thread is free of the caller's autocast, inference mode and checkpointing.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_compare_with_pytorch, kernels, device).result()


def _compare_with_pytorch(kernels: Any, device: torch.device) -> None:
    """In the usual models' heads, levels and points, so that nothing more has to be compiled."""
    draw = partial(torch.rand, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    num_cells = sum(height * width for height, width in _CHECKED_SIZES)
    samples = 2, 3, 8, len(_CHECKED_SIZES), 4
    inputs = draw(2, num_cells, 8, 32), 1.2 * draw(*samples, 2) - 0.1, draw(samples)
    grad = draw(2, 3, 8, 32)

    value, points, weights = (x.to(device) for x in inputs)
    arguments = value, gather.level_table(_CHECKED_SIZES, value), points, weights, True
    grad_value = torch.zeros_like(value)
    other_grads = kernels.gather_backward(*arguments, grad.to(device), grad_value)
    found = kernels.gather(*arguments), grad_value, *other_grads

    value, points, weights = (x.requires_grad_() for x in inputs)
    output = unwrap(gather.sum_samples)(value, _CHECKED_SIZES, points, weights, True)
    expected = output, *torch.autograd.grad(output, inputs, grad)
    pairs = zip(found, expected, strict=True)
    if not all(torch.allclose(x.cpu(), y, rtol=1e-4, atol=1e-3) for x, y in pairs):
        raise RuntimeError(f"its results on {device} differ from PyTorch's")
