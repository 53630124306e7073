"""Ending a command early: SIGTERM acts as Ctrl-C does."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Terminated(KeyboardInterrupt):
    """Whatever saves its work on Ctrl-C does so on SIGTERM too."""


def exit_status(interrupt: KeyboardInterrupt) -> int:
    """As shells report a process that the signal ended."""
    return 128 + (signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT)


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only it can handle signals
        yield
        return
    command_pid = os.getpid()

    def interrupt(*_: object) -> None:
        if os.getpid() != command_pid:  # a forked worker has nothing to save
            os._exit(128 + signal.SIGTERM)
        # `timeout` and schedulers signal the whole group, and may do so twice. Neither that, nor
        # PyTorch's error about the workers that it ended, may cut the saving short.
        signal.signal(signal.SIGTERM, lambda *_: None)
        if hasattr(signal, "SIGCHLD"):
            signal.signal(signal.SIGCHLD, lambda *_: None)
        raise Terminated

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
