"""The one layer that retries."""

import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from ...core.errors import BridgeError, StorageError
from ...core.log import logger
from ..backends.backend import Transient

T = TypeVar("T")

DEFAULT_TIMEOUT = 900.0
QUICK_TIMEOUT = 12.0  # with one last request that hangs, still under 30 s
_LOG_INTERVAL = 15.0

# The global generator belongs to training: one draw from it would change the weights.
jitter = random.Random()
_pause = threading.Event.wait


def socket_timeout_for(timeout: float) -> float:
    """How long one socket may stay silent before its request is retried, given the `Retrier`'s timeout."""
    return min(60.0, max(2.0, timeout / 2))


class Retrier:
    """Repeats a storage call through transient faults, for `timeout` seconds from its first failure.

    With `shared`, all calls count from the first failure of any, which bounds a whole sequence of them.
    """

    def __init__(self, timeout: float, on_retry: Callable[[], None] = lambda: None, *, shared: bool = False) -> None:
        self.timeout = timeout
        self._shared = shared
        self._first_failure: float | None = None
        self.on_retry = on_retry
        self._logged = -_LOG_INTERVAL

    def __call__(self, what: str, call: Callable[[], T], stop: threading.Event | None = None) -> T:
        """Run `call`. `what` completes "could not ..."; setting `stop` ends the retries early."""
        stop = stop or threading.Event()
        first_failure = self._first_failure
        delay = 0.05
        while not stop.is_set():
            try:
                return call()
            except Transient as fault:
                now = time.monotonic()
                first_failure = first_failure or now
                if self._shared:
                    self._first_failure = first_failure
                left = first_failure + self.timeout - now
                if left <= 0:
                    problem = f"Could not {what}, after trying for {now - first_failure:.0f} s: {fault}."
                    raise StorageError(problem, fault.remedy, "unreachable") from fault
                if now - first_failure > 1 and now - self._logged > _LOG_INTERVAL:
                    self._logged = now
                    logger.warning(f"Waiting for the store to {what} ({fault}); giving up in {left:.0f} s.")
                self.on_retry()
            _pause(stop, min(left, delay * jitter.uniform(0.5, 1)))
            delay = min(delay * 2, 5)
        raise BridgeError(f"Did not {what}: the transfer was given up.")
