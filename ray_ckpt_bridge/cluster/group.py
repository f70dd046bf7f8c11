"""How ranks meet and agree: small JSON values through a key-value store, with a deadline on every wait."""

import json
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ..core import errors
from ..core.errors import CoordinationError
from ..core.log import logger
from ..core.units import some
from ..upstream.tcpstore_api import KeyValue

_CHECK_INTERVAL = 0.25  # seconds between checks of whether another rank has failed, or is still at work
_REMINDER = 60.0
_POLLS = 4_000  # a second, at most, from all waiting ranks together
_FAILED, _MOVED, _ALIVE = "failed", "moved", "ray-ckpt/beat"
_KEYS_PER_CHECK = 64  # so that a check costs no more for a thousand ranks
_REQUEST = 1 << 15  # bytes of answers in one request, as the store takes quadratic time to parse it


class Group:
    """Collectives that never touch the process group. Every rank makes the same calls in the same order.

    The first failure ends the group: every wait then raises that error, on every rank.
    """

    def __init__(
        self,
        store: KeyValue,
        name: str,
        rank: int,
        size: int,
        timeout: float,
        node: str = "",
        poll_interval: float = 0.002,
    ) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.origin = f"rank {rank} on {node}" if node else f"rank {rank}"
        self._store, self._own, self._trial = store, f"ray-ckpt/{name}/", threading.local()
        self._poll_interval = max(poll_interval / 4, size / _POLLS if rank else size / _POLLS / 10)
        self._lock = threading.Lock()
        self._round = 0
        self._signalled = 0.0

    @property
    def _prefix(self) -> str:
        return self._own + getattr(self._trial, "prefix", "")

    @contextmanager
    def trial(self, name: str) -> Iterator[None]:
        """A failure within it ends only this block, on all ranks, and leaves the group usable. For one thread."""
        self._trial.prefix, before = f"{name}/", self._round
        try:
            with self.together():
                yield
        finally:
            self._trial.prefix, self._round = "", before

    def scatter(self, purpose: str, value: Any, decide: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """Send a value to rank 0, whose `decide` turns all ranks' values into one answer for each."""
        self._round += 1
        with self.together():
            if self.rank:
                return self._ask(purpose, value)
            answers = decide([value, *self._collect(purpose)])
            self._answer(answers)
            return answers[0]

    def agree(self, purpose: str, value: Any = None, decide: Callable[[list[Any]], Any] = lambda all: all[0]) -> Any:
        """As `scatter`, with one answer for all. With no `decide` it is rank 0's value, once all have come."""
        return self.scatter(purpose, value, lambda values: [decide(values)] * self.size)

    def decide(self, purpose: str, decision: Callable[[], Any]) -> Any:
        """What `decision` returns on rank 0, once all have come."""
        return self.agree(purpose, None, lambda _: decision())

    def first_answer(self, question: str, proposal: Any) -> Any:
        """Whatever the first rank to ask proposed. Waits for no rank to come; the last to ask clears it away."""
        key = f"{self._prefix}asked/{question}"
        answer = json.loads(self._call("compare_set", key, "", json.dumps(proposal)))
        if self._call("add", f"{key}/count", 1) == self.size:
            self._call("delete_key", key)
            self._call("delete_key", f"{key}/count")
        return answer

    def note(self, fact: str) -> None:
        self._call("set", f"{self._prefix}noted/{fact}", b"1")

    def is_noted(self, fact: str) -> bool:
        return self._has(f"noted/{fact}")

    def keep_alive(self, moved: int = 0) -> None:
        """Call often, from any thread, during long work. It restarts waiting ranks' timeouts, or raises their error."""
        if (now := time.monotonic()) - self._signalled > _CHECK_INTERVAL:
            self._signalled = now
            self._call("add", _ALIVE, 1)
            if moved:
                self._call("add", self._prefix + _MOVED, 1)
            self._raise_if_failed()

    def transfer_count(self) -> int:
        """A counter that grows while any rank transfers bytes."""
        return self._call("add", self._prefix + _MOVED, 0)

    def keep_alive_while_changing(self, observe: Callable[[], object], stop: threading.Event) -> None:
        """For long work that cannot call `keep_alive`: from a thread, do so whenever `observe` sees something new."""

        def watch() -> None:
            seen = None
            with suppress(errors.BridgeError):
                while not stop.wait(self.timeout / 5):
                    with suppress(OSError):
                        if seen != (seen := observe()):
                            self.keep_alive()

        threading.Thread(target=watch, name="ray-ckpt-keep-alive", daemon=True).start()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Let the other ranks raise whatever error leaves this block."""
        try:
            yield
        except Exception as error:
            self.fail(error)
            raise

    def fail(self, error: BaseException, *, trial: str | None = None) -> None:
        key = (f"{self._own}{trial}/" if trial else self._prefix) + _FAILED
        with suppress(CoordinationError):
            self._call("compare_set", key, "", json.dumps(errors.encode(error, self.origin)))

    def _ask(self, purpose: str, value: Any) -> Any:
        question, answer = self._key("in", self.rank), self._key("out", self.rank)
        self._call("set", question, _packed([purpose, value]))
        self._call("add", _ALIVE, 1)  # each arrival restarts the timeout of the ranks that came earlier
        # Later than rank 0's deadline, as only rank 0 can tell who is missing.
        self._wait([answer], purpose, lambda: [0], self.timeout * 1.1 + 5)
        packed = self._call("get", answer)
        self._call("delete_key", question)
        self._call("delete_key", answer)
        return _unpacked(packed)

    def _answer(self, answers: Sequence[Any]) -> None:
        batch: dict[str, bytes] = {}
        size = 0
        for rank in range(1, self.size):
            packed = batch[self._key("out", rank)] = _packed(answers[rank])
            size += len(packed)
            if size > _REQUEST or rank == self.size - 1:
                self._call("multi_set", [*batch], [*batch.values()])
                batch, size = {}, 0

    def _collect(self, purpose: str) -> list[Any]:
        """The other ranks' values."""
        keys = {rank: self._key("in", rank) for rank in range(1, self.size)}

        def absent() -> list[int]:
            return [rank for rank, key in keys.items() if not self._call("check", [key])]

        self._wait([*keys.values()], purpose, absent, self.timeout)
        asked = [_unpacked(packed) for packed in self._call("multi_get", [*keys.values()])]
        if others := [
            f"rank {rank} came to {theirs}" for rank, (theirs, _) in enumerate(asked, 1) if theirs != purpose
        ]:
            raise CoordinationError(
                f"Rank 0 came to {purpose}, but {some(others)}. All ranks must save, restore and export at the same "
                "points: look for code that runs on some ranks only."
            )
        return [value for _, value in asked]

    def _wait(self, keys: list[str], purpose: str, absent: Callable[[], list[int]], timeout: float) -> None:
        began = checked = alive = reminded = time.monotonic()
        signals = None
        while keys:
            if self._call("check", keys[:_KEYS_PER_CHECK]):
                keys = keys[_KEYS_PER_CHECK:]
                continue
            now = time.monotonic()
            if now - checked > max(_CHECK_INTERVAL, 10 * self._poll_interval):
                checked = now
                self._raise_if_failed()
                if signals != (signals := self._call("add", _ALIVE, 0)):
                    alive = now
            if now - alive > timeout:
                raise CoordinationError(
                    f"Rank {some(absent())} did not come to {purpose}, and no rank made progress for "
                    f"{timeout:.0f} s. Look at that rank's log. If it was only slow, raise timeout=."
                )
            if now - reminded > _REMINDER and self.rank == 0:
                reminded = now
                logger.info(f"Waiting for rank {some(absent())} to {purpose}.")
            time.sleep(max(self._poll_interval, min(0.05, (now - began) / 100)))

    def _raise_if_failed(self) -> None:
        for key in {self._own + _FAILED, self._prefix + _FAILED}:
            if self._call("check", [key]):
                raise errors.decode(json.loads(self._call("get", key)))

    def _has(self, key: str) -> bool:
        return self._call("check", [self._prefix + key])

    def _key(self, way: str, rank: int) -> str:
        return f"{self._prefix}{self._round}/{way}/{rank}"

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            with self._lock:
                return getattr(self._store, method)(*arguments)
        except RuntimeError as error:
            raise CoordinationError(
                f"{self.origin.capitalize()} lost its connection to rank 0, whose process has probably died: "
                f"{str(error).splitlines()[0]}. Ray restarts the workers if FailureConfig(max_failures=) allows."
            ) from None


def _packed(value: Any) -> bytes:
    return zlib.compress(json.dumps(value).encode(), 1)


def _unpacked(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))
