"""How often to take a snapshot. Its cost is the time that the steps around it take beyond their usual time."""

from collections import deque
from statistics import median, median_low

SHARE = 0.008  # of training time, with a margin below the 1% that is promised
FIRST = 5.0  # seconds of training before the first, which gives the first measure
_LASTING = 0.5  # of the first one's cost, as it also pays for imports, connections and fresh memory
_USUAL_STEPS = 3  # that are needed to compare with
_SETTLED = 3  # snapshots


class Interval:
    """All times are seconds on one clock."""

    def __init__(self, fixed: float | None) -> None:
        self._fixed = fixed
        self._usual: deque[float] = deque(maxlen=33)  # the times of the latest steps that nothing else slowed
        self._costs: deque[float] = deque(maxlen=5)
        self._last_step: float | None = None
        self._last_save: float | None = None
        self._pause: float | None = None  # of the snapshot that is being measured
        self._excess = 0.0
        self._is_disturbed = False

    @property
    def seconds(self) -> float:
        if self._fixed or not self._costs:
            return self._fixed or FIRST
        lasting = _LASTING if len(self._costs) == 1 else 1
        return lasting * median_low(self._costs) / SHARE

    @property
    def is_settled(self) -> bool:
        return len(self._costs) >= (1 if self._fixed else _SETTLED)

    def is_due(self, now: float) -> bool:
        can_measure = self._pause is None and (len(self._usual) >= _USUAL_STEPS or self._is_disturbed)
        return (
            self._last_save is not None and now - self._last_save >= self.seconds and bool(self._fixed or can_measure)
        )

    def saved(self, now: float) -> None:
        """A checkpoint, which puts the next snapshot off."""
        self._last_save = now
        self.disturb()

    def disturb(self) -> None:
        """This step takes longer for another reason than a snapshot."""
        self._is_disturbed = True

    def began(self, now: float, pause: float) -> None:
        self._last_save, self._pause, self._excess = now, pause, 0.0

    def step_ended(self, now: float, *, is_running: bool, is_uploading: bool) -> None:
        """Those say whether a snapshot, and a checkpoint, are still at work in the background."""
        if self._last_step is None:
            self._last_save = now
        elif self._pause is not None:
            if self._usual and not self._is_disturbed:
                self._excess += now - self._last_step - median(self._usual)
            if not is_running:
                self._costs.append(max(self._pause, self._excess))
                self._pause = None
        elif not self._is_disturbed:
            self._usual.append(now - self._last_step)
        self._last_step, self._is_disturbed = now, is_uploading
