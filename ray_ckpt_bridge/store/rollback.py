"""Rolling a run back: one of its checkpoints becomes the newest, and the later ones are set aside where they lie."""

import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Any

from ..core import names, scores
from ..core.errors import CheckpointNotFoundError, ConfigurationError, DamagedCheckpointError
from ..core.units import some
from . import catalog
from .catalog import StoredCheckpoint
from .copies import replica
from .records import claims, heartbeat, ray_list, rollbacks
from .run_folder import RunFolder
from .selection import choice, history
from .selection.selector import Selector
from .transfer.remote import Progress, Remote

Find = Callable[[str], StoredCheckpoint | None]  # a folder or a kept copy of it, set aside or not


@dataclass(frozen=True)
class Rollback:
    checkpoint: StoredCheckpoint  # the next resume starts here
    set_aside: list[str] = field(default_factory=list)  # folders, oldest first
    brought_back: list[str] = field(default_factory=list)  # that an earlier rollback had set aside
    warnings: list[str] = field(default_factory=list)
    record: rollbacks.Record | None = field(default=None, repr=False)  # None if the run is there already
    reports: dict[str, Any] = field(default_factory=dict, repr=False)  # what Ray's list gains


def plan(run: RunFolder, step: int | None, stage: int | None, undo: bool) -> Rollback:
    """Repeating a call never goes back any further."""
    if (step is not None) == undo or (undo and stage is not None):
        raise ConfigurationError(
            "Say where to go, in one way: --to STEP, with --stage if need be, or --undo (in Python step=, stage= and "
            "undo=True)."
        )
    remote, records = run.remote, rollbacks.read_all(run.remote)
    before = records[-1].set_aside if records else {}
    known = ray_list.read(remote)  # raises if it is unreadable, as it could not be updated
    reports = {**{name: each for name, each in before.items() if each is not None}, **(known.reports if known else {})}
    children, copies = remote.children(), catalog.folders_below(remote, names.KEPT)
    present = {*children, *map(names.folder_of, copies)}
    folders = catalog.newest_first(present, reports)[::-1]
    if any(map(names.is_numbered, folders)):
        raise ConfigurationError(
            f"{run.uri} is a run of Ray Train V1, which chooses its checkpoint by itself. Start a new run from the "
            "older checkpoint, with resume_from_checkpoint."
        )

    def find(folder: str) -> StoredCheckpoint | None:
        paths = [folder] * (folder in children) + [path for path in copies if names.folder_of(path) == folder]
        found = [*catalog.inspect_all(remote, paths, reports)]
        return next((each for each in found if each.usable), found[0] if found else None)

    target = _before_the_last(run, records, find) if step is None else _of_step(run, step, stage, before, find)
    _require_resumable(run, target)
    # What was set aside when the target was saved is no ancestor of it.
    ours = names.parse(target.folder)
    then = [record.set_aside for record in records if ours and record.attempt < ours.claim.attempt]
    unwanted = {*folders[folders.index(target.folder) + 1 :], *(then[-1] if then else ())} - {target.folder}
    after = {name: reports.get(name) for name in folders if name in unwanted}
    back = [name for name in folders if name in before and name not in after]
    gained = {name: before[name] for name in back if before[name] is not None and name in children}
    if target.folder not in reports:
        gained[target.folder] = scores.for_ray(target.contents)

    result = Rollback(target, [name for name in after if name not in before], back, reports=gained)
    if not (result.set_aside or back):
        return result
    newest = next((each for each in run.newest_first() if each.usable), target)
    now, attempt = datetime.now(timezone.utc).isoformat(timespec="seconds"), _newest_attempt(remote)
    saved = target.contents
    record = rollbacks.Record(now, attempt, saved.step, saved.stage, target.folder, newest.folder, undo, after)
    return replace(result, warnings=_consequences(run, target, present), record=record)


def _newest_attempt(run: Remote) -> int:
    return max((claim.attempt for claim in [*claims.listed(run), *claims.in_names(run)]), default=0)


