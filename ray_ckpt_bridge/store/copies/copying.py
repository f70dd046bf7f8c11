"""Copying a run, or one checkpoint with all that its resume needs, to another run's place."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ...core import names
from ...core.errors import CheckpointNotFoundError, ConfigurationError, DamagedCheckpointError
from ...core.units import some
from .. import catalog
from ..backends.backend import join
from ..catalog import StoredCheckpoint
from ..records import claims, heartbeat, snapshot
from ..selection import history, ranking
from ..transfer.copy import in_one_store
from ..transfer.remote import Progress, Remote
from . import keeping, replica

if TYPE_CHECKING:
    from ..checkpoints import CheckpointStore

Plan = dict[str, StoredCheckpoint]  # what goes to each path below the destination, in the order of copying
_ROUNDS = 3  # of catching up with a live job whose retention is quicker than the copy
_OURS = (names.ATTEMPTS, names.KEPT, names.EXPORTS)


@dataclass(frozen=True)
class Copy:
    uri: str
    copied: dict[str, int] = field(default_factory=dict)  # size by path below the destination
    present: dict[str, int] = field(default_factory=dict)  # those that were there already
    deleted: list[str] = field(default_factory=list)  # by a live job's retention, before their turn
    left: list[str] = field(default_factory=list)  # what lies in the run, and is no checkpoint or record of it


def plan(run: CheckpointStore, one: StoredCheckpoint | None) -> Plan:
    """`one` is named by its path below the run. The newest goes first: retention comes for it last."""
    if one is None:
        exports = catalog.inspect_all(run.remote, catalog.folders_below(run.remote, names.EXPORTS)[::-1], ())
        found = [*run.list()[::-1], *run.kept()[::-1], *exports]
        return {each.name: each for each in found if each.status != "incomplete"}
    if one.name.startswith(f"{names.EXPORTS}/"):
        return {one.name: one}
    return {one.folder: one, **dict(_needed_by(run, one))}


def _needed_by(run: CheckpointStore, one: StoredCheckpoint) -> Iterator[tuple[str, StoredCheckpoint]]:
    """Its best checkpoint, and the last and best of each earlier stage, through which a restart passes."""
    line = [found for found in history.merged(run.list(), run.kept()) if found.usable]
    line = [found for found in line if names.order(found.name) < names.order(one.name)]
    lasts = {found.contents.stage: found for found in line if found.contents.stage < one.contents.stage}
    for stage, last in [(None, one), *lasts.items()]:
        if stage is not None:
            yield join(names.KEPT, keeping.stage_name(stage, "last"), last.folder), last
        manifest = last.contents
        if manifest.best_step in (None, manifest.step) or manifest.state.get("best_run"):
            continue
        for best in ranking.locate(run, manifest.best_step or 0, manifest.best_name, manifest.stage):
            if best.usable:
                kept = best.name if stage is None else join(names.KEPT, keeping.stage_name(stage, "best"), best.folder)
                yield kept, best
                break


def copy(
    run: CheckpointStore, one: StoredCheckpoint | None, to: CheckpointStore, quick: bool, progress: Progress
) -> Copy:
    source, target = run.remote, to.remote
    known = snapshot.read(source)
    todo = plan(run, one)
    if not todo:
        raise run.not_found()
    if "" in todo:
        raise ConfigurationError(f"{run.uri} is not in a run. Fetch it with `ray-ckpt pull`.")
    _refuse_another_run(run, to)
    result, damage = Copy(to.uri), {}
    for _ in range(_ROUNDS):
        missed = len(result.deleted)
        for path, found in todo.items():
            try:
                is_new = replica.make(source, replace(found, manifest=found.contents), target, path, quick, progress)
                (result.copied if is_new else result.present)[path] = found.contents.size
            except DamagedCheckpointError as error:
                damage[path] = str(error)
            except CheckpointNotFoundError:
                if one:
                    raise
                result.deleted.append(path)
        if len(result.deleted) == missed:
            break
        known, settled = snapshot.read(source), {*result.copied, *result.present, *result.deleted, *damage}
        todo = {path: found for path, found in plan(run, None).items() if path not in settled}

    done = {*result.copied, *result.present}
    if done:
        _copy_records(source, target, done, known)
    if damage:
        others = f" The other {len(done)} are whole in {to.uri}." if done else ""
        raise DamagedCheckpointError(f"{len(damage)} could not be copied.{others} {next(iter(damage.values()))}")
    if not done:
        raise CheckpointNotFoundError(
            f"The job in {run.uri} deletes its checkpoints faster than they are copied. Keep one with `ray-ckpt "
            "keep --quick`, and copy that."
        )
    return result if one else replace(result, left=_strangers(source.children(), done))


def _copy_records(source: Remote, target: Remote, done: set[str], known: snapshot.Snapshot | None) -> None:
    """The attempts, which tell the copy from another run, and then Ray's list, of the folders that are there."""
    for parent in {posixpath.dirname(path) for path in done}:
        for name in source.children(parent):
            if name.endswith(names.OUTRANKED) and join(parent, name.removesuffix(names.OUTRANKED)) in done:
                target.write(join(parent, name), b"")
    for claim in sorted(set(claims.listed(source)).difference(claims.listed(target))):
        target.write(join(names.ATTEMPTS, str(claim)), b"")
    if known is None:
        return
    theirs: list[str] = []
    with suppress(DamagedCheckpointError):
        theirs = there.names if (there := snapshot.read(target)) else []
    if max(map(names.order, theirs), default=names.order("")) > max(map(names.order, ["", *known.names])):
        return  # an old copy is being put back into a run that has gone further
    listed = known.without([name for name in known.names if name not in done and name not in theirs])
    if listed.names:
        target.write(snapshot.FILE, listed.dumps())


