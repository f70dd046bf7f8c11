"""Whether a job is running under a run's name: a small object that the job rewrites periodically."""

import json
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from ...core import names
from ...core.errors import BridgeError, ConfigurationError
from ..transfer.remote import Remote
from ..transfer.retry import Retrier

PERIOD = 15.0
_MISSED = 4  # a job that has missed this many heartbeats counts as gone


class Heartbeat(NamedTuple):
    time: float
    state: str  # "running"; "idle" once training has returned, after which no heartbeat means "ended"; or "ended"

    @property
    def age(self) -> float:
        return time.time() - self.time

    @property
    def is_fresh(self) -> bool:
        return self.state != "ended" and self.age < _MISSED * PERIOD


class HeartbeatWriter:
    """Writes the heartbeat from a thread. A failed write is not retried: the next one follows soon."""

    def __init__(self, run: Remote) -> None:
        self._run, self._state = Remote(run.backend, Retrier(0)), "running"
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self.set("running")
        threading.Thread(target=self._write_periodically, name="ray-ckpt-heartbeat", daemon=True).start()

    def _write_periodically(self) -> None:
        while not self._stopped.wait(PERIOD):
            self.set(None)

    def set(self, state: str | None) -> None:
        with self._lock, suppress(BridgeError):
            if not self._stopped.is_set():
                self._state = state or self._state
                if state == "ended":
                    self.stop()
                self._run.write(names.HEARTBEAT, json.dumps(Heartbeat(time.time(), self._state)._asdict()).encode())

    def stop(self) -> None:
        self._stopped.set()


def read(run: Remote) -> Heartbeat | None:
    with suppress(ValueError, TypeError, KeyError):
        beat = json.loads(run.read(names.HEARTBEAT, 1000) or b"")
        return Heartbeat(float(beat["time"]), str(beat["state"]))
    return None


def refuse_if_live(run: Remote) -> None:
    """A job whose training has returned has most likely ended. Wait one period to see whether it writes again."""
    first = beat = read(run)
    deadline = time.monotonic() + PERIOD * 1.2
    while beat and beat == first and beat.state == "idle":
        if beat.age > PERIOD * 1.2 or time.monotonic() > deadline:
            return
        time.sleep(0.25)
        beat = read(run)
    if beat and beat.is_fresh:
        raise ConfigurationError(
            f"{run.uri()} looks live: a job gave a sign of life {max(0, beat.age):.0f} s ago. Stop it and wait a "
            "minute, or go ahead regardless with --force, or force=True."
        )
