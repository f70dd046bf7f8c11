"""The objects below `history/`: each writer's events, as gzipped lines of JSON.

A writer is `<claim>` (rank 0), `<claim>-error` (another rank that raised), `<claim>-witness` (the last rank, when it
lost a peer) or `job-<run id>` (Ray's controller). A reader ignores the events and fields that it does not know.
"""

import gzip
import json
import re
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ...core import names
from ...core.errors import DamagedCheckpointError
from ...core.log import logger
from ...core.manifest import MIB, plain
from ..backends.backend import join
from ..transfer.remote import Remote
from ..transfer.retry import Retrier
from .periodic import Periodic

Event = dict[str, Any]
_NAME = re.compile(r"([0-9a-z_-]+)\.(\d{6,18})\.jsonl\.gz", re.ASCII)
_PER_OBJECT = 256  # events, after which an object is never written again
_MAX_WAITING = 4096  # while the store is out of reach
_MAX_BYTES = 16 * MIB


class Journal:
    """`add` only appends to a list. `latest` gives events that each write replaces, such as the current step."""

    def __init__(self, run: Remote, writer: str, latest: Callable[[], list[Event]] = list) -> None:
        self._run, self._name, self._latest = Remote(run.backend, Retrier(0)), writer, latest
        self._events: list[Event] = []
        self._number, self._lock = 1, threading.Lock()
        self.writes = Periodic(self._write, "the run's history")

    def add(self, kind: str, /, **facts: Any) -> None:
        with self._lock:
            if len(self._events) >= _MAX_WAITING:
                del self._events[_MAX_WAITING // 2]  # the start and the end say the most
            self._events.append(event(kind, **facts))

    def _write(self) -> None:
        with self._lock:
            events = self._events[:]
        lines = "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in [*events, *self._latest()])
        self._run.write(join(names.HISTORY, f"{self._name}.{self._number:06d}.jsonl.gz"), gzip.compress(lines.encode()))
        if len(events) >= _PER_OBJECT:
            with self._lock:
                del self._events[: len(events)]
            self._number += 1


def event(kind: str, /, **facts: Any) -> Event:
    facts = {"time": time.time(), **{key: each for key, each in facts.items() if each is not None}}
    rounded = {key: round(each, 4) if type(each) is float and key != "value" else each for key, each in facts.items()}
    return {**plain(rounded), "event": kind}


def listed(run: Remote) -> dict[str, list[str]]:
    """Each writer's objects, oldest first."""
    found = defaultdict(list)
    for match in sorted(filter(None, map(_NAME.fullmatch, run.children(names.HISTORY))), key=lambda m: int(m[2])):
        found[match[1]].append(join(names.HISTORY, match[0]))
    return dict(found)


def read(run: Remote, objects: dict[str, list[str]], writers: Collection[str]) -> dict[str, list[Event]]:
    """These writers' events, in their order. A damaged object is left out, with a warning."""

    def load(key: str) -> list[Event]:
        try:
            return run.load(key, _MAX_BYTES, _parse) or []
        except DamagedCheckpointError:
            logger.warning(f"{run.uri(key)} is damaged, so a part of the run's history is missing.")
            return []

    keys = [key for writer in writers for key in objects.get(writer, ())]
    with ThreadPoolExecutor(8) as pool:
        loaded = dict(zip(keys, pool.map(load, keys), strict=True))
    return {writer: [each for key in objects.get(writer, ()) for each in loaded[key]] for writer in writers}


def _parse(data: bytes, where: str) -> list[Event]:
    with suppress(zlib.error, ValueError, RecursionError):
        text = (unzip := zlib.decompressobj(wbits=31)).decompress(data, _MAX_BYTES)
        events = [json.loads(line) for line in text.splitlines()]
        if unzip.eof and all(isinstance(each, dict) for each in events):
            return [each for each in map(_checked, events) if "event" in each and "time" in each]
    raise DamagedCheckpointError(where)


_TYPES: dict[str, Any] = {
    **dict.fromkeys(["event", "error", "outcome", "message", "checkpoint", "metric", "state"], str),
    **dict.fromkeys(["step", "stage", "workers", "size", "rank", "snapshots"], int),
    **dict.fromkeys(["time", "began", "trained", "paused", "all_paused", "uploading", "stepped"], int | float),
    **dict.fromkeys(["nodes", "node_ids"], list),
    "versions": dict,
}


def _checked(found: Event) -> Event:
    """A known field with a value that it cannot have counts as absent. Other fields are left for later releases."""

    def fits(kind: Any, value: Any) -> bool:
        if not isinstance(value, kind):
            return False
        if kind is list:
            return all(isinstance(each, str) for each in value)
        return isinstance(value, str | dict) or 0 <= value < (1 << 63 if kind is int else 1e11)

    return {key: value for key, value in found.items() if key not in _TYPES or fits(_TYPES[key], value)}
