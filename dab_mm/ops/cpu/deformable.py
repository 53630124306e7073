"""The deformable convolution in parts: its samples are many times the size of its input."""

from collections.abc import Iterator, Sequence
from inspect import unwrap

import torch
from torch import Tensor

from dab_mm.ops import deformable
from dab_mm.ops.autograd import Gradients, Kernel
from dab_mm.ops.cpu import gather_kernel, support
from dab_mm.ops.cpu.memory import empty
from dab_mm.ops.cpu.products import product
from dab_mm.ops.cpu.recycling import float_zeros
from dab_mm.ops.gather import Sizes, level_table
from dab_mm.ops.linear import linear

_SAMPLES_AT_ONCE = 2**21  # 8 MB: they stay in the cache between the gather and the product
_GatherArguments = tuple[Tensor, Tensor, Tensor, Tensor, bool]


def project_samples(
    value: Tensor, sizes: Sizes, points: Tensor, mask: Tensor, matrix: Tensor, bias: Tensor | None
) -> Tensor:
    if value.shape[3] % gather_kernel.LANES:
        return NotImplemented
    convolve = _ConvInParts(sizes, level_table(sizes, value))
    points, mask = points.float().contiguous(), mask.float().contiguous()
    output = convolve(gather_kernel.readable(value), points, mask, matrix)
    return output if bias is None else output.add_(bias)


class _ConvInParts(Kernel):
    def __init__(self, sizes: Sizes, levels: Tensor) -> None:
        self.sizes, self.levels = sizes, levels

    def plain(self, value: Tensor, points: Tensor, mask: Tensor, matrix: Tensor) -> Tensor:
        return unwrap(deformable.project_samples)(value, self.sizes, points, mask, matrix, None)

    def forward(self, value: Tensor, points: Tensor, mask: Tensor, matrix: Tensor) -> Tensor:
        output = empty(mask, *mask.shape[:2], len(matrix))
        for image, rows, arguments in self._parts(value, points, mask, matrix):
            samples = gather_kernel.gather(*arguments).view(-1, matrix.shape[1])
            if support.USE_OWN_PRODUCT and support.compute_dtype(samples) == torch.float32:
                product(samples, matrix.T, out=output[image, rows])
            else:
                output[image, rows] = linear(samples, matrix)
        return output

    def backward(
        self, grad: Tensor, wanted: Sequence[bool], output: None, *tensors: Tensor
    ) -> Gradients:
        _, points, mask, matrix = tensors
        grad_value, grad_points, grad_mask, grad_matrix = (float_zeros(x, x.shape) for x in tensors)
        grad = grad.contiguous()
        for image, rows, arguments in self._parts(*tensors):
            samples = gather_kernel.gather(*arguments)
            _add_product(grad_matrix, grad[image, rows].T, samples.view(-1, matrix.shape[1]))
            grad_samples = linear(grad[image, rows], matrix.T).float().view_as(samples)
            of_points, of_mask = gather_kernel.gather_backward(
                *arguments, grad_samples, grad_value[image, None]
            )
            grad_points[image, rows] = of_points.view_as(points[image, rows])
            grad_mask[image, rows] = of_mask.view_as(mask[image, rows])
        return grad_value, grad_points, grad_mask, grad_matrix

    def _parts(
        self, value: Tensor, points: Tensor, mask: Tensor, matrix: Tensor
    ) -> Iterator[tuple[int, slice, _GatherArguments]]:
        """Each part's image, its outputs in that image, and the arguments of its gather."""
        batch, outputs = mask.shape[:2]
        step = max(1, _SAMPLES_AT_ONCE // matrix.shape[1])
        for image in range(batch):
            for start in range(0, outputs, step):
                rows = slice(start, start + step)
                its_points = points[image, rows].flatten(0, 1)[None]
                its_mask = mask[image, rows].flatten(0, 1)[None]
                yield image, rows, (value[image, None], self.levels, its_points, its_mask, False)


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if support.USE_OWN_PRODUCT:
        product(a, b, addend=total, out=total)
    else:
        total.addmm_(a, b)
