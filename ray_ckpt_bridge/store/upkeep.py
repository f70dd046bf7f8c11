"""Looking after a run's folder: mending Ray's list, and saying why a place has no checkpoint."""

import os
import posixpath
import re
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ..core import names
from ..core.errors import CheckpointNotFoundError, ConfigurationError, DamagedCheckpointError, StorageError
from ..core.log import logger
from ..core.units import some
from .catalog import StoredCheckpoint
from .garbage import Garbage  # noqa: F401  pickles of release 0.1.0 name it here
from .records import snapshot
from .records.snapshot import Snapshot
from .transfer.remote import Remote


@dataclass(frozen=True)
class Repair:
    dropped: dict[str, str] = field(default_factory=dict)  # the reason, by the name that leaves Ray's list
    rebuilt: str | None = None  # why the list is made anew from the manifests
    mended: Snapshot | None = None
    backup: str | None = None  # where the old list was copied
    seen: bytes | None = field(default=None, repr=False)  # the list that the plan was made from

    def __bool__(self) -> bool:
        return self.mended is not None


def unlist_deleted(run: Remote) -> None:
    """Read Ray's list again after changing the run: of two commands at once, each may write back the other's folder.

    Each does this after its last write and its last deletion, so whichever ends last leaves the list right.
    """
    while (known := snapshot.read(run)) and (lost := _lost(run, known)):
        if (now := snapshot.read(run)) and (lost := sorted(set(lost).intersection(now.names))):
            run.write(snapshot.FILE, now.without(lost).dumps())
            logger.warning(f"Took {some(lost)} off Ray's list too: deleted by another command, or lost earlier.")


def _lost(run: Remote, known: Snapshot) -> list[str]:
    present = set(run.children())
    return [name for name in known.names if name not in present and not run.children(name)]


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
        dropped = {name: f"{run.uri(name)} is gone" for name in _lost(run, known)}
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
    unlist_deleted(run)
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
    if re.search(r"%[0-9A-Fa-f]{2}|\s$", place.backend.root):
        hint += " A name is read as it is written: %20 is no space, and a space at its end counts."
    return CheckpointNotFoundError(f"Nothing is stored at {place.uri()}. {hint}")
