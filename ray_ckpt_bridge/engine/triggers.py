"""What is due at the end of a step. Ranks see clocks, notices and uploads differently, so one answers for all."""

import time
from typing import NamedTuple

from ..cluster.group import Group
from ..cluster.hosts.host import Host, Notice
from ..cluster.ray import resizing
from ..core.log import logger
from .background import Background

_ASK_EVERY = 0.5  # seconds, while no save is pending
_MAX_STRIDE = 32
_LONG_EVALUATION = 1.0  # seconds. After a shorter one, the end of the step is soon enough.


class Due(NamedTuple):
    report: bool = False
    save: bool = False
    urgent: bool = False
    resize: bool = False


class Triggers:
    def __init__(self, worker: Host, group: Group, background: Background, save_every: float | None) -> None:
        self._worker, self._group, self._background, self._save_every = worker, group, background, save_every
        self._saved = self._asked = time.monotonic()
        self._calls = self._asked_at = self._ask_at = self._evaluations = 0
        self._warned_nodes: set[str] = set()
        self._evaluation, self._batches = 0.0, 0  # when it began, and how far it is

    def saved(self) -> None:
        self._saved = time.monotonic()

    def due(self) -> Due:
        """All ranks call it once in each step, and get the same answer. None waits for another."""
        self._calls += 1
        resizing.unsaved.set()
        if self._calls < self._ask_at and not self._background.pending:
            return Due()
        now = time.monotonic()
        step_time = (now - self._asked) / (self._calls - self._asked_at)
        proposal = (
            self._background.landed,
            self._save_every is not None and now - self._saved >= self._save_every,
            self._new_notice(),
            resizing.asked.is_set(),
            max(1, min(_MAX_STRIDE, int(_ASK_EVERY / max(step_time, 1e-6)))),
        )
        landed, overdue, agreed, resize, stride = self._group.first_answer(str(self._calls), proposal)
        self._asked, self._asked_at, self._ask_at = now, self._calls, self._calls + stride
        if agreed:
            self._announce(Notice(*agreed))
        if resize and self._group.rank == 0:
            logger.info("Ray is about to change the number of workers: saving now.")
        # A save by the clock that found the last one still in flight would only make training wait.
        urgent = bool(agreed) or resize
        return Due(landed, urgent or (overdue and (landed or not self._background.pending)), urgent, resize)

    def evaluation_begins(self) -> None:
        self._evaluation, self._batches = time.monotonic(), 0
        self._evaluations += 1

    def is_urgent_in_the_evaluation(self, was_urgent: bool) -> bool:
        """As `due`, after each of its batches."""
        self._batches += 1
        is_long = time.monotonic() - self._evaluation > _LONG_EVALUATION
        proposal = (is_long, self._new_notice() if is_long else None)
        is_long, agreed = self._group.first_answer(f"{self._evaluations}/{self._batches}", proposal)
        if agreed:
            self._announce(Notice(*agreed))
        return is_long and (was_urgent or bool(agreed))

    def _new_notice(self) -> Notice | None:
        notice = self._worker.notice()
        return notice if notice and not self._warned_nodes.issuperset(notice.nodes) else None

    def _announce(self, notice: Notice) -> None:
        self._warned_nodes.update(notice.nodes)
        if self._group.rank:
            return
        left = None if notice.deadline is None else notice.deadline - time.time()
        logger.warning(f"A node is being preempted{'' if left is None else f' in {left:.0f} s'}: saving now.")
        if left is not None and (self._background.duration or 0) > left:
            logger.warning(
                f"The last save took {self._background.duration:.0f} s, longer than the grace period of {left:.0f} s "
                "that is left, so this one may be lost. Raise RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S and the pod's "
                "terminationGracePeriodSeconds, or save more often."
            )
