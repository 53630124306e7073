"""Which implementation the deformable operators run on."""

import os
from enum import Enum
from functools import cache
from importlib.util import find_spec

import torch
from mmengine.logging import print_log
from torch import Tensor

from dab_mm.compat.torch_modes import is_recording_graph
from dab_mm.errors import InputError
from dab_mm.ops.cuda.mmcv_operators import has_cuda_operators

CHOICE = "DAB_MM_BACKEND"  # the environment variable


class Backend(Enum):
    NUMBA = "dab-mm's CPU kernel"
    TRITON = "dab-mm's Triton kernel"
    MMCV = "mmcv's CUDA operators"
    PYTORCH = "plain PyTorch"


def choose_backend(x: Tensor, *others: Tensor) -> Backend:
    if is_recording_graph() or not all(tensor.numel() for tensor in (x, *others)):
        return Backend.PYTORCH
    device = "cuda" if x.is_cuda else "cpu" if x.is_cpu else None
    return _announced(_chosen(available_backends(device, x.dtype)))


@cache
def available_backends(device: str | None, dtype: torch.dtype = torch.float32) -> list[Backend]:
    """The default first. Triton comes last because it has yet to pass its tests on a real GPU."""
    single = dtype != torch.float64
    interpreted = device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    usable = {
        Backend.NUMBA: device == "cpu" and single,
        Backend.MMCV: device == "cuda" and has_cuda_operators(),
        Backend.PYTORCH: True,
        Backend.TRITON: (device == "cuda" or interpreted) and single and find_spec("triton"),
    }
    return [backend for backend, can in usable.items() if can]


def _chosen(available: list[Backend]) -> Backend:
    name = os.environ.get(CHOICE) or available[0].name
    if (wanted := Backend.__members__.get(name.upper())) is None:
        names = ", ".join(Backend.__members__).lower()
        raise InputError(f"{CHOICE} must be one of {names}, not {name!r}")
    return wanted if wanted in available else available[0]


@cache
def _announced(backend: Backend) -> Backend:
    print_log(f"The deformable operators run on {backend.value}", "current")
    return backend


def describe_backends() -> str:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "none is present"
    cpu = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return (
        f"Deformable operators on the CPU ({cpu}): {_chosen(available_backends('cpu')).value}\n"
        f"Deformable operators on a GPU ({gpu}): {_chosen(available_backends('cuda')).value}"
    )
