"""Keeping the garbage collector from searching PyTorch and MMDetection, at exit too."""

import atexit
import gc
import os
import sys
from functools import cache

from dab_mm.compat.on_import import when_imported


@cache
def freeze_stack(owns_process: bool) -> None:
    """Their modules live as long as a command does, and a search of them takes over a second.

    If they are still frozen at exit, Triton lists its objects as leaked. A process of our own
    hides that list, and any other gets its objects back.
    """
    when_imported("mmdet.datasets", gc.freeze)
    atexit.register(_hide_tritons_list if owns_process else gc.unfreeze)


def _hide_tritons_list() -> None:
    """Errors have been printed by now, and the exit handlers of the stack have run."""
    if "triton" in sys.modules:
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
