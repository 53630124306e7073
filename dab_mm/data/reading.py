"""Sharing one parse of a file of labels between the parts of a run that need it."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from dab_mm.log import log

T = TypeVar("T")


class _Reading(NamedTuple):
    parses: dict[tuple, Any]
    messages: dict[str, int]  # with their levels


_reading: ContextVar[_Reading | None] = ContextVar("reading", default=None)


@contextmanager
def reading_once() -> Iterator[None]:
    """Within the block, a file of labels is parsed once, and each message about it is logged once.

    The outermost block frees the parses at its end, so leave it before workers are forked. It logs
    the messages then too, when a run's log file is open, and the warnings last.
    """
    if _reading.get() is not None:
        yield
        return
    reading = _Reading({}, {})
    token = _reading.set(reading)
    try:
        yield
    finally:
        _reading.reset(token)
        for message, level in sorted(reading.messages.items(), key=lambda item: item[1]):
            log(message, level)


def shared_parse(parse: Callable[..., T]) -> Callable[..., T]:
    """Makes `parse` follow `reading_once`. Its callers must not change what it returns."""

    @wraps(parse)
    def parse_once(path: Path, *more: Hashable) -> T:
        if (reading := _reading.get()) is None:
            return parse(path, *more)
        status = path.stat()
        key = parse, path.resolve(), more, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if key not in reading.parses:
            reading.parses[key] = parse(path, *more)
        return reading.parses[key]

    return parse_once


def log_once(message: str, level: int = logging.INFO) -> None:
    if (reading := _reading.get()) is None:
        log(message, level)
    else:
        reading.messages[message] = level


def log_counts(source: object, total: int, things: str, fates: Mapping[str, int]) -> None:
    """Say how many of the `things` in `source` met each fate, if any did."""
    if counts := [f"{count} {fate}" for fate, count in fates.items() if count]:
        log_once(f"{source}: of {total} {things}, {', '.join(counts)}", logging.WARNING)
