"""Keeping MMDetection from importing large libraries that inference has no use for."""

import sys

from dab_mm.compat.on_import import when_imported

# If they are installed, it imports them for its text models, an optimiser and a metric.
_UNUSED = ("transformers", "sklearn")


def skip_optional_imports() -> None:
    """MMDetection takes them to be missing. Whatever is imported after it can still have them."""
    hidden = [name for name in _UNUSED if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]

    def reveal() -> None:
        for name in hidden:
            del sys.modules[name]

    when_imported("mmdet.models", reveal)
