"""The optimiser of TransCenter's last stage."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from dab_mm.registry import OPTIMIZERS

_MIN_WEIGHT_NORM = 1e-3


@OPTIMIZERS.register_module()
class AdaptiveClipAdamW(torch.optim.AdamW):
    """AdamW that first limits each unit's gradient to `clip` times the norm of its weights.

    A unit is a convolution's filter, a linear layer's input column, or a whole vector.
    """

    def __init__(self, params: Any, clip: float = 0.01, **settings: Any) -> None:
        super().__init__(params, **settings)
        self.clip = clip
        self.register_step_pre_hook(lambda optimizer, *_: optimizer.clip_gradients())

    @torch.no_grad()
    def clip_gradients(self) -> None:
        # Weights of one shape are stacked, or a GPU would launch eight operators for each.
        by_shape = defaultdict(list)
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
        for weights in by_shape.values():
            grads = [weight.grad for weight in weights]
            stacked_grads = torch.stack(grads)
            max_norms = self.clip * _unit_norms(torch.stack(weights)).clamp(min=_MIN_WEIGHT_NORM)
            stacked_grads *= (max_norms / _unit_norms(stacked_grads)).clamp(max=1)
            torch._foreach_copy_(grads, stacked_grads.unbind())


def _unit_norms(stacked: Tensor) -> Tensor:
    if stacked.dim() == 1:  # of scalars
        return stacked.abs()
    axes = (2, 3, 4) if stacked.dim() == 5 else 1
    return torch.linalg.vector_norm(stacked, dim=axes, keepdim=True)
