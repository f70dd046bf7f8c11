"""How ranks meet and agree: small JSON values through a key-value store, with a deadline on every wait."""

import json
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from ..core import errors
from ..core.errors import CoordinationError
from ..core.log import logger
from ..core.units import some

_GLANCE = 0.25  # seconds between looks at whether another rank has failed, or is still at work
_REMINDER = 60.0
_FAILED, _BEAT = "failed", "ray-ckpt/beat"


class KeyValue(Protocol):
    """The part of torch's `TCPStore` that is used here."""

    def set(self, key: str, value: bytes) -> None: ...
    def get(self, key: str) -> bytes: ...
    def add(self, key: str, amount: int) -> int: ...
    def check(self, keys: list[str]) -> bool: ...
    def compare_set(self, key: str, expected: str, desired: str) -> bytes: ...
    def delete_key(self, key: str) -> bool: ...


class Group:
    """One rank's end of a conversation in which every rank makes the same calls in the same order.

    The first failure ends the conversation: every wait then raises it, on every rank.
    """

    def __init__(
        self, store: KeyValue, name: str, rank: int, size: int, timeout: float, node: str = "", nap: float = 0.002
    ) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.origin = f"rank {rank} on {node}" if node else f"rank {rank}"
        self._store, self._prefix = store, f"ray-ckpt/{name}/"
        self._nap = max(nap, size * 50e-6)  # keeps the polls of all ranks together at a fixed rate
        self._lock = threading.Lock()
        self._round = 0
        self._pulsed = 0.0

    def scatter(self, purpose: str, value: Any, decide: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """Send a value to rank 0, whose `decide` turns all ranks' values into one answer for each."""
        self._round += 1
        with self.together():
            if self.rank:
                self._put(f"{self._round}/in/{self.rank}", [purpose, value])
                # Later than rank 0's deadline, as only rank 0 can tell who is missing.
                return self._take(f"{self._round}/out/{self.rank}", purpose, lambda: [0], self.timeout * 1.1 + 5)
            answers = decide([value, *(self._collect(rank, purpose) for rank in range(1, self.size))])
            for rank in range(1, self.size):
                self._put(f"{self._round}/out/{rank}", answers[rank])
            return answers[0]

    def agree(self, purpose: str, value: Any = None, decide: Callable[[list[Any]], Any] = lambda all: all[0]) -> Any:
        """As `scatter`, with one answer for all. With no `decide` it is rank 0's value, once all have come."""
        return self.scatter(purpose, value, lambda values: [decide(values)] * self.size)

    def first_answer(self, question: str, proposal: Any) -> Any:
        """Whatever the first rank to ask proposed. Waits for nobody; the last rank to ask clears it away."""
        key = f"{self._prefix}asked/{question}"
        answer = json.loads(self._call("compare_set", key, "", json.dumps(proposal)))
        if self._call("add", f"{key}/count", 1) == self.size:
            self._call("delete_key", key)
            self._call("delete_key", f"{key}/count")
        return answer

    def note(self, fact: str) -> None:
        self._put(f"noted/{fact}", True)

    def is_noted(self, fact: str) -> bool:
        return self._has(f"noted/{fact}")

    def pulse(self, *_: object) -> None:
        """Call often, from any thread, during long work: it holds off the others' deadlines, or raises their error."""
        if (now := time.monotonic()) - self._pulsed > _GLANCE:
            self._pulsed = now
            self._call("add", _BEAT, 1)
            self._raise_if_failed()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Let the other ranks raise whatever error leaves this block."""
        try:
            yield
        except Exception as error:
            self.fail(error)
            raise

    def fail(self, error: BaseException) -> None:
        with suppress(CoordinationError):
            self._call("compare_set", self._prefix + _FAILED, "", json.dumps(errors.encode(error, self.origin)))

    def _collect(self, rank: int, purpose: str) -> Any:
        def absent() -> list[int]:
            return [other for other in range(rank, self.size) if not self._has(f"{self._round}/in/{other}")]

        theirs, value = self._take(f"{self._round}/in/{rank}", purpose, absent, self.timeout)
        if theirs != purpose:
            raise CoordinationError(
                f"Rank 0 came to {purpose}, but rank {rank} came to {theirs}. All ranks must save, restore and "
                "export at the same points: look for code that runs on some ranks only."
            )
        return value

    def _take(self, key: str, purpose: str, absent: Callable[[], list[int]], timeout: float) -> Any:
        began = glanced = alive = reminded = time.monotonic()
        beats = None
        while not self._has(key):
            now = time.monotonic()
            if now - glanced > _GLANCE:
                glanced = now
                self._raise_if_failed()
                if beats != (beats := self._call("add", _BEAT, 0)):
                    alive = now
            if now - alive > timeout:
                raise CoordinationError(
                    f"Rank {some(absent())} did not come to {purpose}, and no rank made progress for "
                    f"{timeout:.0f} s. Look at that rank's log. If it was only slow, raise timeout= on the callback."
                )
            if now - reminded > _REMINDER and self.rank == 0:
                reminded = now
                logger.info(f"Waiting for rank {some(absent())} to {purpose}.")
            time.sleep(min(max(self._nap, 0.05), max(self._nap / 4, (now - began) / 20)))
        value = json.loads(zlib.decompress(self._call("get", self._prefix + key)))
        self._call("delete_key", self._prefix + key)
        if self.rank == 0:
            self.pulse()  # ranks that trickle in must not run out the clock of those that came first
        return value

    def _raise_if_failed(self) -> None:
        if self._has(_FAILED):
            raise errors.decode(json.loads(self._call("get", self._prefix + _FAILED)))

    def _has(self, key: str) -> bool:
        return self._call("check", [self._prefix + key])

    def _put(self, key: str, value: Any) -> None:
        self._call("set", self._prefix + key, zlib.compress(json.dumps(value).encode(), 1))

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            with self._lock:
                return getattr(self._store, method)(*arguments)
        except RuntimeError as error:
            raise CoordinationError(
                f"{self.origin.capitalize()} lost its connection to rank 0, whose process has probably died: "
                f"{str(error).splitlines()[0]}. Ray restarts the workers if FailureConfig(max_failures=) allows."
            ) from None
