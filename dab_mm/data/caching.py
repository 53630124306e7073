"""Where files are kept for later runs."""

import os
from pathlib import Path


def user_cache() -> Path:
    """Raises an `OSError` if there is none: a container's user may have no home."""
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dab_mm")
    except RuntimeError as error:
        raise OSError(error) from error
