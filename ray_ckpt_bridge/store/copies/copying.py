"""Copying a run, or one checkpoint with all that its resume needs, to another location."""

import os
import posixpath
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from ...core import names
from ...core.errors import CheckpointNotFoundError, ConfigurationError, DamagedCheckpointError
from ...core.units import some
from .. import catalog
from ..backends import temporary
from ..backends.backend import join
from ..catalog import StoredCheckpoint
from ..records import claims, heartbeat, ray_list
from ..run_folder import RunFolder
from ..selection import history, ranking
from ..transfer.remote import Progress, Remote
from ..transfer.upload import in_one_store
from . import keeping, replica

Plan = dict[str, StoredCheckpoint]  # what goes to each path below the destination, in the order of copying
_MAX_RECORD = 1 << 30
_ROUNDS = 3  # tries, if a running job's retention deletes checkpoints during the copy
_OURS = (names.ATTEMPTS, names.KEPT, names.EXPORTS, *names.RECORDS)


@dataclass(frozen=True)
class Copy:
    uri: str
    copied: dict[str, int] = field(default_factory=dict)  # size by path below the destination
    present: dict[str, int] = field(default_factory=dict)  # those that were there already
    deleted: list[str] = field(default_factory=list)  # by a running job's retention, before they were copied
    left: list[str] = field(default_factory=list)  # in the run's folder, and neither checkpoints nor records


def plan(run: RunFolder, one: StoredCheckpoint | None) -> Plan:
    """`one` is named by its path below the run. The newest is copied first, as retention deletes it last."""
    if one is None:
        exports = catalog.inspect_all(run.remote, catalog.folders_below(run.remote, names.EXPORTS)[::-1], ())
        found = [*run.list()[::-1], *run.kept()[::-1], *exports]
        return {each.name: each for each in found if each.status != "incomplete"}
    if one.name.startswith(f"{names.EXPORTS}/"):
        return {one.name: one}
    return {one.folder: one, **dict(_needed_by(run, one))}


def _needed_by(run: RunFolder, one: StoredCheckpoint) -> Iterator[tuple[str, StoredCheckpoint]]:
    """The best checkpoint that `one` names, and the last and best of each earlier stage, which a restart loads."""
    saves = [found for found in history.merged(run.list(), run.kept()) if found.usable]
    saves = [found for found in saves if names.order(found.name) < names.order(one.name)]
    lasts = {found.contents.stage: found for found in saves if found.contents.stage < one.contents.stage}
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


def copy(run: RunFolder, one: StoredCheckpoint | None, to: RunFolder, quick: bool, progress: Progress) -> Copy:
    source, target = run.remote, to.remote
    known = ray_list.read(source)
    todo = plan(run, one)
    if not todo:
        raise run.not_found()
    if "" in todo:
        raise ConfigurationError(f"{run.uri} is not in a run. Fetch it with `ray-ckpt pull`.")
    _refuse_within_a_run(run, to)
    marks = _claim_destination(source, target, todo)
    result, damage = Copy(to.uri), {}
    for _ in range(_ROUNDS):
        missed, listed = len(result.deleted), set(known.names if known else ())
        for path, found in todo.items():
            try:
                usable = replace(found, manifest=found.contents)
                is_new = replica.make(source, usable, target, path, quick, progress, listed)
                (result.copied if is_new else result.present)[path] = found.contents.size
            except DamagedCheckpointError as error:
                damage[path] = str(error)
            except CheckpointNotFoundError:
                if one:
                    _delete_marks(target, [] if result.copied or result.present else marks)
                    raise
                result.deleted.append(path)
        if len(result.deleted) == missed:
            break
        known, settled = ray_list.read(source), {*result.copied, *result.present, *result.deleted, *damage}
        todo = {path: found for path, found in plan(run, None).items() if path not in settled}

    done = {*result.copied, *result.present}
    if done:
        _refuse_another_run(source, target, done)  # a job may have started there meanwhile
        _copy_history(source, target, is_whole=one is None)
        _copy_records(source, target, done, known)
    else:
        _delete_marks(target, marks)
    if damage:
        others = f" The other {len(done)} are whole in {to.uri}." if done else ""
        raise DamagedCheckpointError(f"{len(damage)} could not be copied.{others} {next(iter(damage.values()))}")
    if not done:
        raise CheckpointNotFoundError(
            f"The job in {run.uri} deletes its checkpoints faster than they are copied. Keep one with `ray-ckpt "
            "keep --quick`, and copy that."
        )
    if one:
        return result
    foreign = [top for top in names.RECORDS if not all(names.is_record(join(top, path)) for path in source.walk(top))]
    return replace(result, left=_unknown_entries(source.children(), done) + foreign)


