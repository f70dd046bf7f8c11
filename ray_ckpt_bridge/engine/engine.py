"""The save and the resume, for any framework. An adapter sees only this class's methods."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..cluster.disks import fetch, zero_resize
from ..cluster.disks.disk import Disk
from ..cluster.disks.staged_write import write_staged
from ..cluster.group import Group
from ..cluster.ray import resizing, shards
from ..cluster.run import Run, keeping_random_state
from ..core import layouts, scores
from ..core.errors import NotFiniteError
from ..core.manifest import Manifest
from ..state.hyperparameters import Settings
from ..state.step_probe import StepProbe
from ..store.catalog import StoredCheckpoint
from ..store.checkpoints import CheckpointStore
from . import unfit_settings
from .background import Background
from .node_tier import NodeTier, Recovered
from .optimizer_settings import OptimizerSettings
from .options import Options
from .parts import Job, Part, Save, Start, with_state
from .resume_check import ResumeCheck
from .saved_digests import SavedDigests, of_all_ranks
from .snapshots import Captured, Snapshots
from .staging import Staging
from .starting_over import LowestStep
from .tier import StoreTier
from .triggers import Triggers
from .weight_check import WeightCheck

# Why this job can take no snapshots, given whether the user has asked for them, and whether staged="always".
Obstacle = Callable[[bool, bool], str | None]
RequireFinite = Callable[[int, str | None, list[list[str]]], None]


class Engine:
    """One stage of training on one rank. All ranks call each method, from the training thread."""

    def __init__(
        self,
        run: Run,
        group: Group,
        folder: Path,
        job: Job,
        parts: Sequence[Part],
        options: Options,
        *,
        keep: int | None,
    ) -> None:
        """`group` is from `run.begin_stage`, and `keep` is how many steps stay in `folder` on each disk."""
        unfit_settings.refuse_a_late_writer(job)
        self._run, self._group, self._job, self._keep = run, group, job, keep
        in_background = options.background and run.host.reports_late
        self._options = replace(options, background=in_background, staged=in_background and options.staged)
        with keeping_random_state():
            run.join(group)
            run.write_heartbeat("running")
            run.events.history.stage_begins(run.stage)
            self._disk = Disk(group, folder, run.uri, run.stage, run.host.neighbours)
            self._background = Background(run, group, self._disk)
        self._tier = StoreTier(run, group, self._disk, job, keep_every=options.keep_every)
        self._staging = Staging(group, run.host.node, job, is_forced=options.staged == "always")
        every, self._may_stage = options.snapshot_every, options.staged
        self._nodes: NodeTier | None = None
        self._snapshots: Snapshots | None = None
        if every and run.agent.site:
            self._nodes, seconds = NodeTier(run, group, self._disk), None if every == "auto" else every
            self._background.during_uploads = self._nodes.reading_notices
            with keeping_random_state():
                self._snapshots = Snapshots(run, group, self._disk, self._staging, self._nodes, seconds)
        self._triggers = Triggers(run, group, self._background, options.save_every, self._snapshots)
        self._check = ResumeCheck(run, group, self._background, job, raises=options.on_divergence == "raise")
        self._digests = SavedDigests(group, job)
        self._weights, self._settings = WeightCheck(run, group, job), OptimizerSettings(group, job)
        self._lowest_step = LowestStep(run, group, job)
        self._parts = [job, *parts, self._settings, self._weights, self._tier]
        self._held: int | None = None  # a step whose local folder stays for the user
        self._restored_snapshot: int | None = None  # a step whose local folder is no checkpoint's
        self._paused_since = time.monotonic()
        self._ended = threading.Event()
        if self._disk.leads:
            group.keep_alive_while_changing(self._disk.newest_writes, self._ended)

    # The save: `writing`, and then `store`.

    def expect_saves(self) -> None:
        """Before training. Unless something will keep saves from being staged, their memory is taken ahead of them."""
        if self._options.staged:
            self._staging.expect()

    @contextmanager
    def writing(self, step: int, *, may_stage: bool = True) -> Iterator[Save]:
        """The framework writes its own files within it, into a folder that is empty on every disk."""
        self.wait_for_previous_save()
        self.pause_begins()
        self.refuse_starting_over(step)
        self._remove_the_restored_snapshot()
        may_stage = may_stage and bool(self._options.staged) and not self._triggers.is_urgent
        with self._group.together(), self._disk.writing(step, self._job.size) as folder:
            self._staging.begin(step, is_allowed=may_stage)
            yield (save := Save(step, folder, self._staging))
            self._save_parts(save)

    def _save_parts(self, save: Save) -> None:
        for part in self._parts:
            part.save(save)
        shards.save(self._run, save.folder)

    def store(self, step: int, *, last: bool = False) -> None:
        """Make a checkpoint of what the ranks have written, or staged, for this step."""
        run, disk, background = self._run, self._disk, self._background
        self.wait_for_previous_save()
        self.refuse_starting_over(step)
        run.progress += 1
        name = self._tier.next_name(step)
        with self._group.together(), background.group.together():
            save = Save(step, disk.folder(step), self._staging)
            (draft, staged, check_weights, _), is_staged = self._capture(save, name, self._weights.require)
            files = disk.link_for_upload(step, is_whole=not is_staged)  # training goes on from here
        hold = self._nodes.begin(name) if self._nodes else None

        def upload(group: Group) -> Manifest | None:
            with hold.uploading() if hold else nullcontext():
                return check_and_put(group)

        def check_and_put(group: Group) -> Manifest | None:
            try:
                checked = with_state(draft, check_weights(group))
            except NotFiniteError:
                disk.remove(step)
                raise
            with self._tier.sending_early(group, name, draft, staged) if is_staged else nullcontext():
                if is_staged:
                    place = run.store(group).remote.below(name)
                    files.update(write_staged(group, place, disk, step, staged, self._job.size))
                return self._tier.put(group, name, files, partial(self._require_files, checked), hold)

        def clean_up(keep: Collection[int | None] = (step, draft.best_step, self._held)) -> None:
            if hold:
                hold.release()
            disk.prune(self._keep, keep)

        background.start(name, upload, then=clean_up, paused_since=self._paused_since)
        run.events.emit("saving", step, paused=time.monotonic() - self._paused_since)
        self._tier.newest, run.step = name, step
        if self._snapshots:
            self._snapshots.interval.saved(time.monotonic())
        if self._options.on_divergence:
            self._check.saved(name)
        if last or self._triggers.is_urgent or not self._options.background:
            background.finish()
        self._triggers.saved(last=last)

    def snapshot(self, step: int, write: Callable[[Save], None], obstacle: Obstacle) -> None:
        """Where a save could be made: take a snapshot if one is due. `write` writes the framework's own files."""
        is_due, self._triggers.wants_a_snapshot = self._triggers.wants_a_snapshot, False
        if not (is_due and (snapshots := self._snapshots) and snapshots.is_on and step > self._run.step):
            return

        def capture(save: Save, name: str) -> Captured:
            write(save)
            self._save_parts(save)
            return self._capture(save, name, self._weights.require_of_a_snapshot)[0]

        is_asked = self._options.snapshot_every != "auto"
        reason = obstacle(is_asked, self._staging.is_forced) or self._staging.obstacle()
        reason = reason or (None if self._may_stage or is_asked else "staged=False turns their copy off")
        if snapshots.take(step, reason, capture) and self._options.on_divergence:
            self._check.took_a_snapshot(snapshots.recorder())
        self.pause_begins()

    def stop_snapshots(self, reason: str) -> None:
        """Unless the user has asked for them. Any rank may call it alone, and they stop before the next."""
        if self._snapshots and self._options.snapshot_every == "auto":
            self._snapshots.forbid(reason)

    def _remove_the_restored_snapshot(self) -> None:
        step, self._restored_snapshot = self._restored_snapshot, None
        if step is not None and step != self._held:
            self._disk.remove(step)

    def _capture(self, save: Save, name: str, require_finite: RequireFinite) -> tuple[Captured, bool]:
        """Once the framework's files are written or staged. It also says whether any rank has staged something."""
        # Before the ranks next meet, so that those with nothing to copy read their weights while the others copy.
        step, check_weights = save.step, self._checking_weights(save.step, require_finite)
        for part in self._parts:
            part.finish(save)
        staged = self._staging.take()
        notes = {key: value for part in self._parts for key, value in part.rank_notes().items()}
        notes, is_staged = self._group.scatter(f"store step {step}", [notes, bool(staged)], _gather_notes)
        draft = with_state(self._describe(name, step), {"ranks": notes})
        return Captured(draft, staged, check_weights, self._require_files), is_staged

    def _checking_weights(self, step: int, require_finite: RequireFinite) -> Callable[[Group], dict[str, Any]]:
        """The result is for the background. It raises if they are not finite, and gives rank 0 their digests."""
        not_finite, parent = self._weights.of_a_save(self._staging.copy_of), self._tier.newest
        digests = self._digests.of_a_save(self._staging.copy_of) if self._options.on_divergence else dict

        def decide(answers: list[Any]) -> list[dict[str, Any]]:
            names, found = zip(*answers, strict=True)
            require_finite(step, parent, list(names))
            return [{layouts.DIGESTS: of_all_ranks(list(found))}, *[{}] * (len(answers) - 1)]

        def check(group: Group) -> dict[str, Any]:
            with group.together():
                return group.scatter(f"check step {step}", [not_finite()[:5], digests()], decide)

        return check

    def store_again(self, start: Start, revise: Callable[[Manifest], Manifest]) -> None:
        """Commit the resumed checkpoint's files under a new name. `revise` gets the manifest of a save made now."""
        self._background.finish()
        name = self._tier.next_name(start.manifest.step)
        now = self._describe(name, start.manifest.step)
        draft = replace(revise(now), stage=now.stage, parent=now.parent, origin=now.origin)
        self._background.start(name, lambda group: self._tier.put_copy(group, name, start, draft))
        self._tier.newest = name
        if self._nodes:
            self._nodes.follow(name)
        if not self._options.background:
            self._background.finish()

    def _describe(self, name: str, step: int) -> Manifest:
        draft = replace(self._job.manifest, step=step)
        for part in self._parts:
            draft = part.describe(draft, name)
        return replace(draft, metrics=scores.copied(draft.metrics))

    def _require_files(self, draft: Manifest, paths: Collection[str]) -> Manifest:
        for part in self._parts:
            draft = part.require_files(draft, paths)
        return draft

    def refuse_starting_over(self, step: int) -> None:
        """Raise if a save of this step would displace a later one. Every save asks, and an adapter may ask sooner."""
        with keeping_random_state():
            self._lowest_step.require(step)

    # The resume: `resume`, `load`, `go_on_from`, and then `check_next_steps`.

    def resume(self, given: Any = None) -> Start | None:
        """Download the run's newest intact checkpoint; or else the one `given`, in another run; or else none."""
        run, group = self._run, self._group
        run.is_in_use = True
        self._weights.before_loading()

        def admit(found: StoredCheckpoint) -> None:
            for part in self._parts:
                part.admit(found)

        def bring(store: CheckpointStore, found: StoredCheckpoint) -> int:
            group.decide("check the checkpoint", partial(admit, found))
            return self._download(store, found)

        def from_the_nodes() -> Recovered | None:
            return self._nodes.newest(admit, self._download) if self._nodes else None

        if self._snapshots:
            self._snapshots.is_on = True  # a job that never asks to resume has no use for them
        with keeping_random_state(), group.together():
            if start := self._tier.own_newest(bring, from_the_nodes):
                self._lowest_step.resumed()
                if self._nodes and self._nodes.recovered:
                    self._go_on_from_the_nodes(self._nodes.recovered)
                return start
            given = given or (run.host.starting_point() if run.stage == 0 else None)
            return self._tier.of_another_run(given, bring) if given else None

    def _go_on_from_the_nodes(self, held: Recovered) -> None:
        assert self._nodes and self._snapshots
        if held.start.is_a_snapshot:
            self._restored_snapshot, self._snapshots.has_one = held.start.manifest.step, True
        if cut_short := held.uncommitted:
            put, release = partial(self._tier.put_held, held=cut_short), partial(self._nodes.committed, cut_short.label)
            self._background.start(cut_short.new_name, put, then=release)
            if not self._options.background:
                self._background.finish()

    def before_loading(self) -> None:
        """Once the optimizers are built. Only the first call counts."""
        self._settings.before_loading()

    def load(self, start: Start, parts: Sequence[Part]) -> None:
        """Load these parts, and compare the framework's objects with the save."""
        with self._group.together():
            for part in parts:
                part.load(start)
        self.check_loaded(start)

    def go_on_from(self, start: Start) -> None:
        """After the comparisons, as it applies deliberate changes, such as a new rate."""
        with self._group.together():
            unfit_settings.require_resizable(self._job, self._run.host)
            self._settings.load(start)
            self._weights.load(start)

    def check_loaded(self, start: Start, part: Part | None = None) -> None:
        """Compare the framework's objects with their digests; or a part that is loaded later, with its own."""
        with self._group.together():
            self._check.loaded((part or self._digests).differences(start))

    def before_training(self, loaded: Manifest | bool) -> None:
        """In the place of `go_on_from`. `loaded` is what the framework has loaded: true if that is unknown."""
        with self._group.together():
            unfit_settings.require_resizable(self._job, self._run.host)
        self._weights.before_training(loaded)

    def check_next_steps(self, start: Start, obstacle: str | None = None) -> None:
        """Just before the first step. `obstacle` is rank 0's reason why the steps cannot repeat their first run."""
        if start.manifest.world_size != self._job.manifest.world_size:
            obstacle = "another number of workers ran its steps"
        elif self._settings.have_changed:
            obstacle = obstacle or "the optimizer's settings have changed"
        elif shards.are_recorded_in(start.folder):
            obstacle = "Ray Data gives the rest of the pass in an order of its own"
        store = start.source or self._run.store(self._group)
        with keeping_random_state():
            self._check.resumed(start.held or store.remote.below(start.checkpoint.name), start.manifest.step, obstacle)

    def _download(self, store: CheckpointStore, found: StoredCheckpoint, *, weights_only: bool = False) -> int:
        """Weights that are not finite count as damage."""
        is_resized = found.contents.world_size != self._group.size
        reader, is_a_fault = self._job.reader + layouts.OF_ALL_RANKS * is_resized, self._weights.baseline.is_a_fault
        download = fetch.Download(self._group, self._disk.leaders, self._run.agent, store, found)
        return fetch.to_output_folder(download, self._disk, reader, self._job.mesh, is_a_fault, weights_only)

    # For a framework that loads its checkpoints by itself.

    def find_loaded(self, step: int, folder: str | None) -> Manifest | None:
        return self._tier.find_loaded(step, folder)

    def apply_new_settings(self, first: Settings, now: Settings | None = None) -> None:
        self._settings.apply_changes(first, now)

    def load_zero(self, load: Callable[..., Any], deepspeed: Any, path: str, **options: Any) -> Any:
        """In the place of `load`, which takes only the shards of this number of workers."""
        return zero_resize.load(self._group, load, deepspeed, path, **options)

    def fetch_weights(self, store: CheckpointStore, candidates: fetch.Candidates) -> StoredCheckpoint | None:
        """Download the first intact candidate's weights to its step's folder on every disk."""
        self._background.finish()

        def bring(found: StoredCheckpoint) -> None:
            # The sharded layouts load weights with their optimizer, and training may be about to resume from them.
            weights_only = layouts.is_replicated(found.contents.layout) and found.step != self._run.step
            self._download(store, found, weights_only=weights_only)

        return fetch.agree_on_first_intact(self._group, self._disk.leaders, store, candidates, bring)

    def newest_commit(self) -> str | None:
        return self._tier.newest

    # The local folders.

    def count_disks(self) -> int:
        return len(set(self._disk.leaders))

    def note_leftovers(self) -> None:
        """For a framework that writes without `writing`: the files that are there now belong to no save."""
        self._disk.note_leftovers()

    def keep_local(self, step: int) -> None:
        self._held = step

    def delete_local(self, step: int, path: str) -> None:
        self.wait_for_previous_save()
        self._disk.remove_part(step, path)

    # Between saves.

    def probe(self) -> StepProbe | None:
        """While steps are being recorded or compared, the adapter shows it each batch and loss."""
        return self._check.probe

    def step_ended(self) -> None:
        """For a loop that does not call `due`. Any rank may call it, from any hook."""
        self._check.step_ended()
        self._staging.step_ended()

    def compare_steps(self) -> None:
        """Those that have ended since."""
        self._check.compare()

    def due(self) -> bool:
        """Once in each step: report a save that has ended, and say whether a notice or the clock asks for one."""
        self._run.progress += 1
        self.step_ended()
        self._check.compare()
        if self._nodes and self._snapshots:
            self._nodes.step_ended()
            self._snapshots.step_ended(is_uploading=self._background.pending)
        is_due = self._triggers.due()
        self.pause_begins()
        return is_due

    def evaluation_begins(self) -> None:
        if self._snapshots:
            self._snapshots.interval.disturb()
        self._triggers.evaluation_begins(self._job.probe())

    def is_due_in_the_evaluation(self) -> bool:
        """After each of its batches: whether a notice asks for a save, and the weights are still the trained ones."""
        return self._triggers.is_due_in_the_evaluation()

    def pause_begins(self) -> None:
        """If a save comes next, its pause counts from here."""
        self._paused_since = time.monotonic()

    def wait_for_commit(self) -> None:
        """Report the pending save, or raise its error. A snapshot that is still on its way is given up."""
        self._background.finish()
        if self._snapshots:
            self._snapshots.give_way()

    def wait_for_previous_save(self) -> None:
        """As `wait_for_commit`, and until the older local folders are deleted."""
        self.wait_for_commit()
        self._background.wait_for_disk()

    # The end.

    def close(self) -> None:
        self._check.close()
        self._background.close()
        self._tier.close()
        self._remove_the_restored_snapshot()
        if self._nodes and self._snapshots:
            self._snapshots.cancel()
            self._nodes.release()
        self._release()
        with keeping_random_state():
            self._run.end_stage()

    def abandon(self, error: BaseException) -> None:
        """For a rank that is about to raise. No other rank need call it."""
        self._group.fail(error)
        self._ended.set()
        self._run.is_in_use = False
        try:
            self._run.events.history.end(error, partial(self._background.abandon, error))
        finally:
            self._tier.close(has_failed=True)
            self._release()
            self._run.write_heartbeat(None)

    def _release(self) -> None:
        if self._snapshots:
            self._snapshots.close()
        self._staging.close()
        self._ended.set()
        resizing.unsaved.clear()


def _gather_notes(answers: list[Any]) -> list[Any]:
    """Rank 0 gets all ranks' notes, and every rank hears whether any has staged something."""
    notes, staged = zip(*answers, strict=True)
    return [[list(notes), any(staged)], *[[[], any(staged)]] * (len(notes) - 1)]
