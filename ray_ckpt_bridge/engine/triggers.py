"""Whether a save is due. Ranks see clocks, notices and uploads differently, so the first to ask answers for all."""

import time

from ..cluster.group import Group
from ..cluster.hosts.host import Notice
from ..cluster.ray import resizing
from ..cluster.run import Run
from ..core.log import logger
from ..state.step_probe import StepProbe
from .background import Background
from .snapshots import Snapshots

_ASK_EVERY = 0.5  # seconds, while no save is pending
_MAX_STRIDE = 32  # steps. If they suddenly slow down, a notice waits for at most so many.
_LONG_EVALUATION = 1.0  # seconds. After a shorter one, the end of the step is soon enough.


class Triggers:
    """All ranks call each method, and get the same answer."""

    def __init__(
        self,
        run: Run,
        group: Group,
        background: Background,
        save_every: float | None,
        snapshots: Snapshots | None = None,
    ) -> None:
        self._snapshots = snapshots
        self.wants_a_snapshot = False
        self._run, self._group, self._background, self._save_every = run, group, background, save_every
        self.is_urgent = False  # whether a notice or a resize waits for the next save
        self._is_resizing = False
        self._saved = self._asked = time.monotonic()
        self._calls = self._asked_at = self._ask_at = self._evaluations = 0
        self._warned_nodes: set[str] = set()
        self._evaluation_began, self._batches = 0.0, 0
        self._trained_weights: StepProbe | None = None  # as the evaluation found them

    def saved(self, *, last: bool) -> None:
        if self._is_resizing and not last:
            resizing.stand_by()
        self.is_urgent = self._is_resizing = self.wants_a_snapshot = False
        self._saved = time.monotonic()

    def due(self) -> bool:
        """Once in each step. It also reports a save that has ended; otherwise no rank waits for another."""
        self._calls += 1
        resizing.unsaved.set()
        if self._calls < self._ask_at and not self._background.pending:
            return self.is_urgent
        now = time.monotonic()
        step_time = (now - self._asked) / (self._calls - self._asked_at)
        proposal = (
            self._background.has_ended,
            self._save_every is not None and now - self._saved >= self._save_every,
            self._new_notice(),
            resizing.asked.is_set(),
            bool(self._snapshots and self._snapshots.is_due()),
            max(1, min(_MAX_STRIDE, int(_ASK_EVERY / max(step_time, 1e-6)))),
        )
        has_ended, overdue, notice, resize, snapshot, stride = self._group.first_answer(str(self._calls), proposal)
        self._asked, self._asked_at, self._ask_at = now, self._calls, self._calls + stride
        if notice:
            self._announce(Notice(*notice))
        if resize and self._group.rank == 0:
            self._run.events.emit("resize", "Ray is about to change the number of workers: saving now.")
        self._is_resizing |= resize
        self.is_urgent |= bool(notice) or resize
        if has_ended:
            self._background.finish()
        if self.is_urgent:  # its checkpoint would wait for the upload before it, which a snapshot does not
            self.wants_a_snapshot = bool(notice) and self._background.pending
        self.wants_a_snapshot |= snapshot and not self.is_urgent
        # A save by the clock that found the last one still pending would only make training wait.
        return self.is_urgent or (overdue and not self._background.pending)

    def evaluation_begins(self, weights: StepProbe) -> None:
        self._evaluation_began, self._batches, self._trained_weights = time.monotonic(), 0, weights
        self._evaluations += 1

    def is_due_in_the_evaluation(self) -> bool:
        if not self._trained_weights:
            return False
        self._batches += 1
        is_long = time.monotonic() - self._evaluation_began > _LONG_EVALUATION
        proposal = (is_long, self._new_notice() if is_long else None)
        is_long, notice = self._group.first_answer(f"{self._evaluations}/{self._batches}", proposal)
        if notice:
            self._announce(Notice(*notice))
            self.is_urgent = True
        if not (is_long and self.is_urgent):
            return False
        if self._group.agree("compare the weights", self._trained_weights.have_weights_moved(), any):
            self._trained_weights = None
            if self._group.rank == 0:
                logger.warning("The evaluation has put other weights into the model, so the save waits for its end.")
        return self._trained_weights is not None

    def _new_notice(self) -> Notice | None:
        notice = self._run.host.notice()
        return notice if notice and not self._warned_nodes.issuperset(notice.nodes) else None

    def _announce(self, notice: Notice) -> None:
        self._warned_nodes.update(notice.nodes)
        if self._snapshots:
            self._snapshots.drain(notice.nodes)
        if self._group.rank:
            return
        left = None if notice.deadline is None else notice.deadline - time.time()
        message = f"A node is being preempted{'' if left is None else f' in {left:.0f} s'}: saving now."
        self._run.events.emit("notice", message, warning=True)
        has_a_refuge = self._snapshots and self._snapshots.has_a_refuge
        if left is not None and (self._background.duration or 0) > left and not has_a_refuge:
            logger.warning(
                f"The last save took {self._background.duration:.0f} s, longer than the grace period of {left:.0f} s "
                "that is left, so this one may be lost. Raise RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S and the pod's "
                "terminationGracePeriodSeconds, or save more often."
            )
