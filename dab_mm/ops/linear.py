"""Linear layers."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from dab_mm.ops.backends import operator


@operator
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """From `x` [..., I], `weight` [O, I] and `bias` [O] to [..., O].

    Under autocast the result may be in float32.
    """
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


@operator
def hidden_layer(
    x: Tensor,
    layer: nn.Module,
    activation: Callable[[Tensor], Tensor] = F.relu,
    dropout: nn.Module | None = None,
) -> Tensor:
    """A linear `layer` from `x` [..., I] to [..., O], its activation, and dropout."""
    x = activation(layer(x))
    return x if dropout is None else dropout(x)
