"""The optimizers' settings as this job has built them, and the changes that all ranks apply after a resume."""

from ..cluster.group import Group
from ..core.log import logger
from ..core.manifest import Manifest
from ..core.units import some
from ..state import hyperparameters
from ..state.hyperparameters import Change, Settings
from .parts import Job, Part, Start, with_state


class OptimizerSettings(Part):
    def __init__(self, group: Group, job: Job) -> None:
        self._group = group
        self._optimizers, self._schedulers = lambda: job.optimizers().values(), lambda: job.schedulers().values()
        self._built: Settings | None = None
        self.have_changed = False

    def before_loading(self) -> None:
        """Only the first call counts."""
        if self._built is None:
            self._built = hyperparameters.as_built(self._optimizers(), self._schedulers())

    def describe(self, draft: Manifest, name: str) -> Manifest:
        return with_state(draft, {hyperparameters.KEY: self._built}) if self._built else draft

    def load(self, start: Start) -> None:
        self.apply_changes(start.manifest.state.get(hyperparameters.KEY, []))

    def apply_changes(self, first: Settings, now: Settings | None = None) -> None:
        """All ranks call it, once the optimizers are loaded. `first` is how the job that saved had built them."""
        now = now or self._built or []
        found = self._group.decide("compare the optimizers", lambda: hyperparameters.changes(first, now))
        changes = [Change(*each) for each in found]
        hyperparameters.apply([each for each in changes if each.is_in(now)], self._optimizers(), self._schedulers())
        self.have_changed = bool(changes)
        if changes and self._group.rank == 0:
            listing = some([*dict.fromkeys(map(str, changes))])
            logger.info(f"The optimizer's new settings apply from here on: {listing}.")
