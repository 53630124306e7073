"""Questions about PyTorch's mode whose spelling changed after version 2.1."""

import torch

_SINCE_2_4 = hasattr(torch, "get_autocast_dtype")


def cpu_autocast_dtype() -> torch.dtype | None:
    """The type that autocast computes in on the CPU, or None where it is off."""
    if _SINCE_2_4:
        return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None


def is_recording_graph() -> bool:
    """Whether the model is being traced, exported or compiled."""
    compiling = torch.compiler.is_compiling() if _SINCE_2_4 else torch._utils.is_compiling()
    return compiling or torch.jit.is_tracing()
