"""Questions about PyTorch's state whose spelling is private, or changed after version 2.1."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as all_modules

_SINCE_2_4 = hasattr(torch, "get_autocast_dtype")
_ORDINARY_TYPES = (Tensor, nn.Parameter)


def autocast_dtype(device: Literal["cpu", "cuda"]) -> torch.dtype | None:
    """The type that autocast computes in, or None where it is off."""
    if _SINCE_2_4:
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    if device == "cuda":
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None


def is_recording_graph() -> bool:
    """Whether the model is being traced, exported or compiled."""
    compiling = torch.compiler.is_compiling() if _SINCE_2_4 else torch._utils.is_compiling()
    return compiling or torch.jit.is_tracing()


def is_in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Whether something needs to see each of PyTorch's operators: a graph's recorder, forward-mode
    AD, a transform of `torch.func`, or a dispatch mode such as `FlopCounterMode`.
    """
    return (
        is_recording_graph()
        or is_in_forward_ad()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
    )


def is_ordinary(tensor: Tensor) -> bool:
    """A subclass, such as a quantised weight, may give operators a meaning of its own."""
    return type(tensor) in _ORDINARY_TYPES


def is_batch_of_gradients(grad: Tensor) -> bool:
    """As with `is_grads_batched`, whose tensors have no storage of their own."""
    return not torch._C._has_storage(grad)


def is_hooked(module: nn.Module) -> bool:
    """Whether calling it runs more than its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
        or "forward" in vars(module)
    )
