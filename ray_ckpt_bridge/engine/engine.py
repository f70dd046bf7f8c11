"""The save and the resume, for any framework. docs/internals.md draws both."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..cluster import ending
from ..cluster.disks import fetch, ship
from ..cluster.disks.disk import Disk
from ..cluster.disks.write_out import write_out
from ..cluster.ray import resizing, shards
from ..cluster.run import Run, keeping_random_state
from ..core import layouts, scores
from ..core.errors import ConfigurationError, NotFiniteError
from ..core.log import logger
from ..core.manifest import Manifest
from ..core.units import Duration, human_size, seconds
from ..state import hyperparameters
from ..state.staging.stager import Stager
from ..state.step_probe import StepProbe
from ..store.catalog import StoredCheckpoint
from ..store.checkpoints import CheckpointStore
from ..store.selection.choice import Choice
from ..store.transfer.sender import Sender
from ..upstream import serialization_api
from . import kept_copies, origins
from .background import Background
from .optimizer_settings import OptimizerSettings
from .recommit import recommit
from .resume_check import ResumeCheck
from .sources import open_source
from .starting_over import Floor
from .triggers import Triggers
from .weight_check import WeightCheck


class Options(NamedTuple):
    background: bool
    save_every: float | None
    timeout: float
    on_divergence: str | None = "warn"  # None where no step can be seen
    staged: bool = True
    keep_every: int | None = None

    @classmethod
    def checked(
        cls,
        background: bool,
        save_every: Duration | None,
        timeout: Duration,
        on_divergence: str,
        staged: bool,
        keep_every: int | None,
    ) -> "Options":
        ending.watch()  # this may be the worker's first call, and its error is not worth a retry
        for name, value in (("background", background), ("staged", staged)):
            if not isinstance(value, bool):
                raise ConfigurationError(f"{name}={value!r:.100} is not understood. Pass True or False.")
        if keep_every is not None and not (str(keep_every).strip().isdecimal() and (keep_every := int(keep_every))):
            raise ConfigurationError(
                f"keep_every={keep_every!r:.100} is not a number of steps. Pass one, such as 5000."
            )
        if (reaction := str(on_divergence).strip().lower()) not in ("warn", "raise"):
            raise ConfigurationError(f'on_divergence={on_divergence!r:.100} is not understood. Pass "warn" or "raise".')
        # A bare number could be meant as steps, seconds or minutes.
        every = None if save_every is None else seconds(save_every, "save_every", bare_number=False)
        return cls(background, every, seconds(timeout, "timeout"), reaction, staged, keep_every)


class State(Protocol):
    """What a framework supplies. It writes and loads its own files, in the folders that the engine hands it."""

    job: Manifest  # what all of its saves have in common
    reader: str  # the layout by which its ranks read: `unknown` if any may read any shard
    how_to_resume: str  # for a job that would start over

    def notes(self) -> dict[str, Any]:
        """A few facts of this rank at a save, which it gets back as `Start.notes`."""

    def describe(self, name: str) -> Manifest:
        """The save that will be stored as `name`. Only rank 0's answer is stored, and its `best_step` stays on disk."""

    def judge(self, draft: Manifest, paths: Collection[str]) -> Manifest:
        """On rank 0, in the background: the manifest for these files, or an error if they are not enough."""

    def modules(self) -> list[Any]:
        """With their wrappers for distribution."""

    def optimizers(self) -> list[Any]: ...

    def schedulers(self) -> list[Any]: ...

    def size(self) -> int:
        """About how many bytes this rank writes."""

    def probe(self) -> StepProbe:
        """A probe of the weights and the optimizers as they are now."""

    def admit(self, saved: StoredCheckpoint) -> None:
        """On rank 0, before any download: raise if this job cannot go on from that checkpoint."""


@dataclass(frozen=True)
class Start:
    """A checkpoint that is verified and on every disk."""

    folder: Path
    checkpoint: StoredCheckpoint
    notes: dict[str, Any] | None  # this rank's, if as many ranks saved it
    source: CheckpointStore | None  # another run that it comes from

    @property
    def manifest(self) -> Manifest:
        return self.checkpoint.contents


