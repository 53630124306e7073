"""Reading and writing beside the model, one step ahead of it or behind it."""

import sys
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

Item = TypeVar("Item")


def prefetch(items: Iterator[Item]) -> Generator[Item, None, None]:
    """`items`, each made on another thread while the one before it is in use."""
    with ThreadPoolExecutor(1, initializer=_work_alone) as reader:
        upcoming = reader.submit(next, items, None)
        while (item := upcoming.result()) is not None:
            upcoming = reader.submit(next, items, None)
            yield item


@contextmanager
def in_background(write: Callable[..., object]) -> Iterator[Callable[..., None]]:
    """A form of `write` that waits only for its previous call. Ctrl-C cuts no call short."""
    writer = ThreadPoolExecutor(1, initializer=_work_alone)
    last: Future = writer.submit(int)

    def submit(*arguments: Any) -> None:
        nonlocal last
        last.result()
        last = writer.submit(write, *arguments)

    try:
        with writer:
            yield submit
    finally:
        last.result()


def uninterrupted(step: Callable[[], object]) -> None:
    """Run `step` to its end. Ctrl-C takes effect afterwards."""
    with in_background(step) as start:
        start()


def _work_alone() -> None:
    if sys.modules.get("torch"):  # an exported model runs without it
        from dab_mm.compat.openmp import work_alone

        work_alone()