def _claim_destination(source: Remote, target: Remote, todo: Plan) -> list[str]:
    """Before any checkpoint, write objects that mark the destination as this run's, and return their keys.

    These are the run's claims. A run with none is recognised by its folder names, so its first folder gets a marker.
    """
    marks: list[str] = []

    def write() -> None:
        first = next((path for path, found in todo.items() if found.usable), None)
        if claims.listed(source):
            marks.extend(_missing_claims(source, target))
        elif first and not target.children(first):
            marks.append(join(first, temporary.marker_name()))
        for key in marks:
            target.write(key, b"")

    refuse_if_taken = partial(_refuse_another_run, source, target, todo, marks)
    replica.take_name(refuse_if_taken, write, lambda: _delete_marks(target, marks))
    return marks


def _delete_marks(target: Remote, marks: list[str]) -> None:
    while marks:
        target.delete(key := marks.pop())
        if temporary.is_marker(key):
            target.drop_if_empty(posixpath.dirname(key))


def _missing_claims(source: Remote, target: Remote) -> list[str]:
    missing = set(claims.listed(source)).difference(claims.listed(target))
    return [join(names.ATTEMPTS, str(claim)) for claim in sorted(missing)]


def _copy_history(source: Remote, target: Remote, *, is_whole: bool) -> None:
    """Not the trackers' ids: a copy that is trained on must not log to the original's runs."""
    for folder in (names.ROLLBACKS, names.HISTORY, names.TENSORBOARD) if is_whole else ():
        there = target.walk(folder)
        for path, stat in sorted(source.walk(folder).items()):
            is_new = path not in there or (there[path].size < stat.size and folder != names.ROLLBACKS)
            if (
                is_new
                and names.is_record(join(folder, path))
                and (data := source.read(join(folder, path), _MAX_RECORD))
            ):
                target.write(join(folder, path), data)


def _copy_records(source: Remote, target: Remote, done: set[str], known: ray_list.RayList | None) -> None:
    """Copy the claims made during the copy, and then Ray's list, reduced to the folders that the destination has."""
    for parent in {posixpath.dirname(path) for path in done}:
        for name in source.children(parent):
            if name.endswith(names.OUTRANKED) and join(parent, name.removesuffix(names.OUTRANKED)) in done:
                target.write(join(parent, name), b"")
    for key in _missing_claims(source, target):
        target.write(key, b"")
    if known is None:
        return
    theirs = there.names if (there := ray_list.read_if_intact(target)) else []
    if max(map(names.order, theirs), default=names.order("")) > max(map(names.order, ["", *known.names])):
        return  # an old copy is being put back into a run that has gone further
    whole, written = done.union(theirs), set[str]()
    while True:  # look again after writing: another command may have copied or removed a folder meanwhile
        present = set(known.names).intersection(target.children())
        wanted = {name for name in present if name in whole or names.MANIFEST in target.children(name)}
        if wanted == written:
            return
        target.write(ray_list.FILE, known.without(set(known.names) - wanted).dumps())
        written = wanted


def _refuse_within_a_run(run: RunFolder, to: RunFolder) -> None:
    source, target = run.remote, to.remote
    first, second = (os.path.realpath(uri) if os.path.isabs(uri) else uri for uri in (run.uri, to.remote.uri()))
    if f"{second}/".startswith(f"{first}/") and (in_one_store(source, target) or not source.backend.parts):
        raise ConfigurationError(f"{to.uri} is within {run.uri}. To copy inside a run, use `ray-ckpt keep`.")
    if to.only or to.owner()[1]:
        raise ConfigurationError(f"{to.uri} is a place within a run. Copy to <storage_path>/<run name>.")


def _refuse_another_run(source: Remote, target: Remote, paths: Collection[str], marks: Collection[str] = ()) -> None:
    """The destination is empty, or holds nothing but what this run's attempts saved.

    `paths` are being copied there. `marks` were written by this copy, so they prove nothing about the owner.
    """
    children, own = target.children(), {*source.children(), *paths}
    before = [claim for claim in claims.listed(target) if join(names.ATTEMPTS, str(claim)) not in marks]
    ours, theirs = {*claims.listed(source), *claims.in_names(source)}, {*before, *claims.in_names(target)}
    foreign = [] if ours & theirs else [name for name in children if names.is_checkpoint(name) and name not in own]
    if theirs - ours or foreign:
        raise ConfigurationError(
            f"{target.uri()} holds another run, or one that has been trained on since it was copied. Choose a new "
            "name, or remove it with `ray-ckpt rm --all`."
        )
    if not ours & theirs and (others := _unknown_entries(children, own)):
        name = posixpath.basename(source.backend.root)
        raise ConfigurationError(
            f"{target.uri()} already holds {some(others, 3)}. Name the new run itself, such as {target.uri(name)}."
        )
    if (beat := heartbeat.read(target)) and beat.is_fresh:
        raise ConfigurationError(
            f"A job is running in {target.uri()}. Stop it and wait a minute, or choose a new name."
        )


def _unknown_entries(children: list[str], known: set[str]) -> list[str]:
    def is_ours(name: str) -> bool:
        is_record = name in _OURS or name.startswith((".", ray_list.FILE))
        return is_record or name in known or names.is_checkpoint(name.removesuffix(names.OUTRANKED))

    return [name for name in children if not is_ours(name)]