class Engine:
    """One stage of training on one rank. All ranks call each method, from the training thread."""

    def __init__(
        self, run: Run, folder: Path, state: State, options: Options, *, keep: int | None, model_path: str = ""
    ) -> None:
        """`keep` is how many steps stay on each disk, and `model_path` where the model was loaded from."""
        if run.is_in_use:
            raise ConfigurationError(
                "A Checkpointer or a Trainer is still open, and a run has room for one at a time. Close the first, as "
                "leaving its `with` block does; or name all objects in one `state`."
            )
        ending.wait_for_saves()  # of a Checkpointer that was dropped, which may have had this folder
        run.timeout = options.timeout
        self.run, self._state, self._keep = run, state, keep
        self._in_background = options.background and run.host.reports_late
        with keeping_random_state():
            self.group = run.group()
            run.join(self.group)
            run.show_life("running")
            self.disk = Disk(self.group, folder, run.store(None).uri, run.stage, run.host.neighbours)
            self.background = Background(run, self.group, self.disk)
        self._triggers = Triggers(run.host, self.group, self.background, options.save_every)
        self.check = ResumeCheck(run, self.group, self.background, state.probe, raises=options.on_divergence == "raise")
        self.stager, self._sender = Stager(self._explain), Sender(in_subprocess=self._in_background)
        self._may_stage, self._has_explained = options.staged and self._in_background, False
        self._stages: bool | None = None  # whether this save does, once the ranks have agreed
        self.weights = WeightCheck(run, self.group, state.modules, state.optimizers)
        self.settings = OptimizerSettings(self.group, state.optimizers, state.schedulers)
        self._kept = kept_copies.KeptCopies(run, options.keep_every)
        self._floor, self._model_path = Floor(run, self.group, state.job.layout), model_path
        self._origin = origins.noted(None, None, model_path)
        self._records = options.on_divergence is not None
        self.parent: str | None = None  # the commit that the next one follows
        self.held: int | None = None  # a step whose folder stays for the user
        self.working_until = time.monotonic()  # a save's pause counts from here
        self._urgent = self._resizing = False
        self._before_the_evaluation: StepProbe | None = None
        self._ended = threading.Event()
        if self.disk.leads:
            self.group.pulse_while_changing(self.disk.newest_writes, self._ended)

    # The save: `writing`, with `staging` around the large writes, and then `store`.

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """An empty folder for this step, on every disk."""
        self.background.make_way()  # report the save before, or raise its error
        self.working_until, self._stages = time.monotonic(), None
        self.refuse_starting_over(step)
        self.stager.take()  # of a save that was never stored
        with self.group.together(), self.disk.writing(step, self._state.size) as folder:
            yield folder
            shards.save(self.run, folder)

    def store(self, step: int, *, last: bool = False) -> None:
        """Make a checkpoint of what the ranks have written, or staged, for this step."""
        run, disk, background = self.run, self.disk, self.background
        background.make_way()
        self.refuse_starting_over(step)
        run.progress += 1
        require_finite = self.weights.of_a_save(step, self.parent, self.stager.copy_of)
        staged = self.stager.take()
        notes, is_staged = self.group.scatter(f"store step {step}", [self._state.notes(), bool(staged)], _for_rank_0)
        name = run.host.next_name() or run.next_name(step)
        with self.group.together(), background.group.together():
            draft = self._state.describe(name)
            ours = {layouts.FINITE: True, kept_copies.OWED: self._kept.owed, hyperparameters.KEY: self.settings.built}
            state = {**draft.state, "ranks": notes, **{key: each for key, each in ours.items() if each}}
            draft = replace(draft, step=step, stage=run.stage, parent=self.parent, origin=self._origin)
            draft = replace(draft, state=state, metrics=scores.copied(draft.metrics))
            files = disk.pin(step, is_whole=not is_staged)  # training goes on from here

        def in_the_background() -> Manifest | None:
            group, judge = background.group, partial(self._state.judge, draft)
            try:
                require_finite(group)
            except NotFiniteError:
                disk.drop(step)
                raise
            if is_staged:
                place = run.store(group).remote.below(name)
                files.update(write_out(group, place, disk, step, staged, self._state.size))
            manifest = ship.upload_and_commit(
                group, run, name, disk.pins, files, disk.leaders, judge, self._sender.send
            )
            self._kept.keep_milestones(group, name)
            return manifest

        prune = partial(disk.prune, self._keep, keep={step, draft.best_step, self.held})
        background.start(name, upload=in_the_background, then=prune, paused_since=self.working_until)
        self.parent, run.step = name, step
        if self._records:
            self.check.saved(name)
        if last or self._urgent or not self._in_background:
            background.finish()
        if self._resizing and not last:
            resizing.stand_by()
        self._urgent = self._resizing = False
        self._triggers.saved()

    def commit_again(self, start: Start, describe: Callable[[str], Manifest]) -> None:
        """Copy the resumed checkpoint inside the store, under the manifest that `describe` gives for a new name."""
        run, group = self.run, self.background.group
        name = run.host.next_name() or run.next_name(start.manifest.step)
        draft = replace(describe(name), stage=run.stage, parent=self.parent, origin=self._origin)
        source = (start.source or run.store(group)).remote.below(start.checkpoint.name)
        copy = partial(recommit, group, run, source, name, draft)
        self.background.start(name, upload=copy, then=lambda: None, paused_since=time.monotonic())
        self.parent = name
        if not self._in_background:
            self.background.finish()

    def staging(
        self, folder: Path, defers: Callable[[str], bool], obstacle: str | None = None
    ) -> AbstractContextManager[None]:
        """Within it, the files that `defers` are only copied to memory, unless any rank has an `obstacle`."""
        if self._stages is None:
            self._stages = self._may_stage and not self._urgent and self._none_has(obstacle)
        return self.stager.intercepting(folder, defers) if self._stages else nullcontext()

    def _none_has(self, obstacle: str | None) -> bool:
        obstacle = obstacle or (None if serialization_api.can_save_later() else "no test covers this torch")
        why = self.group.agree("stage a save", obstacle, lambda all: next(filter(None, all), None))
        if why and self.group.rank == 0:
            self._explain(why)
        return not why

    def refuse_starting_over(self, step: int) -> None:
        """Raise if a save of this step would displace a later one. Every save asks, and a framework may ask sooner."""
        with keeping_random_state():
            self._floor.require(step, self._state.how_to_resume)

    def _explain(self, why: str) -> None:
        if not self._has_explained:
            self._has_explained = True
            logger.info(f"Training waits while its files are written, as {why}. staged=False silences this.")

    # The resume.

    def resume(self, given: Any = None) -> Start | None:
        """The run's newest intact checkpoint; or else the one `given`, in another run; or else None."""
        run, group = self.run, self.group
        run.is_in_use = True
        self.weights.before_loading()
        with keeping_random_state(), group.together():
            own = run.store(group)
            self._kept.close_the_last_stage(group)
            listed = run.host.listed(own) if group.rank == 0 else []
            first, count = run.claim.attempt == 1, run.metrics.fallbacks.inc
            choice = Choice(own, listed, stage=run.stage, to_train=True, first_start=first, on_fallback=count)
            if start := self._fetch(own, choice, "the run's newest intact checkpoint"):
                self.follows(start.checkpoint.folder, start.manifest)
                self._kept.keep_milestones(group, start.checkpoint.name)  # a kill may have come between
                self._tell_ray(choice, start.checkpoint, [*listed, *filter(None, [run.reported])])
                self._origin = origins.noted(None, start.manifest, self._model_path) if group.rank == 0 else {}
                self._floor.resumed()
                if group.rank == 0:
                    run.metrics.last_commit.set(start.manifest.created.timestamp())
                return start

            if not (given := given or (run.host.starting_point() if run.stage == 0 else None)):
                return None
            other = open_source(given, run, group)
            start = self._fetch(other, Choice(other, to_train=True), "given, as the run has none of its own")
            if start is None:
                raise other.not_found()
            self._origin = origins.noted(start.checkpoint, None, self._model_path) if group.rank == 0 else {}
            return replace(start, source=other.run)

    def follows(self, name: str, saved: Manifest) -> None:
        """Training goes on from this commit of the run."""
        self.parent, self._kept.owed = name, saved.state.get(kept_copies.OWED, [])

    def check_the_next_steps(self, start: Start, obstacle: str | None = None) -> None:
        """Once `start` is loaded. `obstacle` is rank 0's reason why they cannot be the steps that followed its save."""
        if start.manifest.world_size != self._state.job.world_size:
            obstacle = "another number of workers ran its steps"
        elif self.settings.have_changed:
            obstacle = obstacle or "the optimizer's settings have changed"
        elif shards.are_recorded_in(start.folder):
            obstacle = "Ray Data gives the rest of the pass in an order of its own"
        store = start.source or self.run.store(self.group)
        with keeping_random_state():
            self.check.resumed(store.remote.below(start.checkpoint.name), start.manifest.step, obstacle)

    def bring(self, store: CheckpointStore, found: StoredCheckpoint, reader: str, *, weights_only: bool = False) -> int:
        """To every disk. Weights that are not finite count as damage. Returns the bytes that this rank fetched."""
        return fetch.to_output_folder(
            self.group, self.disk, store, found, reader, self.weights.baseline.is_a_fault, weights_only=weights_only
        )

    def _fetch(self, store: CheckpointStore, choice: Choice, why: str) -> Start | None:
        group, began, fetched = self.group, time.monotonic(), []

        def bring(found: StoredCheckpoint) -> None:
            group.decide("check the checkpoint", lambda: self._state.admit(found))
            fetched.append(self.bring(store, found, self._state.reader))

        if not (found := fetch.first_intact(group, self.disk.leaders, store, choice, bring)):
            return None

        def conclude(counts: list[int]) -> list[Any]:
            logger.info(
                f"Resuming from step {found.step}, {found.uri}: {why}. Downloaded {human_size(sum(counts))} to "
                f"{len(set(self.disk.leaders))} disk(s) in {time.monotonic() - began:.1f} s."
            )
            if found.status == "unverified":
                logger.warning("That checkpoint has no manifest, so its contents are unverified.")
            notes = found.contents.state.get("ranks", [])
            return notes if len(notes) == group.size else [None] * group.size

        step = self.run.step = found.contents.step
        return Start(self.disk.folder(step), found, group.scatter("resume", sum(fetched), conclude), None)

    def _tell_ray(self, choice: Choice, chosen: StoredCheckpoint, known: list[str]) -> None:
        """Of the damage, and of what an earlier attempt committed but did not live to report."""
        known = [name for name in known if name not in choice.damage]
        missed: dict[str, dict[str, Any]] = {}

        def find() -> list[str]:
            self.run.forget(choice.damage)
            missed.update({found.name: scores.for_ray(found.contents) for found in choice.unreported(chosen, known)})
            if missed:
                self.run.check_claim()
            return list(missed)

        for name in self.group.decide("catch up on reports", find):
            self.run.report(name, missed.get(name, {}))

    # Between saves, and at the end.

    def due(self) -> bool:
        """Once in each step: report a save that has ended, and say whether a notice or the clock asks for one."""
        self.run.progress += 1
        self.check.step_ended()
        due = self._triggers.due()
        if due.report:
            self.background.finish()
        self._urgent |= due.urgent
        self._resizing |= due.resize
        self.working_until = time.monotonic()
        return due.save or self._urgent

    def evaluation_begins(self) -> None:
        self._triggers.evaluation_begins()
        self._before_the_evaluation = self._state.probe()

    def is_due_in_the_evaluation(self) -> bool:
        """After each of its batches: whether a notice asks for a save, and the weights are still the trained ones."""
        if not (probe := self._before_the_evaluation) or not self._triggers.is_urgent_in_the_evaluation(self._urgent):
            return False
        self._urgent = True
        if self.group.agree("compare the weights", probe.have_weights_moved(), any):
            self._before_the_evaluation = None
            if self.group.rank == 0:
                logger.warning("The evaluation has put other weights into the model, so the save waits for its end.")
        return self._before_the_evaluation is not None

    def close(self) -> None:
        self.check.close()
        self.background.close()
        if self.parent:
            self._kept.keep_milestones(self.group, self.parent, only_owed=True)
        self.stager.close()
        self._sender.close()
        resizing.unsaved.clear()
        self._ended.set()
        self.run.stage, self.run.is_in_use = self.run.stage + 1, False
        with keeping_random_state():
            self.run.show_life("idle" if self.run.host.goes_on else "ended")

    def abandon(self, error: BaseException) -> None:
        """For a rank that is about to raise. No other rank need call it."""
        self.group.fail(error)
        self._ended.set()
        self.run.is_in_use = False
        try:
            self.background.abandon(error)
        finally:
            self.stager.close()
            self._sender.close()
            self.run.show_life(None)
            resizing.unsaved.clear()


def _for_rank_0(answers: list[Any]) -> list[Any]:
    """All ranks' notes; and for every rank, whether any has staged something."""
    notes, staged = zip(*answers, strict=True)
    return [[list(notes), any(staged)], *[[[], any(staged)]] * (len(notes) - 1)]
