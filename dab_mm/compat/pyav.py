"""PyAV, imported at its first use, and what differs between its releases."""

import warnings
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import av
else:
    # A collected generator asks for PyAV's errors, and Python 3.10 can't import in a finaliser.
    _import_once = cache(import_module)

    class _LazyPyAV:
        """Pictures don't need FFmpeg. Before Python 3.12, `LazyLoader` is unsafe in threads."""

        def __getattr__(self, name: str) -> Any:
            return getattr(_import_once("av"), name)

    av = _LazyPyAV()

__all__ = ["av", "lenient_metadata"]


def lenient_metadata() -> dict[str, Any]:
    """Older releases refuse a file whose tags are not UTF-8, unless they get this argument. Newer
    ones have dropped it.
    """
    return {"metadata_errors": "replace"} if "metadata_errors" in (av.open.__doc__ or "") else {}


# Newer releases warn of options that a URL had no use for, such as those for a redirect to HTTPS.
warnings.filterwarnings("ignore", "The demuxer did not use", module="dab_mm.data.stream")
