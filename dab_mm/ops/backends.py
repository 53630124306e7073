"""The one place where a faster form of an operator is chosen.

A back end is a module with functions that have the names and the arguments of operators. It needs
only those that it makes faster, and each may return `NotImplemented` for arguments that it doesn't
support. It is imported at its first use.
"""

import os
from collections.abc import Callable
from enum import Enum
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from logging import WARNING
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from mmengine.logging import print_log
from torch import Tensor

from dab_mm.compat.mmcv_ext import has_cuda_operators
from dab_mm.compat.torch_modes import is_intercepted, is_ordinary
from dab_mm.errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])

CHOICE = "DAB_MM_BACKEND"  # the environment variable

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_ON_X86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
HAS_BFLOAT16 = _HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class Backend(Enum):
    NUMBA = "dab-mm's CPU kernel"
    TRITON = "dab-mm's Triton kernel"
    MMCV = "mmcv's CUDA operators"
    CUDNN = "plain PyTorch, beside a folded ResNet"
    PYTORCH = "plain PyTorch"


_MODULES = {
    Backend.NUMBA: "dab_mm.ops.cpu.operators",
    Backend.TRITON: "dab_mm.ops.cuda.triton_operators",
    Backend.MMCV: "dab_mm.ops.cuda.mmcv_operators",
    Backend.CUDNN: "dab_mm.ops.cuda.resnet",
}
_failed_kernels: set[Any] = set()
_reported: set[Backend] = set()  # those whose failure has been logged


class KernelError(RuntimeError):
    """A kernel can't be compiled here. Whoever catches this runs the plain form instead."""


def operator(plain: Function) -> Function:
    """Make an operator of a function in plain PyTorch, whose first argument is a tensor."""

    @wraps(plain)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if is_intercepted():
            return plain(*args, **kwargs)
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        faster = getattr(_load(choose_backend(*tensors)), plain.__name__, plain)
        try:
            result = faster(*args, **kwargs)
        except KernelError:
            result = NotImplemented
        return plain(*args, **kwargs) if result is NotImplemented else result

    return cast(Function, dispatch)


def choose_backend(*tensors: Tensor) -> Backend:
    """The back end for the first tensor's device and type."""
    if not tensors or not all(map(Tensor.numel, tensors)):
        return Backend.PYTORCH
    first = tensors[0]
    if first.is_cuda:
        return _chosen("cuda", first.dtype, os.environ.get(CHOICE))
    if torch.backends.mkldnn.enabled and all(is_ordinary(x) and x.is_cpu for x in tensors):
        return _chosen("cpu", first.dtype, os.environ.get(CHOICE))
    return Backend.PYTORCH


def available_backends(device: str, dtype: torch.dtype = torch.float32) -> list[Backend]:
    """The default comes first."""
    single = dtype != torch.float64
    interpreted = device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    usable = {
        Backend.NUMBA: device == "cpu" and single and _ON_X86 and _HAS_ONEDNN,
        Backend.MMCV: device == "cuda" and has_cuda_operators(),
        Backend.TRITON: (device == "cuda" or interpreted) and single and find_spec("triton"),
        Backend.CUDNN: device == "cuda" and single,
        Backend.PYTORCH: True,
    }
    return [backend for backend, is_usable in usable.items() if is_usable]


@cache
def _chosen(device: str, dtype: torch.dtype, name: str | None) -> Backend:
    available = available_backends(device, dtype)
    if name and _named(name) in available:
        available.insert(0, _named(name))
    return next(backend for backend in available if backend is Backend.PYTORCH or _load(backend))


def _named(name: str) -> Backend:
    if name.upper() not in Backend.__members__:
        names = ", ".join(Backend.__members__).lower()
        raise InputError(f"{CHOICE} must be one of {names}, not {name!r}")
    return Backend[name.upper()]


@cache
def _load(backend: Backend) -> ModuleType | None:
    if backend is Backend.PYTORCH:
        return None
    try:
        return import_module(_MODULES[backend])
    except Exception as error:  # the kernels rest on their compilers' internals
        _report_failure(backend, error)
        return None


def launcher(backend: Backend) -> Callable[[Function], Function]:
    """For ``launch(kernel, ...)``, which compiles at first use: its failures become `KernelError`.

    Only the kernel that failed is given up. The others carry on, since a checkpointed layer has to
    run in the backward pass as it did in the forward pass.
    """

    def decorate(launch: Function) -> Function:
        @wraps(launch)
        def guarded(kernel: Any, *args: Any, **kwargs: Any) -> None:
            if kernel in _failed_kernels:
                raise KernelError(kernel)
            try:
                launch(kernel, *args, **kwargs)
            except (MemoryError, torch.cuda.OutOfMemoryError):
                raise
            except Exception as error:
                _failed_kernels.add(kernel)
                _report_failure(backend, error)
                raise KernelError(kernel) from error

        return cast(Function, guarded)

    return decorate


def _report_failure(backend: Backend, error: Exception) -> None:
    if backend not in _reported:
        _reported.add(backend)
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        message = f"Plain PyTorch runs in place of {backend.value}, which failed with {cause}"
        print_log(message, "current", WARNING)


def log_deformable_backend(*tensors: Tensor) -> None:
    """Once for each back end."""
    if not is_intercepted() and all(tensor.numel() for tensor in tensors):
        _log_once(f"The deformable operators run on {choose_backend(*tensors).value}")


@cache
def _log_once(message: str) -> None:
    print_log(message, "current")


def describe_backends() -> str:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "none is present"
    cpu = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    on_cpu = _chosen("cpu", torch.float32, os.environ.get(CHOICE))
    on_gpu = _chosen("cuda", torch.float32, os.environ.get(CHOICE))
    return (
        f"Deformable operators on the CPU ({cpu}): {on_cpu.value}\n"
        f"Deformable operators on a GPU ({gpu}): {on_gpu.value}"
    )


@cache
def cpu_suits_bfloat16() -> bool:
    """Without oneDNN's support, a convolution takes a hundred times as long in it."""
    if not HAS_BFLOAT16:
        print_log("This CPU has no fast bfloat16, so the model runs in float32", "current", WARNING)
    return HAS_BFLOAT16
