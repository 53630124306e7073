"""The gather on a pair of kernels, forward and backward, as both Numba and Triton provide."""

from collections.abc import Sequence
from inspect import unwrap
from typing import Any

from torch import Tensor

from dab_mm.ops.autograd import Gradients, Kernel
from dab_mm.ops.gather import Sizes, level_table, sum_samples
from dab_mm.ops.memory import float_zeros


def sum_samples_on(
    kernels: Any, value: Tensor, sizes: Sizes, points: Tensor, weights: Tensor, normalised: bool
) -> Tensor:
    """`sum_samples` on `kernels`, a module with `readable`, `gather` and `gather_backward`."""
    gather = _Gather(kernels, sizes, level_table(sizes, value), normalised)
    sums = gather(
        kernels.readable(value), points.float().contiguous(), weights.float().contiguous()
    )
    return sums[..., : value.shape[3]]  # `readable` may add channels


class _Gather(Kernel):
    def __init__(self, kernels: Any, sizes: Sizes, levels: Tensor, normalised: bool) -> None:
        self.kernels, self.sizes, self.levels, self.normalised = kernels, sizes, levels, normalised

    def plain(self, value: Tensor, points: Tensor, weights: Tensor) -> Tensor:
        return unwrap(sum_samples)(value, self.sizes, points, weights, self.normalised)

    def forward(self, value: Tensor, points: Tensor, weights: Tensor) -> Tensor:
        return self.kernels.gather(value, self.levels, points, weights, self.normalised)

    def backward(
        self, grad: Tensor, wanted: Sequence[bool], output: None, *tensors: Tensor
    ) -> Gradients:
        value, points, weights = tensors
        grad_value = float_zeros(value, value.shape)
        grad_points, grad_weights = self.kernels.gather_backward(
            value, self.levels, points, weights, self.normalised, grad.contiguous(), grad_value
        )
        return grad_value, grad_points, grad_weights
