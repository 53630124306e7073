"""PReLU with one slope. PyTorch's gradient of it is not vectorised on the CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dab_mm.ops.fast_path import fast_dtype, needs_grad


def prelu(x: Tensor, slope: Tensor) -> Tensor:
    if fast_dtype(x) and slope.numel() == 1 and needs_grad(x, slope):
        return _PReLU.apply(x, slope.to(x.dtype))
    return F.prelu(x, slope)


class _PReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(x, slope)
        return F.prelu(x, slope)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, slope = ctx.saved_tensors
        grad_slope = x.clamp(max=0).mul_(grad).sum().view_as(slope)
        return torch.ops.aten.leaky_relu_backward(grad, x, slope.item(), False), grad_slope
