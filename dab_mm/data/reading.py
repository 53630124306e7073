"""Sharing one parse of a file of labels between the parts of a run that need it."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

from mmengine.logging import print_log

T = TypeVar("T")

_remembered: ContextVar[dict[tuple, Any] | None] = ContextVar("remembered", default=None)


@contextmanager
def reading_once() -> Iterator[None]:
    """Within the block, a file of labels is parsed once, and each message about it is logged once.

    The outermost block frees the parses at its end, so leave it before workers are forked.
    """
    outer = _remembered.get()
    token = _remembered.set({} if outer is None else outer)
    try:
        yield
    finally:
        _remembered.reset(token)


def shared_parse(parse: Callable[[Path], T]) -> Callable[[Path], T]:
    """Makes `parse` follow `reading_once`. Its callers must not change what it returns."""

    @wraps(parse)
    def parse_once(path: Path) -> T:
        status = path.stat()
        version = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return _once((parse, path.resolve(), version), lambda: parse(path))

    return parse_once


def log_once(message: str, level: int = logging.INFO) -> None:
    _once((message,), lambda: print_log(message, "current", level))


def log_counts(source: object, total: int, things: str, fates: Mapping[str, int]) -> None:
    """Say how many of the `things` in `source` met each fate, if any did."""
    if counts := [f"{count} {fate}" for fate, count in fates.items() if count]:
        log_once(f"{source}: of {total} {things}, {', '.join(counts)}", logging.WARNING)


def _once(key: tuple, step: Callable[[], T]) -> T:
    remembered = _remembered.get()
    if remembered is None:
        return step()
    if key not in remembered:
        remembered[key] = step()
    return remembered[key]
