"""PyTorch's OpenMP runtime, which differs from build to build."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import cv2  # noqa: F401  (`keep_teams_whole` must come after its first import)
import torch

_RUNTIME = ctypes.CDLL(torch._C.__file__)
_TeamWork = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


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


def in_parallel(work: Callable[[int], None], parts: int) -> None:
    """Call `work`, which should release the GIL, for each of `parts` on a thread of its own.

    Where possible these are PyTorch's threads. They spin between its operators, and would take the
    cores from a second pool.
    """
    if parts == 1:  # as in a data loader's worker, where OpenMP has not survived the fork
        work(0)
    elif hasattr(_RUNTIME, "GOMP_parallel"):
        _on_openmp_team(work, parts)
    else:
        with ThreadPoolExecutor(parts) as pool:
            list(pool.map(work, range(parts)))


def _on_openmp_team(work: Callable[[int], None], parts: int) -> None:
    waiting, errors = iter(range(parts)), []

    def take_parts(_: object) -> None:
        try:
            for part in waiting:
                work(part)
        except BaseException as error:  # ctypes would swallow it
            errors.append(error)

    _RUNTIME.GOMP_parallel(_TeamWork(take_parts), None, parts, 0)
    if errors:
        raise errors[0]
