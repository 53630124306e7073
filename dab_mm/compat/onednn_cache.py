"""Old PyTorch's cache of oneDNN descriptions can outlive what they point to."""

import os

import torch


def forget_descriptions() -> None:
    """With oneDNN 3.1, a kernel that is built again from a kept description reads freed memory:
    after some thousand shapes, outputs are wrong or the process dies. oneDNN's own cache of kernels
    stays on. PyTorch reads the setting at its first convolution.
    """
    if torch.__version__ < (2, 5):  # type: ignore[operator]
        os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
