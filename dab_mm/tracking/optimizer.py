"""The optimiser of TransCenter's last stage."""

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
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    max_norms = self.clip * _unit_norms(weight).clamp(min=_MIN_WEIGHT_NORM)
                    weight.grad *= (max_norms / _unit_norms(weight.grad)).clamp(max=1)


def _unit_norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=(1, 2, 3) if x.dim() == 4 else 0, keepdim=True)
