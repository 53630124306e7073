"""When the CPU's fast path, of our kernels and oneDNN's, can take the work."""

from functools import cache
from logging import WARNING

import torch
from mmengine.logging import print_log
from torch import Tensor

from dab_mm.compat.onednn_cache import forget_descriptions
from dab_mm.compat.openmp import keep_teams_whole
from dab_mm.compat.torch_modes import cpu_autocast_dtype, is_recording_graph

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
HAS_BFLOAT16 = _HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported()
_ON_X86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_FAST_DTYPES = (
    (torch.float32, torch.bfloat16)[: 1 + HAS_BFLOAT16] if _HAS_ONEDNN and _ON_X86 else ()
)
keep_teams_whole()
forget_descriptions()


def fast_dtype(x: Tensor) -> torch.dtype | None:
    """The type in which the fast path would work on `x`, or None where plain PyTorch has to."""
    if not x.is_cpu or is_recording_graph() or not torch.backends.mkldnn.enabled:
        return None
    dtype = cpu_autocast_dtype() or x.dtype
    return dtype if dtype in _FAST_DTYPES and x.dtype in _FAST_DTYPES else None


@cache
def cpu_suits_bfloat16() -> bool:
    """Without oneDNN's support, a convolution takes a hundred times as long in it."""
    if not HAS_BFLOAT16:
        print_log("This CPU has no fast bfloat16, so the model runs in float32", "current", WARNING)
    return HAS_BFLOAT16


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
