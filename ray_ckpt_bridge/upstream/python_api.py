"""All that this package knows of the interpreter's internals."""

import concurrent.futures.thread  # noqa: F401
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache


@cache
def before_threads_stop(hook: Callable[[], None]) -> None:
    """At exit, while thread pools still take work. They refuse it by the time that `atexit` calls anything.

    Hooks run last to first, and the pools register theirs on import.
    """
    with suppress(RuntimeError):  # the exit has begun
        threading._register_atexit(hook)  # type: ignore[attr-defined]
