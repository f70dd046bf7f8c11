"""No rank commits, or trains on from, weights that have stopped being finite."""

from collections.abc import Callable

import torch

from ..cluster.group import Group
from ..cluster.run import Run
from ..core import layouts
from ..core.errors import NotFiniteError, ResumeError
from ..core.manifest import Manifest
from ..core.units import some
from ..state import finite
from .parts import Job, Part, Start, with_state


class WeightCheck(Part):
    """All ranks call each method."""

    def __init__(self, run: Run, group: Group, job: Job) -> None:
        self._run, self._group = run, group
        self._modules, self._optimizers = lambda: job.modules().values(), lambda: job.optimizers().values()
        self.baseline = finite.Baseline([], [])

    def before_loading(self) -> None:
        self.baseline = finite.Baseline(self._modules(), [])

    def describe(self, draft: Manifest, name: str) -> Manifest:
        return with_state(draft, {layouts.FINITE: True})

    def load(self, start: Start) -> None:
        self.before_training(start.manifest)

    def before_training(self, loaded: Manifest | bool) -> None:
        """What is not finite now may stay so, unless it was loaded from a checkpoint that was never checked."""
        if loaded is True or (loaded and layouts.FINITE not in loaded.state):
            found = self.baseline.compare(self._modules(), self._optimizers(), lambda values: None)()
            if found := self._group.agree("check the loaded weights", found[:3], lambda each: max(each, key=len)):
                raise ResumeError(
                    f"The checkpoint that was loaded holds weights that are not finite: {some(found)}. Start a new run "
                    "from an earlier one; `ray-ckpt ls` shows them."
                )
        self.baseline = finite.Baseline(self._modules(), self._optimizers())

    def of_a_save(self, copy_of: Callable[[torch.Tensor], torch.Tensor | None]) -> Callable[[], list[str]]:
        """During its pause. The result is for the background, and names the weights that are not finite."""
        with self._group.together():
            return self.baseline.compare(self._modules(), self._optimizers(), copy_of)

    def require(self, step: int, parent: str | None, names: list[list[str]]) -> None:
        """On rank 0. A fault of the hardware does not come again, so one retry is worth its time."""
        if found := sorted({name for each in names for name in each}):
            run = self._run
            run.host.retry_once(f"not finite after {parent} in stage {run.stage}", run.claim.attempt)
            raise NotFiniteError(
                f"Step {step} was not committed: {some(found, 3)} has stopped being finite. The earlier checkpoints "
                "stay. Ray retries once from the newest; if that fails too, lower the learning rate or look at the "
                "data, and submit the job again."
            )

    def require_of_a_snapshot(self, step: int, parent: str | None, names: list[list[str]]) -> None:
        """As `require`. Training goes on, and its next checkpoint is refused."""
        if found := sorted({name for each in names for name in each}):
            raise NotFiniteError(f"{some(found, 3)} has stopped being finite.")
