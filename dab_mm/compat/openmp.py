"""PyTorch's OpenMP runtime, which differs from build to build."""

import ctypes

import cv2  # noqa: F401  (`keep_teams_whole` must come after its first import)
import torch

_RUNTIME = ctypes.CDLL(torch._C.__file__)
# The address of ``GOMP_parallel(function, argument, threads, flags)``, where there is one.
START_TEAM = ctypes.cast(getattr(_RUNTIME, "GOMP_parallel", 0), ctypes.c_void_p).value


def keep_teams_whole() -> None:
    """conda-forge's OpenCV lets OpenMP shrink its teams under load. With fewer threads than it
    planned for, oneDNN leaves outputs unwritten, or hangs.
    """
    if hasattr(_RUNTIME, "omp_set_dynamic"):
        _RUNTIME.omp_set_dynamic(0)


def work_alone() -> None:
    """Give this thread no team. With more threads than cores, every team sleeps at its barriers."""
    torch.get_num_threads()  # at a thread's first call, PyTorch sets the number itself
    if hasattr(_RUNTIME, "omp_set_num_threads"):
        _RUNTIME.omp_set_num_threads(1)
