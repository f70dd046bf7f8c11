"""`RunFolder`: list and verify what a run's folder holds. Selecting, copying and removing are built on top of it."""

from __future__ import annotations

import builtins
import copy
import os
import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..core import layouts, names
from ..core.errors import CheckpointNotFoundError, ConfigurationError, StorageError
from ..core.units import some
from . import catalog
from .backends.backend import join
from .catalog import StoredCheckpoint
from .records import ray_list, rollbacks
from .records.commit import size_problems
from .transfer import blocks
from .transfer.remote import Progress, Remote, no_progress

if TYPE_CHECKING:
    from typing_extensions import Self

_RUN_MARKERS = (names.ATTEMPTS, ray_list.FILE, names.RAY_MARKER)


def is_run(children: Collection[str]) -> bool:
    """Whether a folder with these entries is a run, including a run that has not saved yet."""
    return any(name in _RUN_MARKERS or names.is_checkpoint(name) for name in children)


class RunFolder:
    """Opened on one checkpoint's folder, it shows only that checkpoint. `remote` is the run's folder either way."""

    def __init__(self, remote: Remote, typed: str = "") -> None:
        """`typed` is the location as the user wrote it, for error messages."""
        self.remote, self._typed = remote, typed
        self.only: str | None = None  # the name of the one checkpoint that is shown
        self.is_export = False
        parent, last = posixpath.split(remote.backend.root)
        if last in (names.DEFAULT_FOLDER, names.MANIFEST):
            parent, last = posixpath.split(parent)
        if names.is_checkpoint(last):
            self.only, self.remote = last, remote.at(parent)

    @classmethod
    def over(cls, remote: Remote) -> Self:
        """Open a folder through an existing connection, whatever arguments a subclass's constructor takes."""
        folder = cls.__new__(cls)
        RunFolder.__init__(folder, remote)
        return folder

    @property
    def uri(self) -> str:
        return self.remote.uri(self.only or "")

    @property
    def run(self) -> Self:
        """The whole run, even if this was opened on one checkpoint."""
        whole = copy.copy(self)
        whole.only = None
        return whole

    def owner(self) -> tuple[Self, str]:
        """The enclosing run, and the path from it to here: "kept/<name>", "exports/<name>" or ""."""
        above, name = posixpath.split(self.remote.backend.root)
        root, subfolder = posixpath.split(above)
        if subfolder in names.SUBFOLDERS and root and set(_RUN_MARKERS).isdisjoint(self.remote.children()):
            run = self.remote.at(root)
            if is_run(run.children_if_allowed()):
                return self.over(run), join(subfolder, name)
        return self.run, ""

    def exists(self) -> bool:
        """Whether anything at all is stored here. A run that has started exists before its first save."""
        return bool(self.remote.children(self.only or ""))

    def listed_by_ray(self) -> builtins.list[str] | None:
        """The folders in Ray's list of checkpoints; None if the list is absent or unreadable."""
        known = ray_list.read_if_intact(self.remote)
        return known.names if known else None

    def newest_first(
        self, listed: Collection[str] | None = None, *, skip: Collection[str] = ()
    ) -> Iterator[StoredCheckpoint]:
        """Every checkpoint folder, read lazily. `listed` is used in place of Ray's stored list."""
        return self._scan_live(set(skip)) if listed is None else self._scan(listed, skip)

    def list(self) -> builtins.list[StoredCheckpoint]:
        """Every checkpoint folder, usable or not, oldest first."""
        while True:
            listed = _reports(self.remote)
            checkpoints = [*self._scan(listed)]
            if not any(self._was_deleted_by_retention(found, listed) for found in checkpoints):
                return checkpoints[::-1]

    def kept(self, *, skip: Collection[str] = ()) -> builtins.list[StoredCheckpoint]:
        """The kept copies, usable or not, oldest first. `list` leaves them out. `skip` names their originals."""
        copies = [] if self.only or self.is_export else catalog.kept(self.remote, skip=skip)
        aside = rollbacks.set_aside(self.remote) if copies else {}
        return [found for found in copies if found.folder not in aside]

    def set_aside(self) -> builtins.list[str]:
        """The folders that a rollback has set aside, oldest first. No other method shows them, or their copies."""
        if not (aside := rollbacks.set_aside(self.remote)):
            return []
        present = {*self.remote.children(), *map(names.folder_of, catalog.folders_below(self.remote, names.KEPT))}
        return [name for name in aside if name in present]

    def exports(self) -> builtins.list[str]:
        return self.remote.children(names.EXPORTS)

    def export(self, name: str = "model") -> Self:
        """The versions of one export, as a store of their own."""
        name = names.export_name(name)
        if name not in (known := self.exports()):
            if not self.run.exists():
                raise self.not_found()
            have = f"Its exports: {some(known)}." if known else "It has no exports."
            raise CheckpointNotFoundError(f"{self.remote.uri()} has no export {name!r}. {have}")
        versions = self.over(self.remote.below(join(names.EXPORTS, name)))
        versions.is_export = True
        return versions

    def verify(
        self, checkpoint: StoredCheckpoint, *, quick: bool = False, progress: Progress = no_progress
    ) -> builtins.list[str]:
        """One line for each damaged file; none if it is intact. Uses no disk. `quick` checks sizes only."""
        if not checkpoint.usable:
            return [checkpoint.problem or f"{checkpoint.uri} is {checkpoint.status}"]
        problems = size_problems(self.remote, checkpoint.name, checkpoint.contents)
        if quick or problems:
            return problems
        return blocks.check(self.files_of(checkpoint), checkpoint.contents.files, progress)

    def files_of(self, checkpoint: StoredCheckpoint) -> Remote:
        """The folder that the paths in the checkpoint's manifest are relative to."""
        return self.remote.below(join(checkpoint.name, checkpoint.contents.folder))

    def in_run(self, checkpoint: StoredCheckpoint) -> StoredCheckpoint:
        """A usable checkpoint of this folder, renamed to its path below the `owner`."""
        if not isinstance(checkpoint, StoredCheckpoint) or checkpoint.uri != self.remote.uri(checkpoint.name):
            raise ConfigurationError(
                f"{getattr(checkpoint, 'uri', checkpoint)!r:.200} is not a checkpoint of {self.uri}. Pass one that "
                "this store gave, such as store.get(500)."
            )
        return replace(checkpoint.require_usable(), name=join(self.owner()[1], checkpoint.name))

    def not_found(self) -> CheckpointNotFoundError:
        """The error for a location with no checkpoint. It names what is there, or the likely mistake."""
        folder = self.remote.below(self.only or "")
        children = folder.children()
        if names.ATTEMPTS in children or any(map(names.is_checkpoint, children)):
            return CheckpointNotFoundError(f"{folder.uri()} has no committed checkpoint yet.")
        if children:
            return CheckpointNotFoundError(
                f"{folder.uri()} has no checkpoint. A run is <storage_path>/<run name>; here are: {some(children)}."
            )
        hint = _likely_mistake(folder, self._typed)
        if re.search(r"%[0-9A-Fa-f]{2}|\s$", folder.backend.root):
            hint += " A name is read as it is written: %20 is no space, and a space at its end counts."
        return CheckpointNotFoundError(f"Nothing is stored at {folder.uri()}. {hint}")

    def _scan_live(self, seen: set[str]) -> Iterator[StoredCheckpoint]:
        while True:
            listed = _reports(self.remote)
            for found in self._scan(listed, seen):
                if self._was_deleted_by_retention(found, listed):
                    break
                seen.add(found.name)
                yield found
            else:
                return

    def _was_deleted_by_retention(self, found: StoredCheckpoint, listed: Collection[str] | None) -> bool:
        """A checkpoint that a running job is deleting looks damaged, but it has left Ray's list since that was read."""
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
        aside = {} if self.only else rollbacks.set_aside(self.remote, children)
        folders = [name for name in catalog.newest_first(children, listed) if name not in aside]
        folders = [name for name in folders if self.only in (None, name) and name not in skip]
        return catalog.inspect_all(self.remote, folders, listed)


