"""The decorators that compile a function with Numba, and the processor that it is compiled for."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite.binding import get_host_cpu_features
from numba.core.registry import cpu_target
from numba.extending import register_jitable

from dab_mm.ops.cpu.jit_cache import open_cache

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set, and the kernels only run compiled")

# When one of these is switched off, LLVM switches off AVX-512 with it.
_AVX512_NEEDS = {"sse", "sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c"}
_AVX512_NEEDS |= {"avx512f", "avx512bw", "evex512"}


def usable_features(flags: str, host_flags: str) -> set[str]:
    """The features that code may use under LLVM's `flags`, such as "+avx2,-avx512f"."""
    enabled, disabled = _features(flags, "+"), _features(flags, "-")
    missing = enabled & _features(host_flags, "-")
    if missing:
        raise ImportError(f"Numba compiles for {', '.join(sorted(missing))}, which this CPU lacks")
    if disabled & _AVX512_NEEDS:
        disabled |= {feature for feature in enabled if feature.startswith("avx512")}
    return enabled - disabled


def _features(flags: str, sign: str) -> set[str]:
    return {flag[1:] for flag in flags.split(",") if flag.startswith(sign)}


# Numba's target is the host, unless NUMBA_CPU_NAME, NUMBA_CPU_FEATURES or NUMBA_ENABLE_AVX is set.
_, _, _TARGET_FLAGS = cpu_target.target_context.codegen().magic_tuple()
CPU_FEATURES = usable_features(_TARGET_FLAGS, get_host_cpu_features().flatten())

# These are the flags of `fastmath=True`, less those that assume no NaN or infinity, or approximate.
FASTMATH_FLAGS = ("contract", "reassoc", "nsz")
_OPTIONS: dict[str, Any] = dict(
    error_model="numpy", fastmath=set(FASTMATH_FLAGS), no_cfunc_wrapper=True
)

# A helper that only compiled code may call. It is inlined into its caller. It counts no references,
# so it must neither make nor return an array. On the bytecode of Python 3.14, Numba would leave
# atomic counts in the inner loops, and the threads would take up to ten times as long.
inlined = numba.njit(forceinline=True, no_cpython_wrapper=True, _nrt=False, **_OPTIONS)
# The same, but Python code may call it too, and then runs it uncompiled.
inlined_or_python = register_jitable(forceinline=True, _nrt=False, **_OPTIONS)


def kernel(function: Callable) -> Any:
    """Compile `function` at its first use, and keep the result on disk if that is possible."""
    dispatcher = numba.njit(nogil=True, _nrt=True, **_OPTIONS)(function)
    dispatcher._cache = open_cache(function)
    return dispatcher
