"""A linear layer on oneDNN. In float32 PyTorch calls MKL, which runs at half speed on AMD."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dab_mm.ops.onednn import fast_dtype, needs_grad

# Below this many multiplications, oneDNN's cost per call outweighs its speed.
_SMALLEST_PRODUCT = 2**22


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same as `F.linear`."""
    if fast_dtype(x) != torch.float32 or x.numel() * weight.shape[0] < _SMALLEST_PRODUCT:
        return F.linear(x, weight, bias)
    if needs_grad(x, weight, bias):
        return _Linear.apply(x, weight, bias)
    return _product(x, weight, bias)


def weight_gradient(grad_output: Tensor, x: Tensor) -> Tensor:
    """[..., N] and [..., K] to a linear layer's weight gradient [N, K]."""
    grad_output, x = grad_output.flatten(0, -2).T, x.flatten(0, -2).T
    # The first factor is copied into transposed order, so let it be the smaller one.
    return _product(grad_output, x) if len(grad_output) <= len(x) else _product(x, grad_output).T


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not weight.T.is_contiguous():
        weight = weight.contiguous()  # any third layout would get oneDNN's slow reference kernel
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias).detach()  # as a view, it could not be changed in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        grad_output = grad_output.contiguous()
        return (
            _product(grad_output, weight.T) if for_x else None,
            weight_gradient(grad_output, x) if for_weight else None,
            grad_output.flatten(0, -2).sum(0) if for_bias else None,
        )