def _reports(run: Remote) -> dict[str, Any] | None:
    known = ray_list.read_if_intact(run)
    return known.reports if known else None


def _report_of(folder: Remote) -> dict[str, Any] | None:
    """Ray's entry for a folder that the user named with `checkpoint_dir_name`, keyed by the empty name."""
    parent, name = posixpath.split(folder.backend.root)
    with suppress(StorageError):  # a role may be limited to the folder's own prefix
        if parent and name in (reports := _reports(folder.at(parent)) or {}):
            return {"": reports[name]}
    return None


def _is_checkpoint_folder(remote: Remote, children: Collection[str]) -> bool:
    return layouts.STATE in children or (
        names.DEFAULT_FOLDER in children
        and (names.MANIFEST in children or layouts.STATE in remote.children(names.DEFAULT_FOLDER))
    )


def _likely_mistake(absent: Remote, typed: str) -> str:
    parent, last = posixpath.split(absent.backend.root)
    if step := re.fullmatch(r"checkpoint-(\d+)", last):
        return f"That is the Trainer's local name: name the run, and pass step={step[1]} or --step {step[1]}."
    if (first := re.match(r"(\w[\w.-]*)/", typed)) and not os.path.exists(first[1]):
        return f"It was read as a local path. Ray's paths have no scheme: if {first[1]} is a bucket, put s3:// first."
    with suppress(StorageError):  # a role may be limited to the run's own prefix
        if parent and (siblings := absent.at(parent).children()):
            return f"Beside it: {some(siblings)}."
    return "Check the path: a run is <storage_path>/<run name>."