def _of_step(run: RunFolder, step: int, stage: int | None, aside: Collection[str], find: Find) -> StoredCheckpoint:
    """Among the run's checkpoints, or else among those that are set aside."""
    try:
        return choice.get(run, Selector(step, stage=stage))
    except CheckpointNotFoundError:
        candidates = [name for name in aside if not (ours := names.parse(name)) or ours.step == step]
        found = [each for each in map(find, candidates) if each and each.usable and each.step == step]
        if not (found := [each for each in found if stage in (None, each.stage)]):
            raise
        history.refuse_if_ambiguous(found, step)
        return found[-1]


def _before_the_last(run: RunFolder, records: list[rollbacks.Record], find: Find) -> StoredCheckpoint:
    if not records:
        raise CheckpointNotFoundError(f"{run.uri} has not been rolled back, so there is nothing to undo.")
    last = records[-1]
    if last.undo and last.attempt < _newest_attempt(run.remote):
        raise CheckpointNotFoundError(f"The last rollback of {run.uri} is undone already. Name a step, with --to.")
    folder = last.checkpoint if last.undo else last.before
    if not (found := find(folder)):
        raise CheckpointNotFoundError(
            f"{run.remote.uri(folder)}, the newest checkpoint before the rollback, was deleted. Name a step, with --to."
        )
    return found


def _require_resumable(run: RunFolder, target: StoredCheckpoint) -> None:
    """Or the next resume would pass over it, and start from another step."""
    if problems := run.verify(target.require_usable(), quick=True):
        raise DamagedCheckpointError(f"{target.label.capitalize()} is damaged: {problems[0]}. Choose another step.")
    if target.plain or not choice.can_resume(target):
        raise ConfigurationError(
            f"{target.uri} lacks the training state that a resume needs. Choose another step; `ray-ckpt ls --json` "
            "says which are resumable."
        )


def _consequences(run: RunFolder, target: StoredCheckpoint, present: Collection[str]) -> list[str]:
    saved, warnings = target.contents, []
    if saved.best_name and saved.best_name not in present and not saved.state.get("best_run"):
        warnings.append(f"Its best checkpoint, of step {saved.best_step}, was deleted. The next best takes its place.")
    paths = catalog.folders_below(run.remote, names.EXPORTS)
    later = {path.split("/")[1] for path in paths if names.order(path.split("/")[2]) > names.order(target.folder)}
    if later:
        warnings.append(
            f"These exports are of later steps, and stay until the job exports again: {some(sorted(later))}."
        )
    return warnings


def stop_the_job(run: Remote, force: bool) -> None:
    """Refuse a live run. Under `force`, claim it instead, which ends its job before that commits again."""
    if not force:
        heartbeat.refuse_if_live(run)
    elif (beat := heartbeat.read(run)) and beat.is_fresh:
        claims.take(run, names.ROLLBACK_ID + uuid.uuid4().hex[:6])


def carry_out(run: Remote, rollback: Rollback, progress: Progress) -> None:
    """Writing the record is the rollback. A resume puts Ray's list right, if an interruption has left that undone."""
    target = rollback.checkpoint
    if target.kept:  # a resume would prefer an older checkpoint to a kept copy
        replica.make(run, target, run, target.folder, True, progress)
    if rollback.record:
        _change_rays_list(run, rollback, ())
        rollbacks.add(run, rollback.record)
    _change_rays_list(run, rollback, rollbacks.set_aside(run))


def _change_rays_list(run: Remote, rollback: Rollback, lost: Collection[str]) -> None:
    if known := ray_list.read(run):
        wanted = known.without(lost)
        if not rollback.reports.keys() <= {*wanted.names}:
            reports = rollback.reports | wanted.reports
            oldest_first = catalog.newest_first(reports, reports)[::-1]
            wanted = wanted.holding(
                {name: reports[name] for name in oldest_first}, rollback.checkpoint.contents.ranking
            )
        if wanted.names != known.names:
            run.write(ray_list.FILE, wanted.dumps())
