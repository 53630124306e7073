"""Messages to the user, from code that runs with MMDetection or without it."""

import logging
import sys
from functools import cache


def log(message: str, level: int = logging.INFO) -> None:
    """Write to mmengine's current log, such as a run's. Without mmengine, to standard error."""
    if sys.modules.get("mmengine"):
        from mmengine.logging import print_log

        print_log(message, "current", level)
    elif level >= logging.WARNING:
        _warn_once(message)
    else:
        print(message, file=sys.stderr)


@cache
def _warn_once(message: str) -> None:
    """As mmengine's logger does."""
    print(f"Warning: {message}", file=sys.stderr)
