"""One attempt's part of the run's history: what happened, how far training came, and how long that took."""

import math
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ..core import names, scores
from ..core.errors import CoordinationError
from ..core.log import logger
from ..core.names import Claim
from ..core.secrets import credentials
from ..core.secrets.redaction import redacted
from ..store.installed import installed_versions
from ..store.records.journal import Event, Journal, event
from ..store.transfer.remote import Remote
from .hosts.host import Host

_OF_A_KIND = 200  # events that an attempt stores, of a kind that has no rule of its own
_LOSSES = 200  # each stored loss lies this fraction of the attempt's steps after the one before
_PEER_IS_GONE = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exited|DistNetworkError|ncclRemoteError"
)


class Recorder:
    """Rank 0 records all, and another rank only its error. No method waits for the store, except `end`.

    The time from the first step's start to the latest step's end is either `trained` or `paused`.
    """

    def __init__(self, host: Host) -> None:
        self._host, self._created = host, time.time()
        self._place: tuple[Remote, Claim] | None = None
        self._journal: Journal | None = None
        self._lock, self._counts = threading.RLock(), Counter[str]()
        self._step: int | None = None
        self._stage = self._first_step = self._next_loss = 0
        self._is_finite, self._counts_steps = True, False
        self._counted: float | None = None  # up to when; None before a stage's first step
        self._stepped: float | None = None  # the same, as a Unix time
        self._trained = self._paused = 0.0
        self._pauses: dict[int, tuple[float, float]] = {}  # of the saves in flight: the pause so far, and `trained`
        self._lost_nodes: list[str] = []
        self._looked = -math.inf
        self._is_open = False
        self._error: str | None = None  # the latest that was recorded

    def begin(self, run: Remote, claim: Claim, nodes: list[list[str]]) -> None:
        """`nodes` has each rank's node and its id."""
        self._place, self._is_open = (run, claim), True
        if self._host.rank == 0:
            self._journal = Journal(run, str(claim), self._latest)
            self._journal.add(
                "start",
                began=self._created,
                workers=self._host.size,
                nodes=[*dict.fromkeys(name for name, _ in nodes)],
                node_ids=[*dict.fromkeys(each for _, each in nodes if each)],
                versions=installed_versions(),
            )
            self._journal.writes.start()

    def add(self, kind: str, step: int | None, facts: dict[str, Any]) -> None:
        try:
            if self._journal:
                self._add(self._journal, kind, step, facts)
        except Exception as error:
            logger.warning(f"The run's history lacks an event, {kind}. {type(error).__name__}: {error}")

    def _add(self, journal: Journal, kind: str, step: int | None, facts: dict[str, Any]) -> None:
        with self._lock:
            self._counts[kind] += 1
            if kind in ("saving", "saved", "snapshot") and step is not None:
                facts = self._count_a_pause(kind, step, facts)
            if kind in ("saving", "snapshot", "retry") or (kind != "saved" and self._counts[kind] > _OF_A_KIND):
                return
            facts = {key: as_text(each) if isinstance(each, str) else each for key, each in facts.items()}
            journal.add(kind, **{**credentials.cleaned(facts), "step": step})
        journal.writes.soon()

    def _count_a_pause(self, kind: str, step: int, facts: dict[str, Any]) -> dict[str, Any]:
        """`saving` comes as training goes on again. The save's own event comes later, and may add a wait to it."""
        counted, trained = self._pauses.pop(step, (0.0, None))
        paused = facts.get("paused", 0.0)
        if kind == "saving":
            counted = 0.0
        self._advance(step if kind == "saving" else None)
        moved = min(max(0.0, paused - counted), self._trained)
        self._trained, self._paused = self._trained - moved, self._paused + moved
        if kind == "saving":
            self._pauses = dict([*self._pauses.items(), (step, (paused, self._trained))][-4:])
        return {**facts, "trained": trained}

    # The steps.

    def stage_begins(self, stage: int) -> None:
        with self._lock:
            self._step = self._counted = self._stepped = self._error = None
            self._stage, self._trained, self._paused, self._is_open = stage, 0.0, 0.0, True
            if self._journal:
                self._journal.add("stage", stage=stage)
                self._journal.writes.start()

    def step_begins(self, step: int, *, anew: bool = False) -> None:
        """`step` is how many have ended. Only a stage's first call counts, or one that says that it begins `anew`."""
        if self._counted is None or anew:
            with self._lock:
                self._step = self._first_step = self._next_loss = step
                self._counted, self._stepped = time.monotonic(), time.time()
                if self._journal:
                    self._journal.add("training", step=step)
                    self._journal.writes.soon()

    def step_ended(self, step: int | None) -> None:
        """None from a loop that does not say which step it was."""
        self._counts_steps = step is not None
        self._advance(step)

    def _advance(self, step: int | None) -> None:
        with self._lock:
            self._step = self._step if step is None else step
            if self._counted is not None:
                now = time.monotonic()
                self._trained, self._counted, self._stepped = self._trained + now - self._counted, now, time.time()

    def see_loss(self, step: int, loss: Any, metric: str = "loss", *, times: int = 1) -> None:
        """A tensor is read only if its step is stored: each at first, and then ever fewer."""
        is_due = step >= self._next_loss
        if not (self._journal and (is_due or isinstance(loss, float))):
            return
        try:
            value = times * float(loss.detach() if hasattr(loss, "detach") else loss)
        except (TypeError, ValueError, RuntimeError):
            return
        if is_due or (self._is_finite and not math.isfinite(value) and self._counts["not finite"] < _OF_A_KIND):
            self._counts["not finite"] += not is_due
            self._is_finite = math.isfinite(value)
            self._next_loss = step + 1 + (step - self._first_step) // _LOSSES
            self._journal.add("loss", step=step, value=value, metric=metric, trained=self._trained)

    def see_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._advance(step)
        if name := scores.name_of_the_loss(metrics):
            self.see_loss(step, metrics[name], as_text(name))

    def stage_ends(self) -> None:
        if self._journal:
            self._journal.add("stage_end", **self._progress())
        with self._lock:
            self._counted = None
        if not self._host.announces_its_end:
            self.end(None)

    def _progress(self) -> dict[str, Any]:
        with self._lock:
            times = {"stepped": self._stepped, "trained": self._trained, "all_paused": self._paused}
            place = {"stage": self._stage, "step": self._step, "counts_steps": self._counts_steps or None}
            return {**place, **times, "snapshots": self._counts["snapshot"] or None}

    def _latest(self) -> list[Event]:
        """In the journal's thread. Ray may take some time to see that a node of the attempt before is gone."""
        is_restart = self._place and self._place[1].attempt > 1
        if is_restart and self._looked + 5 < time.time() < self._created + 120:
            self._looked, self._lost_nodes = time.time(), self._host.lost_nodes()
        lost = [event("lost_nodes", node_ids=self._lost_nodes)] if self._lost_nodes else []
        return [*lost, event("progress", **self._progress())]

    # The end.

    def end(self, error: BaseException | None, meanwhile: Callable[[], None] = lambda: None) -> None:
        """The error is on its way to the store before `meanwhile` is called, as a kill may follow it at any time."""
        failure = described(error) if error and not (isinstance(error, SystemExit) and not error.code) else {}
        is_news = self._is_open or failure.get("error") not in (None, self._error)
        journal = self._journal or (self._of_another_rank(bool(failure["echo"])) if failure else None)
        if journal and is_news:
            journal.add("end", **self._progress(), rank=self._host.rank, **failure)
            journal.writes.soon()
        self._is_open, self._error = False, failure.get("error", self._error)
        try:
            meanwhile()
        finally:
            if journal and is_news:
                journal.writes.stop()

    def process_ends(self, error: BaseException) -> None:
        """Ray also ends a worker in the midst of training, so only a script's own exit says how the attempt ended."""
        if self._is_open and not self._host.goes_on:
            self.end(error)

    def _of_another_rank(self, is_an_echo: bool) -> Journal | None:
        """Rank 0 may be dead, or may hang. However many ranks fail, they share two objects."""
        if not self._place or (is_an_echo and self._host.rank != self._host.size - 1):
            return None
        return Journal(self._place[0], f"{self._place[1]}-{'witness' if is_an_echo else 'error'}")


def described(error: BaseException) -> dict[str, Any]:
    """An echo is what a rank raises because another has failed or died."""
    text = type(error).__name__
    with suppress(Exception):
        text = as_text(f"{text}: {error}".removesuffix(": "))
    return {"error": text, "echo": isinstance(error, CoordinationError) or bool(_PEER_IS_GONE.search(text)) or None}


def as_text(text: str) -> str:
    """Short, and without credentials."""
    if names.parse(text):
        return text
    return redacted(credentials.cut_from(text, dict(os.environ), limit=4000))[:1000]
