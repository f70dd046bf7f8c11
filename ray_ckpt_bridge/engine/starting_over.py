"""Refuse a save below the run's newest step. It would become the newest, and retention would delete the others."""

from datetime import datetime, timezone
from functools import cache

from ..cluster.group import Group
from ..cluster.run import Run, passed_over
from ..core import layouts, names
from ..core.errors import ResumeError
from ..store.catalog import StoredCheckpoint
from ..store.checkpoints import CheckpointStore
from .parts import Job


class LowestStep:
    """The lowest step that a job may save. All ranks call each method."""

    def __init__(self, run: Run, group: Group, job: Job) -> None:
        self._run, self._group, self._remedy, layout = run, group, job.how_to_resume, job.manifest.layout
        self._counts_plain = layout == layouts.LOOP or layout in layouts.LIGHTNING
        self._step: int | None = None

    def resumed(self) -> None:
        self._step = 0

    def require(self, step: int) -> None:
        if self._step is None:
            self._step = self._group.decide("look for checkpoints", self._find)
        if step < self._step:
            raise ResumeError(
                f"This job would save step {step}, though {self._run.uri} has a checkpoint of step "
                f"{self._step}. The new saves would take its place. To resume, {self._remedy}. To start over, use "
                "a new run name; to go back, use `ray-ckpt rollback`."
            )

    def _find(self) -> int:
        store, stage = self._run.store(self._group), self._run.stage
        newest: list[StoredCheckpoint] = []  # down to this stage's newest
        listed = self._run.host.listed(store)
        began = cache(lambda: _start_of_the_job(store))
        for found in store.newest_first():
            if not found.usable or found.uri in passed_over or found.step is None:
                continue
            if found.contents.stage < stage:
                break
            if found.plain and not (self._counts_plain and found.contents.created < began()):
                continue
            newest.append(found)
            # A script that asks Ray for its checkpoint cannot know of a commit that was never reported.
            if found.contents.stage == stage and (found.name in listed or not listed):
                break
        # A script that leaves out its finished stages goes on from the newest of all.
        return min(found.contents.step for found in (newest[0], newest[-1])) if newest else 0


def _start_of_the_job(store: CheckpointStore) -> datetime:
    """By the store's clock. What the function has reported by itself since then is no earlier run of this training."""
    marker = store.remote.walk("").get(names.RAY_MARKER)
    return (marker and marker.modified) or datetime.now(timezone.utc)
