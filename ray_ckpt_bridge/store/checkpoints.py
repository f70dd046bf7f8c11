"""`CheckpointStore`: a run in storage, with no cluster running."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..core import layouts, names
from ..core.errors import ConfigurationError
from ..core.units import Duration, seconds
from . import arguments, garbage, removal, rollback
from .backends import location
from .catalog import StoredCheckpoint
from .copies import copying, keeping
from .records import heartbeat
from .repair import Repair, apply_repair, plan_repair
from .reports import difference, following, report, usage
from .run_folder import RunFolder, is_run
from .selection import choice, history, ranking
from .selection.selector import Selector
from .transfer import download
from .transfer.download import Mover, in_this_process
from .transfer.fill import Spans
from .transfer.local_disk import disk_errors
from .transfer.remote import Progress, Remote, no_progress
from .transfer.retry import QUICK_TIMEOUT, Retrier, socket_timeout_for


class CheckpointStore(RunFolder):
    """The checkpoints of one run.

    `uri` is `<storage_path>/<run name>`, as an `s3://` URI or a path, or a path within `filesystem`
    (pyarrow or fsspec). Given one checkpoint's own folder, the store shows just that checkpoint.
    `timeout` is how long a transient fault is retried.
    """

    def __init__(
        self,
        uri: str | os.PathLike[str],
        filesystem: Any = None,
        *,
        endpoint_url: str | None = None,
        profile: str | None = None,
        timeout: Duration = QUICK_TIMEOUT,
    ) -> None:
        retry = Retrier(seconds(timeout, "timeout"))
        socket_timeout, typed = socket_timeout_for(retry.timeout), os.fspath(uri)
        if filesystem is not None:
            backend = location.from_filesystem(filesystem, typed.strip(), socket_timeout)
        else:
            backend = location.from_uri(uri, socket_timeout, endpoint_url, profile)
        super().__init__(as_typed(Remote(backend, retry), typed), typed.strip() if filesystem is None else "")

    def __repr__(self) -> str:
        return f"CheckpointStore({self.uri!r})"

    def latest(self) -> StoredCheckpoint | None:
        """The newest usable checkpoint. None if the run has none yet; an error if it has only damaged ones.

        Each damaged checkpoint that is skipped gives a warning. For an export, it gives an error.
        """
        return choice.latest(self)

    def best(self, metric: str | None = None, mode: str = "min") -> StoredCheckpoint | None:
        """The best by `metric`; by default the Trainer's own best, or else the best by Ray's ranking.

        It is an error if a damaged checkpoint may be the best, or may be the one that records which is.
        """
        return ranking.best_of(history.current(self.list(), self.kept()), metric, mode)

    def get(
        self, step: int | None = None, *, best: bool = False, stage: int | None = None, kept: str | None = None
    ) -> StoredCheckpoint:
        """The newest checkpoint, the newest of a step, the best, or a kept one; an error that says what exists if none.

        `stage` looks within one `train()` call, counted from 0. A step that is in several stages needs it.
        """
        return choice.get(self, Selector(step, best, kept=kept, stage=stage))

    def keep(
        self,
        checkpoint: StoredCheckpoint,
        name: str | None = None,
        *,
        quick: bool = False,
        progress: Progress = no_progress,
    ) -> StoredCheckpoint:
        """Copy a checkpoint beyond retention, inside the store, and return the copy. Safe beside a live job.

        `name` is `step-N` by default. The copy is read back and verified, unless `quick`. Called again after an
        interruption, it finishes the copy.
        """
        run, inside = self.owner()
        if inside.startswith(names.EXPORTS):
            raise ConfigurationError(f"{checkpoint.uri} is an export, which retention never deletes.")
        return keeping.keep(run, self.in_run(checkpoint), name, arguments.switch(quick, "quick"), progress)

    def copy(
        self,
        to: str | os.PathLike[str] | CheckpointStore,
        checkpoint: StoredCheckpoint | None = None,
        *,
        quick: bool = False,
        progress: Progress = no_progress,
    ) -> copying.Copy:
        """Copy the run, or one checkpoint with what its resume needs, so that `to` is a run. Safe beside a live job.

        Each copy is read back and verified, unless `quick`. Called again, it copies only what `to` lacks. Damaged
        checkpoints raise an error after the intact ones have been copied.
        """
        run, inside = self.owner()
        if checkpoint is None and (self.only or inside):
            checkpoint = choice.exactly(self, Selector())
        if not isinstance(to, str | os.PathLike | CheckpointStore):
            raise ConfigurationError(f"A {type(to).__name__} names no place to copy to. Pass a URI, a path or a store.")
        one = None if checkpoint is None else self.in_run(checkpoint)
        target = to if isinstance(to, CheckpointStore) else CheckpointStore(to, timeout=self.remote.retry.timeout or 1)
        return copying.copy(run, one, target, arguments.switch(quick, "quick"), progress)

    def remove(
        self,
        step: int | None = None,
        *,
        stage: int | None = None,
        kept: str | None = None,
        export: str | None = None,
        everything: bool = False,
        dry_run: bool = False,
        force: bool = False,
        progress: Progress = no_progress,
    ) -> removal.Removal:
        """Delete a step's checkpoint, a kept one, an export, the whole run, or the folder that this store is opened on.

        Ray's list is updated. A run that looks live is refused, unless `force`. Called again after an interruption,
        it finishes the work.
        """
        everything, force = arguments.switch(everything, "everything"), arguments.switch(force, "force")
        plan = removal.plan(self, Selector(step, export=export, kept=kept, stage=stage), everything)
        if not arguments.switch(dry_run, "dry_run"):
            removal.carry_out(self.owner()[0].remote, plan, force, progress)
        return plan

    def rollback(
        self,
        step: int | None = None,
        *,
        stage: int | None = None,
        undo: bool = False,
        dry_run: bool = False,
        force: bool = False,
        progress: Progress = no_progress,
    ) -> rollback.Rollback:
        """Make the next resume start at this step. Later checkpoints are set aside, and nothing is deleted.

        `undo` goes back to where the run was before its last rollback. A run that looks live is refused, unless
        `force`, which ends its job. Called again after an interruption, it finishes the work.
        """
        if self.only or self.owner()[1]:
            raise ConfigurationError(f"{self.uri} is a place within a run. Name the run itself, and the step.")
        wanted, undo, force = (
            Selector(step, stage=stage),
            arguments.switch(undo, "undo"),
            arguments.switch(force, "force"),
        )
        plan = rollback.plan(self, wanted.step, wanted.stage, undo)
        if not arguments.switch(dry_run, "dry_run"):
            rollback.stop_the_job(self.remote, force)
            plan = rollback.plan(self, wanted.step, wanted.stage, undo)  # a job may have saved meanwhile
            rollback.carry_out(self.remote, plan, progress)
        return plan

    def report(self) -> report.Report:
        """The run's attempts, why each ended, and where the time went."""
        run = self.owner()[0]
        if not is_run(children := run.remote.children()) and names.HISTORY not in children:
            raise run.not_found()
        return report.of(run)

    def usage(self) -> usage.Usage:
        """The run's size, split into checkpoints, kept copies, exports and garbage. It lists every file."""
        run = self.owner()[0]
        return usage.measure(run.remote, run.listed_by_ray() or ())

    @staticmethod
    def diff(first: StoredCheckpoint, second: StoredCheckpoint) -> difference.Difference:
        """What differs between two checkpoints, of any runs. It reads nothing, and is false if nothing does."""
        if not (isinstance(first, StoredCheckpoint) and isinstance(second, StoredCheckpoint)):
            raise ConfigurationError("diff() compares two checkpoints, such as store.get(500) and store.latest().")
        return difference.between(first.contents, second.contents)

    def follow(self, *, every: Duration = "5s", patience: Duration = "1h") -> Iterator[StoredCheckpoint]:
        """Each usable checkpoint once, oldest first: those that are there, then new ones, until the run ends.

        `every` is the polling interval. `patience` is how long to wait for an unreachable store, and for a job that
        neither saves nor writes its heartbeat.
        """
        pause, limit = seconds(every, "every"), seconds(patience, "patience")
        if self.only or self.owner()[1]:
            raise ConfigurationError(f"{self.uri} is a place within a run. Follow the run itself.")
        if not is_run(children := self.remote.children()) and names.HEARTBEAT not in children:
            raise self.not_found()
        return following.follow(self, pause, limit)

    def download(
        self,
        checkpoint: StoredCheckpoint,
        to: str | os.PathLike[str],
        *,
        weights_only: bool = False,
        overwrite: bool = False,
        hints: Sequence[Path] = (),
        progress: Progress = no_progress,
    ) -> Path:
        """Put the Trainer's files directly in `to`, verified. An interrupted download continues.

        `weights_only` leaves out training state; where only sharded weights exist, it fetches those shards.
        """
        folder, overwrite = arguments.local_folder(to), arguments.switch(overwrite, "overwrite")
        paths = [entry.path for entry in checkpoint.contents.files]
        if arguments.switch(weights_only, "weights_only"):
            paths = layouts.for_inference(paths) + layouts.weight_shards(paths)
        self.fetch(checkpoint, paths, folder, overwrite=overwrite, keep=(), hints=hints, progress=progress)
        return folder

    def fetch(
        self,
        checkpoint: StoredCheckpoint,
        paths: Collection[str],
        to: Path,
        *,
        overwrite: bool,
        keep: Collection[str] | None = None,
        hints: Sequence[Path] = (),
        spans: Spans | None = None,
        progress: Progress = no_progress,
        mover: Mover = in_this_process,
    ) -> int:
        """Download some of a checkpoint's files, and return how many bytes crossed the network.

        By default the checkpoint's other files are left in `to` unchecked. With `keep`, only the named files are; any
        other must equal the checkpoint's, or it counts as in the way.
        """
        manifest, wanted = checkpoint.contents, set(paths)
        root = self.remote.uri()
        if os.path.isabs(root) and to.resolve().is_relative_to(Path(root).resolve()):
            inside = to.resolve().relative_to(Path(root).resolve()).parts
            if not checkpoint.name or (inside and (names.is_checkpoint(inside[0]) or inside[0] in names.SUBFOLDERS)):
                raise ConfigurationError(f"{to} is inside a stored checkpoint. Choose a folder outside {root}.")
        entries = [entry for entry in manifest.files if entry.path in wanted]
        others = [entry for entry in manifest.files if entry.path not in wanted]
        with disk_errors(to, manifest.size, "restore a checkpoint"):
            keep = [e.path for e in others] if keep is None else [*keep, *download.intact(others, to, progress)]
        source = self.files_of(checkpoint)
        return download.download(
            source,
            entries,
            to,
            overwrite=overwrite,
            keep=keep,
            hints=hints,
            spans=spans,
            progress=progress,
            mover=mover,
        )

    def collect_garbage(self, *, dry_run: bool = False, quick: bool = False) -> garbage.Garbage:
        """Remove the unfinished uploads of superseded attempts and killed copies. Safe beside a live job or copy.

        It lists every file, unless `quick`, which looks only for the attempts' uploads.
        """
        found = garbage.find(self.remote, arguments.switch(quick, "quick"))
        if not arguments.switch(dry_run, "dry_run"):
            garbage.collect(self.remote, found)
        return found

    def repair(
        self, *, dry_run: bool = False, quick: bool = False, force: bool = False, progress: Progress = no_progress
    ) -> Repair:
        """Take lost and damaged checkpoints off Ray's list, or rebuild the list.

        A run that looks live is refused, unless `force`.
        """
        dry_run, force = arguments.switch(dry_run, "dry_run"), arguments.switch(force, "force")
        if not (force or dry_run):
            heartbeat.refuse_if_live(self.remote)
        plan = plan_repair(self.remote, self.run.list, lambda found: self.verify(found, quick=quick, progress=progress))
        return plan if dry_run else apply_repair(self.remote, plan)


def as_typed(remote: Remote, typed: str) -> Remote:
    """Spaces after a location are dropped. Refuse it if a run has those spaces in its name: either could be meant."""
    typed = typed.rstrip("\r\n")
    spaces, root = typed[len(typed.rstrip()) :], remote.backend.root
    ends_in_spaces = spaces and typed.rstrip().endswith(posixpath.basename(root)) and "/" in root
    if ends_in_spaces and remote.at(root + spaces).children_if_allowed():
        raise ConfigurationError(
            f"{remote.uri()} was given with a space after it, and one run has that space in its name. For that "
            "run, add a / after the space. For the other, remove the space."
        )
    return remote
