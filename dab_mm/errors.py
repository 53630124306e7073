"""The error that users can act on."""

from collections.abc import Iterable


class InputError(ValueError):
    """A file, a setting or the installation is at fault. The message says which, and why."""


def some_of(names: Iterable[object], limit: int = 4) -> str:
    """The first few of `names` and a count of the rest, for a message."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest
