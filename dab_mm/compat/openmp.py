"""conda-forge's OpenCV lets OpenMP shrink its teams under load, which oneDNN does not expect."""

import ctypes

import cv2  # noqa: F401  (it changes the setting when it is first imported)
import torch


def keep_teams_whole() -> None:
    """With fewer threads than it planned for, oneDNN leaves outputs unwritten, or hangs."""
    if omp_set_dynamic := getattr(ctypes.CDLL(torch._C.__file__), "omp_set_dynamic", None):
        omp_set_dynamic(0)