def _refuse_another_run(run: CheckpointStore, to: CheckpointStore) -> None:
    """The destination is empty, or holds nothing but what this run's attempts saved."""
    source, target = run.remote, to.remote
    first, second = (os.path.realpath(uri) if os.path.isabs(uri) else uri for uri in (run.uri, to.remote.uri()))
    if f"{second}/".startswith(f"{first}/") and (in_one_store(source, target) or not source.backend.parts):
        raise ConfigurationError(f"{to.uri} is within {run.uri}. To copy inside a run, use `ray-ckpt keep`.")
    if to.only or to.owner()[1]:
        raise ConfigurationError(f"{to.uri} is a place within a run. Copy to <storage_path>/<run name>.")
    children, own = target.children(), set(source.children())
    ours, theirs = ({*claims.listed(each), *claims.in_names(each)} for each in (source, target))
    foreign = [] if ours & theirs else [name for name in children if names.is_checkpoint(name) and name not in own]
    if theirs - ours or foreign:
        raise ConfigurationError(
            f"{to.uri} holds another run, or one that has been trained on since it was copied. Choose a new name, "
            "or remove it with `ray-ckpt rm --all`."
        )
    if not ours & theirs and (others := _strangers(children, own)):
        name = posixpath.basename(source.backend.root)
        raise ConfigurationError(
            f"{to.uri} already holds {some(others, 3)}. Name the new run itself, such as {target.uri(name)}."
        )
    if (beat := heartbeat.read(target)) and beat.is_fresh:
        raise ConfigurationError(f"A job is running in {to.uri}. Stop it and wait a minute, or choose a new name.")


def _strangers(children: list[str], known: set[str]) -> list[str]:
    def is_ours(name: str) -> bool:
        is_record = name in _OURS or name.startswith((".", snapshot.FILE))
        return is_record or name in known or names.is_checkpoint(name.removesuffix(names.OUTRANKED))

    return [name for name in children if not is_ours(name)]
