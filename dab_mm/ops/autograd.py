"""How a back end's kernels join autograd, with derivatives of every order."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from dab_mm.compat.torch_modes import is_batch_of_gradients, is_intercepted
from dab_mm.ops.backends import KernelError

Gradients = Sequence[Tensor | None]


class Kernel:
    """A function of tensors, some of which may be None. A subclass defines three methods:

    - ``forward(*tensors)`` computes it, without autograd.
    - ``backward(grad, wanted, output, *tensors)`` returns a gradient for each tensor, or None where
      that isn't `wanted`. `output` is None unless the kernel `saves_output`.
    - ``plain(*tensors)`` computes it in plain PyTorch. This is differentiated in the place of
      `backward` when the backward pass is itself recorded, as for a gradient penalty, and when
      `backward` can't be compiled.
    """

    forward: Any
    backward: Any
    plain: Any
    saves_output = False

    def __call__(self, *tensors: Tensor | None) -> Tensor:
        return _Function.apply(self, *tensors) if needs_grad(*tensors) else self.forward(*tensors)


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, *tensors: Tensor | None) -> Tensor:
        output = kernel.forward(*tensors).detach()  # as a view, it could not be changed in place
        ctx.kernel = kernel
        ctx.save_for_backward(output if kernel.saves_output else None, *tensors)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        output, *tensors = ctx.saved_tensors
        wanted = ctx.needs_input_grad[1:]
        is_recorded = torch.is_grad_enabled()
        if not (is_recorded or is_intercepted() or is_batch_of_gradients(grad)):
            with suppress(KernelError):
                return None, *ctx.kernel.backward(grad, wanted, output, *tensors)
        return None, *_plain_gradients(ctx.kernel, grad, wanted, tensors, is_recorded)


def _plain_gradients(
    kernel: Kernel, grad: Tensor, wanted: Sequence[bool], tensors: list, create_graph: bool
) -> Gradients:
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # One tensor may be computed from another. Through a view, each gets its own share alone.
        inputs = [None if x is None else x.view_as(x) for x in tensors]
        output = kernel.plain(*inputs)
    variables: list = [x for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
    gradients = iter(torch.autograd.grad(output, variables, grad, create_graph=create_graph))
    return [next(gradients) if is_wanted else None for is_wanted in wanted]
