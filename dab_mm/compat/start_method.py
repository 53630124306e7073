"""Since Python 3.14, a new worker on Linux is no longer a fork, and imports everything again."""

import multiprocessing
import sys


def fork_on_linux() -> None:
    """A stock tool's workers would import MMDetection without us, which fails on mmcv-lite."""
    if sys.platform == "linux" and not multiprocessing.get_start_method(allow_none=True):
        multiprocessing.set_start_method("fork")
