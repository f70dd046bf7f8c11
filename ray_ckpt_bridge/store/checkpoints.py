"""`CheckpointStore`: a run in storage, with no cluster running."""

from __future__ import annotations

import builtins
import copy
import os
import posixpath
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core import layouts, names
from ..core.errors import CheckpointNotFoundError, ConfigurationError, DamagedCheckpointError, StorageError
from ..core.units import Duration, seconds, some
from . import arguments, catalog, garbage, removal, upkeep
from .backends import location
from .backends.backend import join
from .catalog import StoredCheckpoint
from .copies import copying, keeping
from .records import heartbeat, snapshot
from .records.commit import size_problems
from .reports import difference, following, usage
from .selection import choice, history, ranking
from .selection.selector import Selector
from .transfer import download
from .transfer.download import Spans
from .transfer.local_disk import disk_errors
from .transfer.remote import Progress, Remote, no_progress
from .transfer.retry import QUICK_TIMEOUT, Retrier

_MARKS = (names.ATTEMPTS, snapshot.FILE, names.RAY_MARKER)
_SHELVES = (names.KEPT, names.EXPORTS)


def patience_for(timeout: float) -> float:
    """How long one socket may stay silent before its request is tried again."""
    return min(60.0, max(2.0, timeout / 2))


class CheckpointStore:
    """The checkpoints of one run.

    `uri` is `<storage_path>/<run name>`, as an `s3://` URI or a path, or a path within `filesystem`
    (pyarrow or fsspec). Given one checkpoint's own folder, the store shows just that checkpoint.
    `timeout` is how long a passing fault is retried.
    """

    is_export, _typed = False, ""  # on the class, as a store that the release pickled has neither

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
        patience, typed = patience_for(retry.timeout), os.fspath(uri)
        if filesystem is not None:
            backend = location.from_filesystem(filesystem, typed.strip(), patience)
        else:
            backend = location.from_uri(uri, patience, endpoint_url, profile)
        self._open(as_typed(Remote(backend, retry), typed))
        self._typed = typed.strip() if filesystem is None else ""

    @classmethod
    def over(cls, remote: Remote) -> CheckpointStore:
        store = cls.__new__(cls)
        store._open(remote)
        return store

    def _open(self, remote: Remote) -> None:
        self.only: str | None = None
        self.remote = remote
        parent, last = posixpath.split(remote.backend.root)
        if not names.is_checkpoint(last) and last in (names.DEFAULT_FOLDER, names.MANIFEST):
            parent, last = posixpath.split(parent)
        if names.is_checkpoint(last):
            self.only, self.remote = last, Remote(remote.backend.at(parent), remote.retry)

    def __repr__(self) -> str:
        return f"CheckpointStore({self.uri!r})"

    @property
    def uri(self) -> str:
        return self.remote.uri(self.only or "")

    @property
    def run(self) -> CheckpointStore:
        """The whole run, also where this store was opened on one checkpoint."""
        whole = copy.copy(self)
        whole.only = None
        return whole

    def owner(self) -> tuple[CheckpointStore, str]:
        """The run, also where this store was opened within its `kept` or `exports`; and the path from it to here."""
        above, name = posixpath.split(self.remote.backend.root)
        root, shelf = posixpath.split(above)
        if shelf in _SHELVES and root and not set(_MARKS).intersection(self.remote.children()):
            run = Remote(self.remote.backend.at(root), self.remote.retry)
            try:
                if is_run(run.children()):
                    return CheckpointStore.over(run), join(shelf, name)
            except StorageError as error:  # a role may be limited to this prefix
                if error.code == "unreachable":
                    raise
        return self.run, ""

    def exists(self) -> bool:
        """Whether anything at all is stored here. A run that has started exists before its first save."""
        return bool(self.remote.children(self.only or ""))

    def listed_by_ray(self) -> builtins.list[str] | None:
        """The folders that Ray's snapshot names; None if there is no readable snapshot."""
        found = _snapshot(self.remote)
        return found.names if found else None

    def newest_first(
        self, listed: Collection[str] | None = None, *, skip: Collection[str] = ()
    ) -> Iterator[StoredCheckpoint]:
        """Every checkpoint folder, read as it is asked for. `listed` stands in for Ray's snapshot."""
        return self._scan_live(set(skip)) if listed is None else self._scan(listed, skip)

    def _scan_live(self, seen: set[str]) -> Iterator[StoredCheckpoint]:
        while True:
            listed = _reports(self.remote)
            for found in self._scan(listed, seen):
                if self._was_retired(found, listed):
                    break
                seen.add(found.name)
                yield found
            else:
                return

    def _was_retired(self, found: StoredCheckpoint, listed: Collection[str] | None) -> bool:
        """What looks like damage may be a running job's retention. Then Ray's list has changed: look again."""
        if found.status != "damaged" or found.name not in (listed or ()):
            return False
        now = self.listed_by_ray()
        return now is not None and found.name not in now

    def _scan(self, listed: Collection[str] | None, skip: Collection[str] = ()) -> Iterator[StoredCheckpoint]:
        children = self.remote.children()
        if not self.only and not any(map(names.is_checkpoint, children)):
            if _is_checkpoint_folder(self.remote, children):
                return iter([catalog.inspect(self.remote, "", None)])  # copied or renamed
            if listed is None and children and not is_run(children) and (report := _report_of(self.remote)):
                return iter([catalog.inspect(self.remote, "", report)])
        folders = catalog.newest_first(children, listed)
        folders = [name for name in folders if self.only in (None, name) and name not in skip]
        return catalog.inspect_all(self.remote, folders, listed)

    def list(self) -> builtins.list[StoredCheckpoint]:
        """Every checkpoint folder, usable or not, oldest first."""
        while True:
            listed = _reports(self.remote)
            checkpoints = [*self._scan(listed)]
            if not any(self._was_retired(found, listed) for found in checkpoints):
                return checkpoints[::-1]

    def kept(self) -> builtins.list[StoredCheckpoint]:
        """The kept copies, usable or not, oldest first. `list` leaves them out."""
        return [] if self.only or self.is_export else catalog.kept(self.remote)

    def latest(self) -> StoredCheckpoint | None:
        """The newest usable checkpoint. None if the run has none yet; an error if it has only damaged ones.

        It warns of each damaged one that it passes over. For an export, that is an error.
        """
        return choice.latest(self)

    def best(self, metric: str | None = None, mode: str = "min") -> StoredCheckpoint | None:
        """The best by `metric`; by default the Trainer's own best, or else the best by Ray's ranking.

        It is an error if a damaged checkpoint may be the best, or may name it.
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

        Each copy is read back and verified, unless `quick`. Called again, it copies only what `to` lacks. Damage is
        an error once all that is intact has been copied.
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

        Ray's list stays right. A run that looks live is refused, unless `force`. Called again after an interruption,
        it finishes the work.
        """
        everything, force = arguments.switch(everything, "everything"), arguments.switch(force, "force")
        plan = removal.plan(self, Selector(step, export=export, kept=kept, stage=stage), everything)
        if not arguments.switch(dry_run, "dry_run"):
            removal.carry_out(self.owner()[0].remote, plan, force, progress)
        return plan

    def usage(self) -> usage.Usage:
        """The run's bytes, by what they hold. It lists every file."""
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

        It looks `every` so often. `patience` is how long it waits for a store that is out of reach, and for a job
        that gives no sign of life.
        """
        pause, limit = seconds(every, "every"), seconds(patience, "patience")
        if self.only or self.owner()[1]:
            raise ConfigurationError(f"{self.uri} is a place within a run. Follow the run itself.")
        if not is_run(children := self.remote.children()) and names.HEARTBEAT not in children:
            raise self.not_found()
        return following.follow(self, pause, limit)

    def in_run(self, checkpoint: StoredCheckpoint) -> StoredCheckpoint:
        """A usable checkpoint of this store, named by its path below the `owner`."""
        if not isinstance(checkpoint, StoredCheckpoint) or checkpoint.uri != self.remote.uri(checkpoint.name):
            raise ConfigurationError(
                f"{getattr(checkpoint, 'uri', checkpoint)!r:.200} is not a checkpoint of {self.uri}. Pass one that "
                "this store gave, such as store.get(500)."
            )
        if checkpoint.status == "incomplete":
            raise choice.never_finished(checkpoint)
        return replace(checkpoint, name=join(self.owner()[1], checkpoint.name), manifest=checkpoint.contents)

    def not_found(self) -> CheckpointNotFoundError:
        """The error for a place with no checkpoint, naming what is there or next to it."""
        return upkeep.describe_absence(self.remote.below(self.only or ""), self._typed)

    def exports(self) -> builtins.list[str]:
        return self.remote.children(names.EXPORTS)

    def export(self, name: str = "model") -> CheckpointStore:
        """The versions of one export, as a store of their own."""
        name = names.export_name(name)
        if name not in (known := self.exports()):
            if not self.run.exists():
                raise self.not_found()
            have = f"Its exports: {some(known)}." if known else "It has no exports."
            raise CheckpointNotFoundError(f"{self.remote.uri()} has no export {name!r}. {have}")
        versions = CheckpointStore.over(self.remote.below(join(names.EXPORTS, name)))
        versions.is_export = True
        return versions

    def verify(
        self, checkpoint: StoredCheckpoint, *, quick: bool = False, progress: Progress = no_progress
    ) -> builtins.list[str]:
        """One line for each damaged file; none if it is intact. Uses no disk. `quick` checks sizes only."""
        if not checkpoint.usable:
            return [checkpoint.problem or f"{checkpoint.uri} is {checkpoint.status}"]
        manifest = checkpoint.contents
        problems = size_problems(self.remote, checkpoint.name, manifest)
        if quick or problems:
            return problems
        return download.check(self._files_of(checkpoint), manifest.files, progress)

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
    ) -> int:
        """Download some of a checkpoint's files, and return how many bytes crossed the network.

        Its other files may be in `to` unchecked. With `keep`, only those named may; the rest must be this
        checkpoint's own, bit for bit, or they are in the way.
        """
        manifest, wanted = checkpoint.contents, set(paths)
        root = self.remote.uri()
        if os.path.isabs(root) and to.resolve().is_relative_to(Path(root).resolve()):
            inside = to.resolve().relative_to(Path(root).resolve()).parts
            if not checkpoint.name or (inside and (names.is_checkpoint(inside[0]) or inside[0] in _SHELVES)):
                raise ConfigurationError(f"{to} is inside a stored checkpoint. Choose a folder outside {root}.")
        entries = [entry for entry in manifest.files if entry.path in wanted]
        others = [entry for entry in manifest.files if entry.path not in wanted]
        with disk_errors(to, manifest.size, "restore a checkpoint"):
            keep = [e.path for e in others] if keep is None else [*keep, *download.intact(others, to, progress)]
        return download.download(
            self._files_of(checkpoint),
            entries,
            to,
            overwrite=overwrite,
            keep=keep,
            hints=hints,
            spans=spans,
            progress=progress,
        )

    def collect_garbage(self, *, dry_run: bool = False, quick: bool = False) -> garbage.Garbage:
        """Remove what superseded attempts and killed copies left unfinished. Safe beside a live job or copy.

        It lists every file, unless `quick`, which looks only for what the attempts left.
        """
        found = garbage.find(self.remote, arguments.switch(quick, "quick"))
        if not dry_run:
            garbage.collect(self.remote, found)
        return found

    def repair(
        self, *, dry_run: bool = False, quick: bool = False, force: bool = False, progress: Progress = no_progress
    ) -> upkeep.Repair:
        """Take lost and damaged checkpoints off Ray's list, or rebuild the list.

        A run that looks live is refused, unless `force`.
        """
        if not (arguments.switch(force, "force") or dry_run):
            heartbeat.refuse_if_live(self.remote)
        plan = upkeep.plan_repair(
            self.remote, self.run.list, lambda found: self.verify(found, quick=quick, progress=progress)
        )
        return plan if dry_run else upkeep.apply_repair(self.remote, plan)

    def _files_of(self, checkpoint: StoredCheckpoint) -> Remote:
        return self.remote.below(join(checkpoint.name, checkpoint.contents.folder))


def is_run(children: Collection[str]) -> bool:
    """Whether a folder with these entries is a run, if only one that has yet to save."""
    return any(name in _MARKS or names.is_checkpoint(name) for name in children)


def as_typed(remote: Remote, typed: str) -> Remote:
    """Spaces after a location are dropped. Where a run has them in its name, either could be meant."""
    typed = typed.rstrip("\r\n")
    spaces, root = typed[len(typed.rstrip()) :], remote.backend.root
    if spaces and typed.rstrip().endswith(posixpath.basename(root)) and "/" in root:
        try:
            is_ambiguous = Remote(remote.backend.at(root + spaces), remote.retry).children()
        except StorageError as error:  # a role may be limited to the run's own prefix
            if error.code == "unreachable":
                raise
            return remote
        if is_ambiguous:
            raise ConfigurationError(
                f"{remote.uri()} was given with a space after it, and one run has that space in its name. For that "
                "run, add a / after the space. For the other, remove the space."
            )
    return remote


def _snapshot(run: Remote) -> snapshot.Snapshot | None:
    try:
        return snapshot.read(run)
    except DamagedCheckpointError:
        return None


def _reports(run: Remote) -> dict[str, Any] | None:
    found = _snapshot(run)
    return found.reports if found else None


def _report_of(folder: Remote) -> dict[str, Any] | None:
    """Ray's entry for a folder that the user named with `checkpoint_dir_name`, under the empty name."""
    parent, name = posixpath.split(folder.backend.root)
    with suppress(StorageError):  # a role may be limited to the folder's own prefix
        if parent and name in (reports := _reports(Remote(folder.backend.at(parent), folder.retry)) or {}):
            return {"": reports[name]}
    return None


def _is_checkpoint_folder(remote: Remote, children: Collection[str]) -> bool:
    return layouts.STATE in children or (
        names.DEFAULT_FOLDER in children
        and (names.MANIFEST in children or layouts.STATE in remote.children(names.DEFAULT_FOLDER))
    )
