"""glibc keeps freed memory that lies between blocks which are still in use."""

import ctypes
import platform


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
