"""Looking after a run's folder: collecting abandoned uploads and mending Ray's list."""

import os
import posixpath
import re
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from ..core import names
from ..core.errors import CheckpointNotFoundError, ConfigurationError, DamagedCheckpointError, StorageError
from ..core.units import some
from .backends.backend import OpenUpload
from .catalog import StoredCheckpoint
from .records import claims, commit, snapshot
from .records.snapshot import Snapshot
from .transfer.remote import Remote


@dataclass(frozen=True)
class Garbage:
    folders: dict[str, int] = field(default_factory=dict)  # size by path below the run
    uploads: list[OpenUpload] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.folders or self.uploads)


@dataclass(frozen=True)
class Repair:
    dropped: dict[str, str] = field(default_factory=dict)  # the reason, by the name that leaves Ray's list
    rebuilt: str | None = None  # why the list is made anew from the manifests
    mended: Snapshot | None = None
    backup: str | None = None  # where the old list was copied
    seen: bytes | None = field(default=None, repr=False)  # the list that the plan was made from

    def __bool__(self) -> bool:
        return self.mended is not None


def find_garbage(run: Remote) -> Garbage:
    """Folders with our names and no manifest, from this run's superseded attempts, that Ray does not list.

    A superseded attempt withdraws any manifest that it writes, so none of these can become a commit.
    """
    attempts = claims.listed(run)
    if not attempts:
        return Garbage()
    known = snapshot.read(run)  # if it is unreadable, garbage cannot be told from damage: that raises
    listed = set(known.names if known else ())

    def is_superseded(path: str) -> bool:
        ours = names.parse(posixpath.basename(path))
        return ours is not None and ours.claim in attempts[:-1]

    folders = {
        path: sum(stat.size for stat in run.walk(path).values())
        for path in claims.folders(run)
        if is_superseded(path) and path not in listed and names.MANIFEST not in run.children(path)
    }
    uploads: set[OpenUpload] = set()
    if parts := run.backend.parts:
        # A role may lack the right to list uploads; the bucket's lifecycle rule then removes them.
        with suppress(StorageError):
            for prefix in ["", *(key for path in folders for key in commit.announced(run, path))]:
                uploads.update(run.retry(f"list uploads in {run.uri()}", partial(parts.open_uploads, prefix)))
    return Garbage(folders, sorted(upload for upload in uploads if is_superseded(_folder_of(upload.key))))


def _folder_of(key: str) -> str:
    parts = key.split("/")
    return "/".join(parts[: 3 if parts[0] == names.EXPORTS else 1])


def collect(run: Remote, garbage: Garbage) -> None:
    if parts := run.backend.parts:
        for upload in garbage.uploads:
            run.retry(f"abort the upload of {run.uri(upload.key)}", partial(parts.abort, upload))
    for path in garbage.folders:
        run.delete_folder(path)


def abort_uploads(run: Remote, folder: str) -> None:
    """Those that a save or a copy into this folder left open."""
    if parts := run.backend.parts:
        with suppress(StorageError):  # as in `find_garbage`
            for key in commit.announced(run, folder):
                for upload in run.retry(f"list uploads in {run.uri()}", partial(parts.open_uploads, key)):
                    run.retry(f"abort the upload of {run.uri(upload.key)}", partial(parts.abort, upload))


def plan_repair(
    run: Remote,
    checkpoints: Callable[[], list[StoredCheckpoint]],
    verify: Callable[[StoredCheckpoint], list[str]] | None,
) -> Repair:
    """With no `verify`, mend only what keeps Ray from starting: lost folders, and a lost or broken list."""
    seen = _stored_list(run)
    try:
        known, broken = snapshot.read(run), False
    except DamagedCheckpointError:
        known, broken = None, True

    if known is not None:
        present = set(run.children())
        lost = [name for name in known.names if name not in present and not run.children(name)]
        dropped = {name: f"{run.uri(name)} is gone" for name in lost}
        if verify:
            for found in checkpoints():
                is_trainers = found.usable or found.status == "damaged"  # not some other report of the user's
                if found.name in known.names and is_trainers and (problems := verify(found)):
                    dropped.setdefault(found.name, problems[0])
        if dropped and (now := snapshot.read(run)):  # retention takes a name off the list before it deletes
            dropped = {name: reason for name, reason in dropped.items() if name in now.names}
        return Repair(dropped, mended=known.without(dropped), seen=seen) if dropped else Repair()

    found_all = [found for found in checkpoints() if found.name and not names.is_numbered(found.name)]
    good = [found for found in found_all if found.usable and not (verify and verify(found))]
    # Without Ray's word for it, a folder of its own callback may be an upload that never finished.
    good = [found for found in good if found.status == "committed"]
    if good:
        mended = Snapshot.of([(found.name, found.contents) for found in good])
        return Repair(rebuilt="it is unreadable" if broken else "it is missing", mended=mended, seen=seen)
    if broken:
        raise DamagedCheckpointError(
            f"{run.uri(snapshot.FILE)} is unreadable, and the run has no intact commit to rebuild it from. Use "
            "a new run name, with resume_from_checkpoint set to a checkpoint that you trust."
        )
    return Repair()


def apply_repair(run: Remote, plan: Repair) -> Repair:
    if plan.mended is None:
        return plan
    _refuse_if_changed(run, plan)
    if (old := run.read(snapshot.FILE, snapshot.MAX_BYTES)) is not None:
        backup = f"{snapshot.FILE}.{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:6]}.bak"
        run.write(backup, old)
        plan = replace(plan, backup=run.uri(backup))
        _refuse_if_changed(run, plan)
    run.write(snapshot.FILE, plan.mended.dumps())  # type: ignore[union-attr]
    return plan


def _stored_list(run: Remote) -> bytes:
    return run.read(snapshot.FILE, snapshot.MAX_BYTES) or b""


def _refuse_if_changed(run: Remote, plan: Repair) -> None:
    if plan.seen is not None and plan.seen != _stored_list(run):
        raise ConfigurationError(
            f"{run.uri(snapshot.FILE)} changed meanwhile, so a job is running there, and it was left as it is. "
            "Stop the job, then try again."
        )


def describe_absence(place: Remote, typed: str = "") -> CheckpointNotFoundError:
    """`typed` is how the user named the place."""
    children = place.children()
    if names.ATTEMPTS in children or any(map(names.is_checkpoint, children)):
        return CheckpointNotFoundError(f"{place.uri()} has no committed checkpoint yet.")
    if children:
        return CheckpointNotFoundError(
            f"{place.uri()} has no checkpoint. A run is <storage_path>/<run name>; here are: {some(children)}."
        )
    hint = "Check the path: a run is <storage_path>/<run name>."
    parent, last = posixpath.split(place.backend.root)
    first = re.match(r"(\w[\w.-]*)/", typed)
    if step := re.fullmatch(r"checkpoint-(\d+)", last):
        hint = f"That is the Trainer's local name: name the run, and pass step={step[1]} or --step {step[1]}."
    elif first and not os.path.exists(first[1]):
        hint = f"It was read as a local path. Ray's paths have no scheme: if {first[1]} is a bucket, put s3:// first."
    elif parent:
        with suppress(StorageError):  # a role may be limited to the run's own prefix
            if beside := Remote(place.backend.at(parent), place.retry).children():
                hint = f"Beside it: {some(beside)}."
    return CheckpointNotFoundError(f"Nothing is stored at {place.uri()}. {hint}")
