"""What a run's logger shows on the screen. Its log file always gets everything."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm.contrib import DummyTqdmFile

Filter = Callable[[logging.LogRecord], bool]


def screen_handlers(logger: logging.Logger) -> list[logging.StreamHandler]:
    streams = [handler for handler in logger.handlers if isinstance(handler, logging.StreamHandler)]
    return [handler for handler in streams if not isinstance(handler, logging.FileHandler)]


def hide(logger: logging.Logger, start: re.Pattern) -> None:
    """Keep off the screen the messages that `start` so."""
    _add_filter(logger, lambda record: not start.match(record.getMessage()))


@contextmanager
def only_warnings(logger: logging.Logger) -> Iterator[None]:
    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    _add_filter(logger, is_warning)
    try:
        yield
    finally:
        for handler in screen_handlers(logger):
            handler.removeFilter(is_warning)


@contextmanager
def above_the_bar(handler: logging.StreamHandler) -> Iterator[None]:
    """Print messages without tearing a progress bar."""
    stream = handler.setStream(DummyTqdmFile(handler.stream))
    try:
        yield
    finally:
        handler.setStream(stream)


def _add_filter(logger: logging.Logger, is_shown: Filter) -> None:
    for handler in screen_handlers(logger):
        if handler.level > logging.DEBUG:  # at which everything is shown
            handler.addFilter(is_shown)
