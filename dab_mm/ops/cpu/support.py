"""The processors, types and modules that the faster forms support."""

import platform
from pathlib import Path

import torch
from torch import Tensor

from dab_mm.compat.torch_modes import autocast_dtype
from dab_mm.ops.backends import HAS_BFLOAT16

_DTYPES = (torch.float32, torch.bfloat16) if HAS_BFLOAT16 else (torch.float32,)


def is_amd() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    description = cpuinfo.read_text() if cpuinfo.exists() else platform.processor()
    return "AuthenticAMD" in description


# Our matrix product is faster than MKL's on AMD processors, and has been measured on no others.
# Winograd's convolution and the attention kernel rest on it.
USE_OWN_PRODUCT = is_amd()


def compute_dtype(x: Tensor) -> torch.dtype | None:
    """The type to compute on `x` in, which autocast may set, or None if that isn't supported."""
    dtype = autocast_dtype("cpu") or x.dtype
    return dtype if dtype in _DTYPES and x.dtype in _DTYPES else None
