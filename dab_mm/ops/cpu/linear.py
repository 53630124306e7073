"""Linear layers on our matrix product, which applies ReLU on its way out."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dab_mm.ops.autograd import Gradients, Kernel, needs_grad
from dab_mm.ops.cpu import support
from dab_mm.ops.cpu.memory import empty
from dab_mm.ops.cpu.products import bfloat16_product, product, second_factor, supports_bfloat16
from dab_mm.ops.cpu.support import compute_dtype
from dab_mm.ops.dropout import Dropout
from dab_mm.ops.folding import can_bypass
from dab_mm.ops.linear import Linear

# Below this many multiplications, the cost of a call outweighs its speed.
_SMALLEST_PRODUCT = 2**22


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    if not support.USE_OWN_PRODUCT or x.numel() * weight.shape[0] < _SMALLEST_PRODUCT:
        return NotImplemented
    dtype = compute_dtype(x)
    if dtype == torch.float32:
        return _Linear(relu)(x, weight, bias)
    infers_in_bfloat16 = dtype == torch.bfloat16 and not needs_grad(x, weight, bias)
    if infers_in_bfloat16 and weight.dtype == torch.float32 and supports_bfloat16(x, weight, bias):
        y = bfloat16_product(x.reshape(-1, x.shape[-1]), weight, bias, relu)
        return y.view(*x.shape[:-1], -1)
    return NotImplemented


def hidden_layer(
    x: Tensor,
    layer: Linear,
    activation: Callable[[Tensor], Tensor] = F.relu,
    dropout: Dropout | None = None,
) -> Tensor:
    is_relu = activation is F.relu or can_bypass(activation, nn.ReLU)
    if not is_relu or not can_bypass(layer, Linear):
        return NotImplemented
    if dropout is not None and not can_bypass(dropout, Dropout):
        return NotImplemented
    if dropout is not None and dropout.training and dropout.p:
        # In this order, autograd keeps one tensor of floats rather than three.
        return dropout(layer(x)).relu_()
    return linear(x, layer.weight, layer.bias, relu=True)


def relu_gradient(grad: Tensor, output: Tensor) -> Tensor:
    """The gradient of ReLU's input, from that of its `output`."""
    masked = empty(output, *output.shape)
    return torch.ops.aten.threshold_backward(grad, output, 0, grad_input=masked)


class _Linear(Kernel):
    def __init__(self, relu: bool) -> None:
        self.relu = self.saves_output = relu

    def plain(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = F.linear(x, weight, bias)
        return y.relu() if self.relu else y

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = product(x.reshape(-1, x.shape[-1]), second_factor(weight), bias, relu=self.relu)
        return y.view(*x.shape[:-1], -1)

    def backward(
        self, grad: Tensor, wanted: Sequence[bool], output: Tensor, *tensors: Tensor
    ) -> Gradients:
        x, weight, _ = tensors
        for_x, for_weight, for_bias = wanted
        if self.relu:
            grad = relu_gradient(grad, output)
        grad = grad.reshape(-1, weight.shape[0])
        return (
            product(grad, weight).view(x.shape).detach() if for_x else None,
            product(grad.T, x.reshape(len(grad), -1)) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )
