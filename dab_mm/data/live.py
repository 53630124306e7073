"""Reading from a source that doesn't wait for us, or that may never answer.

It is read on a daemon thread, so a call that hangs holds up neither Ctrl-C nor the exit.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import closing
from itertools import islice
from threading import Condition, Event, Thread
from typing import TypeVar

from dab_mm.errors import InputError

TIMEOUT_SECONDS = 10.0
# A network delivers frames in bunches, of which a fast enough model should lose none.
_MAX_WAIT_SECONDS = 0.2
_MAX_WAITING = 16
_SECONDS_TO_CLOSE = 1

Item = TypeVar("Item")


def opened_in_time(open_source: Callable[[], Item], name: str) -> Item:
    opening = _in_daemon(open_source)
    if not wait([opening], TIMEOUT_SECONDS).done:
        raise InputError(f"{name}: can't be opened: no video came in {TIMEOUT_SECONDS:g} seconds")
    return opening.result()


def each_in_time(frames: Iterator[Item], name: str) -> Generator[Item, None, None]:
    """All of `frames`, unless one takes too long."""
    while True:
        reading = _in_daemon(lambda: next(frames, None))
        if not wait([reading], TIMEOUT_SECONDS).done:
            raise _stalled(name)
        if (frame := reading.result()) is None:
            return
        yield frame


def keeping_up(frames: Generator[Item, None, None], name: str) -> Generator[Item, None, None]:
    """`frames` without those that have waited too long. The first and the last always come."""
    waiting: deque[tuple[float, Item]] = deque(maxlen=_MAX_WAITING)
    changed, ended = Condition(), Event()

    def read() -> None:
        try:
            with closing(frames):
                for frame in frames:
                    if ended.is_set():
                        return
                    with changed:
                        waiting.append((time.monotonic(), frame))
                        changed.notify()
        finally:
            with changed:
                ended.set()
                changed.notify()

    def take() -> Item | None:
        with changed:
            if not changed.wait_for(lambda: waiting or ended.is_set(), TIMEOUT_SECONDS):
                raise _stalled(name)
            while len(waiting) > 1 and time.monotonic() - waiting[0][0] > _MAX_WAIT_SECONDS:
                waiting.popleft()
            return waiting.popleft()[1] if waiting else None

    first = list(islice(each_in_time(frames, name), 1))
    reading = _in_daemon(read)
    try:
        yield from first
        while (frame := take()) is not None:
            yield frame
        reading.result()  # raises what ended the frames
    finally:
        ended.set()
        wait([reading], _SECONDS_TO_CLOSE)


def stopwatch() -> Callable[[], float]:
    """A function that gives the seconds since its own first call."""
    start: float | None = None

    def seconds() -> float:
        nonlocal start
        now = time.monotonic()
        start = now if start is None else start
        return now - start

    return seconds


def _stalled(name: str) -> InputError:
    return InputError(f"{name}: stalled: no frame came in {TIMEOUT_SECONDS:g} seconds")


def _in_daemon(step: Callable[[], Item]) -> Future[Item]:
    """Python would wait at exit for the threads of an executor."""
    future: Future[Item] = Future()

    def run() -> None:
        try:
            future.set_result(step())
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
