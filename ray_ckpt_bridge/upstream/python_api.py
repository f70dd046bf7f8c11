"""The internals of the interpreter."""

import concurrent.futures.thread  # noqa: F401
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache


@cache
def before_threads_stop(hook: Callable[[], None]) -> None:
    """Run `hook` at exit, while thread pools still accept work, which they no longer do in `atexit`.

    Hooks run last to first, and the pools register theirs on import.
    """
    with suppress(RuntimeError):  # the exit has begun
        threading._register_atexit(hook)  # type: ignore[attr-defined]
