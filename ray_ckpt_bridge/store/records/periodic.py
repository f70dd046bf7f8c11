"""A thread that writes a record now and then, so that training never waits for it."""

import threading
import time
from collections.abc import Callable

from ...core.errors import StorageError
from ...core.log import logger

_SHORTEST, _LONGEST = 0.25, 15.0  # seconds between two writes
PATIENCE = 3.0  # seconds that the end of a job waits for the last write


class Periodic:
    """Calls `write` after a twentieth of its age, so a kill loses a small share of a short job too.

    A write that fails is not retried: the next one follows soon. Any thread may call each method.
    """

    def __init__(self, write: Callable[[], None], what: str) -> None:
        self._write, self._what, self._born = write, what, time.monotonic()
        self._changed = threading.Condition()
        self._asked = self._done = 0  # requests for a write, and how many of them a finished write has served
        self._is_repeating = self._has_thread = self._is_awaited = self._has_warned = False

    def start(self) -> None:
        self._is_repeating = True
        self.soon()

    def soon(self) -> int:
        with self._changed:
            self._asked += 1
            if not self._has_thread:
                threading.Thread(target=self._work, name="ray-ckpt-record", daemon=True).start()
                self._has_thread = True
            self._changed.notify_all()
            return self._asked

    def stop(self) -> None:
        """Write once more, and wait a little for that."""
        with self._changed:
            self._is_repeating, self._is_awaited = False, True
            request = self.soon()
            self._changed.wait_for(lambda: self._done >= request, PATIENCE)
            self._is_awaited = False

    def _work(self) -> None:
        while True:
            serving = self._asked
            try:
                self._write()
            except Exception as error:
                if not (self._has_warned or (isinstance(error, StorageError) and error.code == "unreachable")):
                    self._has_warned = True
                    logger.warning(f"Could not store {self._what}. Training goes on. {type(error).__name__}: {error}")
            with self._changed:
                self._done = serving
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._is_awaited and self._asked > self._done, _SHORTEST)
                period = min(_LONGEST, (time.monotonic() - self._born) / 20) if self._is_repeating else 0
                if not (self._changed.wait_for(lambda: self._asked > self._done, period) or self._is_repeating):
                    self._has_thread = False
                    return
