"""A linear layer on oneDNN. In float32 PyTorch calls MKL, which on AMD leaves AVX-512 unused."""

from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dab_mm.ops.memory import LARGE, empty, in_parts
from dab_mm.ops.onednn import fast_dtype, needs_grad

# Below this many multiplications, oneDNN's cost per call outweighs its speed.
_SMALLEST_PRODUCT = 2**22
# With AVX2 alone, MKL is the faster by a sixth.
_ONEDNN_IS_FASTER = torch.backends.cpu.get_cpu_capability() == "AVX512"
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 2048, 2**22  # large products go in parts that suit the cache


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """The same as `F.linear`, followed by ReLU if asked."""
    worthwhile = _ONEDNN_IS_FASTER and x.numel() * weight.shape[0] >= _SMALLEST_PRODUCT
    if not worthwhile or fast_dtype(x) != torch.float32:
        y = F.linear(x, weight, bias)
        return F.relu(y, inplace=not y.requires_grad) if relu else y
    if needs_grad(x, weight, bias):
        return _Linear.apply(x, weight, bias, relu)
    return _product(x, weight, bias, relu)


def weight_gradient(grad_output: Tensor, x: Tensor) -> Tensor:
    """[..., N] and [..., K] to a linear layer's weight gradient [N, K]."""
    if grad_output.shape[-1] > x.shape[-1]:  # the first factor is copied, so let it be the smaller
        return weight_gradient(x, grad_output).T
    rows = (tensor.flatten(0, -2).split(_ROWS_AT_ONCE) for tensor in (grad_output, x))
    terms = (linear(grads.T, inputs.T) for grads, inputs in zip(*rows, strict=True))
    return reduce(lambda total, term: total.float().add_(term), terms)


def relu_gradient(grad_output: Tensor, y: Tensor) -> Tensor:
    masked = empty(y, *y.shape)
    return torch.ops.aten.threshold_backward(grad_output, y, 0, grad_input=masked)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    if not weight.T.is_contiguous():
        weight = weight.contiguous()  # any third layout would get oneDNN's slow reference kernel
    activation = "relu" if relu else "none"

    def multiply(rows: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, activation, [], "")

    if (size := x.nbytes // x.shape[-1] * len(weight)) < LARGE:
        return multiply(x)
    y = in_parts(multiply, [x.flatten(0, -2)], size // _BYTES_AT_ONCE, axis=0)
    return y.unflatten(0, x.shape[:-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        y = _product(x, weight, bias, relu).detach()  # as a view, it could not be changed in place
        ctx.save_for_backward(x, weight, y if relu else None)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        grad = (grad if y is None else relu_gradient(grad, y)).contiguous()
        return (
            _product(grad, weight.T) if for_x else None,
            weight_gradient(grad, x) if for_weight else None,
            grad.flatten(0, -2).sum(0) if for_bias else None,
            None,
        )
