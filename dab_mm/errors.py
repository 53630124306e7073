"""The error that users can act on."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class InputError(ValueError):
    """A file, a setting or the installation is at fault. The message says which, and why."""


def some_of(names: Iterable[object], limit: int = 4) -> str:
    """The first few of `names` and a count of the rest, for a message."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


@contextmanager
def collecting_errors() -> Iterator[Callable[[Callable], Any]]:
    """Gives a function that runs a step and notes its fault. The block ends with all of them."""
    faults: dict[str, None] = {}

    def check(step: Callable) -> Any:
        try:
            return step()
        except (InputError, OSError) as error:
            faults[str(error)] = None
            return None

    yield check
    if faults:
        raise InputError("\n".join(faults))


def require_score_threshold(score_thr: float | None) -> None:
    if score_thr is not None and not 0 <= score_thr <= 1:
        raise InputError(f"a score threshold must be between 0 and 1, not {score_thr}")


def not_finite(samples: Iterable[Any]) -> FloatingPointError:
    images = some_of(sample.get("img_path") or "an array" for sample in samples)
    return FloatingPointError(f"the model's outputs are not finite on the batch of {images}")


def no_size_to_change(source: object) -> InputError:
    return InputError(f"{source}: it resizes images to no set size, so a short side can't be set")
