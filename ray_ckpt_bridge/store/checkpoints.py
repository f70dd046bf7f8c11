"""`CheckpointStore`: a run in storage, with no cluster running."""

from __future__ import annotations

import builtins
import copy
import os
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ..core import layouts, names
from ..core.errors import CheckpointNotFoundError, ConfigurationError, DamagedCheckpointError
from ..core.units import Duration, seconds, some
from . import catalog, choice, snapshot, upkeep
from .backends import location
from .backends.backend import Backend, join
from .catalog import StoredCheckpoint
from .commit import size_problems
from .transfer import download
from .transfer.download import Spans
from .transfer.remote import Progress, Remote, no_progress
from .transfer.retry import QUICK_TIMEOUT, Retrier


def patience_for(timeout: float) -> float:
    """How long one socket may stay silent before its request is tried again."""
    return min(60.0, max(2.0, timeout / 2))


class CheckpointStore:
    """The checkpoints of one run.

    `uri` is `<storage_path>/<run name>`, as an `s3://` URI or a path, or a path within `filesystem`
    (pyarrow or fsspec). Given one checkpoint's own folder, the store shows just that checkpoint.
    `timeout` is how long a passing fault is retried.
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
        patience = patience_for(retry.timeout)
        if filesystem is not None:
            backend = location.from_filesystem(filesystem, os.fspath(uri).strip(), patience)
        else:
            backend = location.from_uri(uri, patience, endpoint_url, profile)
            # Ray decodes %20 in a storage_path but not in a run's name, so either may be meant.
            if re.search(r"%[0-9A-Fa-f]{2}", backend.root) and not Remote(backend, retry).children():
                backend = _decoded(backend, retry)
        self._open(Remote(backend, retry))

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

    def exists(self) -> bool:
        """Whether anything at all is stored here. A run that has started exists before its first save."""
        return bool(self.remote.children(self.only or ""))

    def listed_by_ray(self) -> builtins.list[str] | None:
        """The folders that Ray's snapshot names; None if there is no readable snapshot."""
        try:
            found = snapshot.read(self.remote)
        except DamagedCheckpointError:
            return None
        return found.names if found else None

    def newest_first(self, listed: Collection[str] | None = None) -> Iterator[StoredCheckpoint]:
        """Every checkpoint folder, read as it is asked for. `listed` stands in for Ray's snapshot."""
        return self._scan_live() if listed is None else self._scan(listed)

    def _scan_live(self) -> Iterator[StoredCheckpoint]:
        """What looks like damage may be a running job's retention. Then Ray's list has changed: look again."""
        seen: set[str] = set()
        listed = self.listed_by_ray()
        while True:
            for found in self._scan(listed, seen):
                if found.status == "damaged" and listed and found.name in listed:
                    now = self.listed_by_ray()
                    if now is not None and found.name not in now:
                        listed = now
                        break
                seen.add(found.name)
                yield found
            else:
                return

    def _scan(self, listed: Collection[str] | None, skip: Collection[str] = ()) -> Iterator[StoredCheckpoint]:
        children = self.remote.children()
        folders = [name for name in children if names.is_checkpoint(name) and self.only in (None, name)]
        if not folders and not self.only and _is_checkpoint_folder(self.remote, children):
            return iter([catalog.inspect(self.remote, "", None)])  # copied or renamed
        folders += [name for name in listed or () if name not in children and self.only in (None, name)]
        folders = sorted(filter(names.is_checkpoint, set(folders).difference(skip)), key=names.order, reverse=True)
        return catalog.inspect_all(self.remote, folders, listed)

    def list(self) -> builtins.list[StoredCheckpoint]:
        """Every checkpoint folder, usable or not, oldest first."""
        return sorted(self.newest_first(), key=lambda found: names.order(found.name))

    def latest(self) -> StoredCheckpoint | None:
        """The newest usable checkpoint. None if the run has none yet; an error if it has only damaged ones."""
        return choice.latest(self)

    def best(self, metric: str | None = None, mode: str = "min") -> StoredCheckpoint | None:
        """The best by `metric`; by default the Trainer's own best, or else the best by Ray's ranking."""
        return choice.best_of(self.list(), metric, mode)

    def get(self, step: int | None = None, *, best: bool = False) -> StoredCheckpoint:
        """The newest checkpoint, the newest of a step, or the best; an error that says what exists if none."""
        return choice.get(self, step, best=best)

    def not_found(self) -> CheckpointNotFoundError:
        """The error for a place with no checkpoint, naming what is there or next to it."""
        return upkeep.describe_absence(self.remote.below(self.only or ""))

    def exports(self) -> builtins.list[str]:
        return self.remote.children(names.EXPORTS)

    def export(self, name: str = "model") -> CheckpointStore:
        """The versions of one export, as a store of their own."""
        name = names.export_name(name)
        if name not in (known := self.exports()):
            have = f"Its exports: {some(known)}." if known else "It has no exports."
            raise CheckpointNotFoundError(f"{self.remote.uri()} has no export {name!r}. {have}")
        return CheckpointStore.over(self.remote.below(join(names.EXPORTS, name)))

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
        progress: Progress = no_progress,
    ) -> Path:
        """Put the Trainer's files directly in `to`, verified. An interrupted download continues.

        `weights_only` leaves out training state; where only sharded weights exist, it fetches those shards.
        """
        paths = [entry.path for entry in checkpoint.contents.files]
        if weights_only:
            paths = layouts.for_inference(paths) + layouts.weight_shards(paths)
        folder = Path(to).expanduser().absolute()
        self.fetch(checkpoint, paths, folder, overwrite=overwrite, progress=progress)
        return folder

    def fetch(
        self,
        checkpoint: StoredCheckpoint,
        paths: Collection[str],
        to: Path,
        *,
        overwrite: bool,
        keep: Collection[str] = (),
        hints: Sequence[Path] = (),
        spans: Spans | None = None,
        progress: Progress = no_progress,
    ) -> int:
        """Download some of a checkpoint's files, and return how many bytes crossed the network."""
        manifest, wanted = checkpoint.contents, set(paths)
        root = self.remote.uri()
        if os.path.isabs(root) and to.resolve().is_relative_to(Path(root).resolve()):
            inside = to.resolve().relative_to(Path(root).resolve()).parts
            if not checkpoint.name or (inside and (names.is_checkpoint(inside[0]) or inside[0] == names.EXPORTS)):
                raise ConfigurationError(f"{to} is inside a stored checkpoint. Choose a folder outside {root}.")
        entries = [entry for entry in manifest.files if entry.path in wanted]
        return download.download(
            self._files_of(checkpoint),
            entries,
            to,
            overwrite=overwrite,
            keep=[*keep, *(entry.path for entry in manifest.files)],
            hints=hints,
            spans=spans,
            progress=progress,
        )

    def collect_garbage(self, *, dry_run: bool = False) -> upkeep.Garbage:
        """Remove what superseded attempts left unfinished. Safe beside a live job."""
        garbage = upkeep.find_garbage(self.remote)
        if not dry_run:
            upkeep.collect(self.remote, garbage)
        return garbage

    def repair(self, *, dry_run: bool = False, quick: bool = False, progress: Progress = no_progress) -> upkeep.Repair:
        """Take lost and damaged checkpoints off Ray's list, or rebuild the list. Stop the job first."""
        plan = upkeep.plan_repair(
            self.remote, self.run.list, lambda found: self.verify(found, quick=quick, progress=progress)
        )
        return plan if dry_run else upkeep.apply_repair(self.remote, plan)

    def _files_of(self, checkpoint: StoredCheckpoint) -> Remote:
        return self.remote.below(join(checkpoint.name, checkpoint.contents.folder))


def _is_checkpoint_folder(remote: Remote, children: Collection[str]) -> bool:
    return layouts.STATE in children or (
        names.DEFAULT_FOLDER in children
        and (names.MANIFEST in children or layouts.STATE in remote.children(names.DEFAULT_FOLDER))
    )


def _decoded(backend: Backend, retry: Retrier) -> Backend:
    """The path with its leading folders decoded, as many as it takes for something to be there."""
    parts = backend.root.split("/")
    for count in range(len(parts), 0, -1):
        candidate = backend.at("/".join([*map(unquote, parts[:count]), *parts[count:]]))
        if Remote(candidate, retry).children():
            return candidate
    return backend
