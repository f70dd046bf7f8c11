"""The internals of the interpreter, and what some of its builds lack."""

import concurrent.futures.thread  # noqa: F401
import ctypes
import errno
import fcntl
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache

# Linux's values. Conda's Python, which Ray's images have, is built without them and without `os.memfd_create`.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _F_ADD_SEALS, _F_SEAL_GROW = 1, 2, 1033, 4


@cache
def before_threads_stop(hook: Callable[[], None]) -> None:
    """Run `hook` at exit, while thread pools still accept work, which they no longer do in `atexit`.

    Hooks run last to first, and the pools register theirs on import.
    """
    with suppress(RuntimeError):  # the exit has begun
        threading._register_atexit(hook)  # type: ignore[attr-defined]


def memfd_create(name: str) -> int:
    """The descriptor of a new file in anonymous memory."""
    if not hasattr(libc := ctypes.CDLL(None, use_errno=True), "memfd_create"):
        raise OSError(errno.ENOSYS, "Files in memory need glibc 2.27 or newer")
    if (descriptor := libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor


def forbid_growth(descriptor: int) -> None:
    """Of a file from `memfd_create`."""
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_GROW)
