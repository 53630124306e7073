"""A linear layer on the fast matrix product."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dab_mm.ops.cpu.memory import empty
from dab_mm.ops.cpu.products import bfloat16_product, product, supports_bfloat16
from dab_mm.ops.fast_path import fast_dtype, needs_grad

# Below this many multiplications, the cost of a call outweighs its speed.
_SMALLEST_PRODUCT = 2**22


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """The same as `F.linear`, followed by ReLU if asked. Under autocast it may return float32."""
    if (dtype := fast_dtype(x)) and x.numel() * len(weight) >= _SMALLEST_PRODUCT:
        tracked = needs_grad(x, weight, bias)
        if dtype == torch.float32:
            return (_Linear.apply if tracked else _forward)(x, weight, bias, relu)
        if not tracked and weight.dtype == torch.float32 and supports_bfloat16(x, weight, bias):
            y = bfloat16_product(x.reshape(-1, x.shape[-1]), weight, bias, relu)
            return y.view(*x.shape[:-1], -1)
    y = F.linear(x, weight, bias)
    return F.relu(y, inplace=not y.requires_grad) if relu else y


def relu_gradient(grad_output: Tensor, y: Tensor) -> Tensor:
    masked = empty(y, *y.shape)
    return torch.ops.aten.threshold_backward(grad_output, y, 0, grad_input=masked)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    y = product(x.reshape(-1, x.shape[-1]), weight.T, bias, relu=relu)
    return y.view(*x.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        y = _forward(x, weight, bias, relu).detach()  # as a view, it could not be changed in place
        ctx.save_for_backward(x, weight, y if relu else None)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        grad = (grad if y is None else relu_gradient(grad, y)).reshape(-1, len(weight))
        return (
            product(grad, weight).view(x.shape).detach() if for_x else None,
            product(grad.T, x.reshape(len(grad), -1)) if for_weight else None,
            grad.sum(0) if for_bias else None,
            None,
        )
