"""Compiled kernels on disk, in the folder that Numba chooses.

Numba's own cache doesn't notice a change to a helper in another file, runs a damaged file's machine
code, and raises an error where it can't write. This one recompiles or goes on without the file.
"""

import pickle
import re
import sys
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from logging import WARNING
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from mmengine.logging import print_log
from numba.core.caching import FunctionCache, NullCache
from numba.core.serialize import dumps

_NUMBA_CODE = re.compile(rb"^(@kernel|@inlined|from numba|import numba)", re.MULTILINE)
_CHECKSUM_SIZE = sha256().digest_size


def hash_sources(folder: Path) -> bytes:
    """A hash of the files in `folder` that hold Numba code."""
    sources = [path.read_bytes() for path in sorted(folder.glob("*.py"))]
    return sha256(b"".join(filter(_NUMBA_CODE.search, sources))).digest()


_SOURCES_HASH = hash_sources(Path(__file__).parent)


def open_cache(function: Callable) -> Any:
    try:
        return _KernelCache(function)
    except (RuntimeError, OSError):  # Numba has found no folder that it can write to.
        _warn_once()
        return NullCache()


class _KernelCache(FunctionCache):
    """Each signature has a file of its own, so that processes share no index to race for.

    A file starts with a checksum of its content and of our sources. One that is stale, damaged or
    half written fails that check, and is replaced.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            stored = self._path(signature, context).read_bytes()
        except OSError:
            return None
        checksum, content = stored[:_CHECKSUM_SIZE], stored[_CHECKSUM_SIZE:]
        if checksum != _checksum(content):
            return None
        context.refresh()
        return self._impl.rebuild(context, pickle.loads(content))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not self._impl.check_cachable(compiled):
            return
        content = dumps(self._impl.reduce(compiled))
        path = self._path(signature, compiled.target_context)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_checksum(content) + content)
        except OSError:
            _warn_once()

    def _path(self, signature: Any, context: Any) -> Path:
        """The name covers what the machine code depends on, apart from our sources."""
        target = context.codegen().magic_tuple()
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        settings = numba.config.OPT, numba.config.BOUNDSCHECK, numba.config.LOOP_VECTORIZE
        key = sha256(repr((signature, target, versions, settings)).encode()).hexdigest()
        name = f"{self._py_func.__module__}.{self._py_func.__name__}"
        return Path(self.cache_path, f"{name}-{key[:24]}.nbc")


def _checksum(content: bytes) -> bytes:
    return sha256(_SOURCES_HASH + content).digest()


@cache
def _warn_once() -> None:
    message = (
        "The compiled CPU kernels can't be saved, so each run compiles them again. "
        "Set NUMBA_CACHE_DIR to a writable folder to keep them."
    )
    print_log(message, "current", WARNING)
