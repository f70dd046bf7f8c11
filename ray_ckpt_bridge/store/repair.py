"""Repair Ray's list of checkpoints: drop lost and damaged folders from it, or rebuild it from the manifests."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ..core import names
from ..core.errors import ConfigurationError, DamagedCheckpointError
from ..core.log import logger
from ..core.units import some
from .catalog import StoredCheckpoint
from .records import ray_list
from .records.ray_list import RayList
from .transfer.remote import Remote


@dataclass(frozen=True)
class Repair:
    dropped: dict[str, str] = field(default_factory=dict)  # the reason, by the name that leaves Ray's list
    rebuilt: str | None = None  # why the list is rebuilt from the manifests
    new_list: RayList | None = None
    backup: str | None = None  # where the old list was copied
    seen: bytes | None = field(default=None, repr=False)  # the list that the plan was made from

    def __bool__(self) -> bool:
        return self.new_list is not None


def unlist_deleted(run: Remote) -> None:
    """Drop deleted folders from Ray's list. Of two concurrent commands, each may list again what the other deleted.

    Each command calls this after its last write and deletion, so the one that ends last leaves the list correct.
    """
    while (known := ray_list.read(run)) and (lost := _lost(run, known)):
        if (now := ray_list.read(run)) and (lost := sorted(set(lost).intersection(now.names))):
            run.write(ray_list.FILE, now.without(lost).dumps())
            logger.warning(f"Took {some(lost)} off Ray's list too: deleted by another command, or lost earlier.")


def _lost(run: Remote, known: RayList) -> list[str]:
    present = set(run.children())
    return [name for name in known.names if name not in present and not run.children(name)]


def plan_repair(
    run: Remote,
    checkpoints: Callable[[], list[StoredCheckpoint]],
    verify: Callable[[StoredCheckpoint], list[str]] | None,
) -> Repair:
    """With no `verify`, repair only what keeps Ray from starting: lost folders, and a lost or broken list."""
    seen = _stored_list(run)
    try:
        known, broken = ray_list.read(run), False
    except DamagedCheckpointError:
        known, broken = None, True

    if known is not None:
        dropped = {name: f"{run.uri(name)} is gone" for name in _lost(run, known)}
        if verify:
            for found in checkpoints():
                is_trainers = found.usable or found.status == "damaged"  # not some other report of the user's
                if found.name in known.names and is_trainers and (problems := verify(found)):
                    dropped.setdefault(found.name, problems[0])
        if dropped and (now := ray_list.read(run)):  # retention takes a name off the list before it deletes
            dropped = {name: reason for name, reason in dropped.items() if name in now.names}
        return Repair(dropped, new_list=known.without(dropped), seen=seen) if dropped else Repair()

    found_all = [found for found in checkpoints() if found.name and not names.is_numbered(found.name)]
    good = [found for found in found_all if found.usable and not (verify and verify(found))]
    # With no list, a folder that Ray's own callback wrote may be an upload that never finished.
    good = [found for found in good if found.status == "committed"]
    if good:
        new_list = RayList.of([(found.name, found.contents) for found in good])
        return Repair(rebuilt="it is unreadable" if broken else "it is missing", new_list=new_list, seen=seen)
    if broken:
        raise DamagedCheckpointError(
            f"{run.uri(ray_list.FILE)} is unreadable, and the run has no intact commit to rebuild it from. Use "
            "a new run name, with resume_from_checkpoint set to a checkpoint that you trust."
        )
    return Repair()


def apply_repair(run: Remote, plan: Repair) -> Repair:
    if plan.new_list is None:
        return plan
    _refuse_if_changed(run, plan)
    if (old := run.read(ray_list.FILE, ray_list.MAX_BYTES)) is not None:
        backup = f"{ray_list.FILE}.{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:6]}.bak"
        run.write(backup, old)
        plan = replace(plan, backup=run.uri(backup))
        _refuse_if_changed(run, plan)
    run.write(ray_list.FILE, plan.new_list.dumps())  # type: ignore[union-attr]
    unlist_deleted(run)
    return plan


def _stored_list(run: Remote) -> bytes:
    return run.read(ray_list.FILE, ray_list.MAX_BYTES) or b""


def _refuse_if_changed(run: Remote, plan: Repair) -> None:
    if plan.seen is not None and plan.seen != _stored_list(run):
        raise ConfigurationError(
            f"{run.uri(ray_list.FILE)} changed meanwhile, so a job is running there, and it was left as it is. "
            "Stop the job, then try again."
        )
