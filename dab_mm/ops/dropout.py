"""Dropout."""

import torch.nn.functional as F
from torch import Tensor, nn

from dab_mm.ops.backends import operator


@operator
def dropout(x: Tensor, probability: float) -> Tensor:
    """Zero each element of `x`, of any shape, with `probability`, and scale the others up."""
    return F.dropout(x, probability)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training and self.p else input
