"""Removing checkpoints, kept copies, exports or a whole run: a plan, and steps that are safe to interrupt."""

import os
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from ..core import layouts, names
from ..core.errors import CheckpointNotFoundError, ConfigurationError, DamagedCheckpointError
from ..core.units import some
from . import catalog, garbage, repair
from .backends.backend import join
from .catalog import StoredCheckpoint
from .records import heartbeat, ray_list
from .run_folder import RunFolder
from .selection import choice, history, ranking
from .selection.selector import Selector
from .transfer.remote import Progress, Remote

_BACKUP = re.compile(rf"{re.escape(ray_list.FILE)}\.\d{{8}}T\d{{6}}Z-[0-9a-f]{{6}}\.bak")


@dataclass(frozen=True)
class Removal:
    folders: dict[str, int] = field(default_factory=dict)  # size by path below the run, in the order of deletion
    files: list[str] = field(default_factory=list)  # a whole run's records
    left: list[str] = field(default_factory=list)  # entries of a whole run that are neither ours nor Ray's
    warnings: list[str] = field(default_factory=list)  # the consequences for a resume

    @property
    def size(self) -> int:
        return sum(self.folders.values())


def plan(store: RunFolder, selector: Selector, everything: bool) -> Removal:
    """There is no "newest" or "best" here, so repeating a call can never remove a second checkpoint."""
    run, inside = store.owner()
    step, stage, kept, export = selector.step, selector.stage, selector.kept, selector.export
    if selector.is_by_name + everything + bool(store.only or inside) != 1:
        raise ConfigurationError(
            "Say what to remove, in one way: a step, a kept checkpoint, an export, one checkpoint's own folder, or "
            "the whole run (--step, --kept, --export or --all; in Python step=, kept=, export= or everything=True)."
        )
    if stage is not None and step is None:
        raise ConfigurationError("A stage only says which step is meant. Give the step too.")
    if everything:
        return _whole_run(run)
    if step is not None:
        paths = _of_step(run, step, stage)
    elif kept is not None:
        paths = [found.name for found in choice.kept_as(run, kept)]
    else:
        if export is not None:
            inside = run.export(export).owner()[1]
        there = set(run.remote.children(inside)).union(() if inside else run.listed_by_ray() or ())
        paths = [join(inside, name) for name in catalog.newest_first(there, None)[::-1] if store.only in (None, name)]
        if not paths:
            raise store.not_found()
    if not inside and kept is None:
        ray_list.read(run.remote)  # raises if Ray's list is unreadable, as it could not be updated
    return Removal(_sizes(run.remote, paths), warnings=_consequences(run, paths))


def _of_step(run: RunFolder, step: int, stage: int | None) -> list[str]:
    """Every save of that step: it may have been trained twice, and an earlier removal may have left a part."""
    live = run.list()
    saves = history.merged(live, run.kept())
    if stage is not None:
        saves = history.of_stage(saves, stage)
    history.refuse_if_ambiguous(saves, step)
    within = {found.name for found in saves}
    matching = [found for found in live if found.step == step]
    if paths := [found.name for found in matching if found.name in within or found.status == "incomplete"]:
        return paths
    aside = set(run.set_aside()).intersection(run.remote.children())
    aside_saves = [found for found in catalog.inspect_all(run.remote, sorted(aside), aside) if found.step == step]
    if paths := [found.name for found in aside_saves if stage in (None, found.stage)]:
        raise CheckpointNotFoundError(
            f"Step {step} of {run.uri} is set aside by a rollback. To delete it, name its folder: "
            f"{run.remote.uri(paths[-1])}"
        )
    if not live and not saves:
        raise run.not_found()
    steps = sorted({found.step for found in live if found.name in within and found.step is not None}, reverse=True)
    copy = next((found for found in saves if found.step == step and found.kept), None)
    hint = f"It is kept as {copy.kept!r}, which --kept removes." if copy else f"Its steps: {some(steps, 20) or 'none'}."
    where = "" if stage is None else f" in stage {stage}"
    raise CheckpointNotFoundError(f"{run.uri} has no checkpoint of step {step}{where}. {hint}")


def _whole_run(run: RunFolder) -> Removal:
    """The newest checkpoint is deleted last, so a job that starts after an interruption never resumes an older one."""
    remote, children = run.remote, run.remote.children()
    reports = known.reports if (known := ray_list.read_if_intact(remote)) else None
    live = [name for name in catalog.newest_first(children, reports)[::-1] if name in children]
    outside = [path for top in names.SUBFOLDERS for path in catalog.folders_below(remote, top)]
    files = [name for name in children if name in (ray_list.FILE, names.HEARTBEAT) or _BACKUP.fullmatch(name)]
    claims = [join(names.ATTEMPTS, name) for name in remote.children(names.ATTEMPTS) if names.parse_claims([name])]
    files += filter(names.is_record, (join(top, path) for top in names.RECORDS for path in remote.walk(top)))
    files += claims + [name for name in children if name == names.RAY_MARKER]
    if not (live or claims or ray_list.FILE in files or (children == files and files)):
        raise run.not_found()  # Train V1 puts Ray's marker beside folders of trials

    known_paths = {*live, *outside, *files}
    below = {
        top: [join(top, path) for path in remote.walk(top)]
        for top in (*names.SUBFOLDERS, *names.RECORDS, names.ATTEMPTS)
    }
    entries = [path for name in children for path in below.get(name, [name])]
    markers = [path for path in entries if path.endswith(names.OUTRANKED) and _is_marker(path)]
    left = [path for path in entries if not {path, names.folder_holding(path)} & {*known_paths, *markers}]
    return Removal(_sizes(remote, outside + live), markers + files, left)


def _is_marker(path: str) -> bool:
    return names.is_checkpoint(posixpath.basename(path).removesuffix(names.OUTRANKED))


def _sizes(run: Remote, paths: Sequence[str]) -> dict[str, int]:
    return {path: 0 if _link(run, path) else sum(stat.size for stat in run.walk(path).values()) for path in paths}


def _consequences(run: RunFolder, paths: Sequence[str]) -> list[str]:
    live, kept = run.list(), run.kept()
    before = [found for found in history.current(live, kept) if found.usable]
    rest = [[found for found in each if found.name not in paths] for each in (live, kept)]
    after = [found for found in history.current(*rest) if found.usable]
    staying = {found.folder for found in after}

    def is_lost(found: StoredCheckpoint | None) -> bool:
        return found is not None and found.folder not in staying

    warnings = []
    if before and is_lost(before[-1]):
        instead = f"go back to {after[-1].label}" if after else "start from step 0"
        warnings.append(f"{before[-1].label.capitalize()} is the newest checkpoint, so a resume will {instead}.")
    with suppress(DamagedCheckpointError):
        if (best := ranking.best_of(before)) and is_lost(best):
            warnings.append(f"{best.label.capitalize()} is the run's best checkpoint.")
    for stage, last in {found.stage: found for found in before}.items():
        if is_lost(last) and after and (after[-1].stage or 0) > (stage or 0):
            warnings.append(f"{last.label.capitalize()} ends stage {stage}, and a restart of this run needs it.")
    return warnings


def carry_out(run: Remote, removal: Removal, force: bool, progress: Progress) -> None:
    """Ray does not start if it lists a folder that is gone, so its list changes first."""
    if not force:
        heartbeat.refuse_if_live(run)
    waiting = dict(removal.folders)
    if ray_list.FILE in removal.files:
        for path in [path for path in waiting if not names.is_checkpoint(posixpath.basename(path))]:
            _delete(run, path)  # before Ray's list goes: nothing else shows that this is a checkpoint
            progress(waiting.pop(path))
        run.delete(ray_list.FILE)
    else:
        known = ray_list.read(run) if any("/" not in path for path in waiting) else None
        if known and waiting.keys() & set(known.names):
            run.write(ray_list.FILE, known.without(waiting).dumps())
    for path, size in waiting.items():
        _delete(run, path)
        progress(size)
    for path in removal.files:
        run.delete(path)
    if not removal.files and any("/" not in path for path in waiting):
        repair.unlist_deleted(run)
    parents = {posixpath.dirname(path) for path in [*removal.folders, *removal.files]}
    tops = {parent.partition("/")[0] for parent in parents}
    for folder in sorted({*parents, *map(posixpath.dirname, parents), *tops}, reverse=True):
        if folder or removal.files:
            run.drop_if_empty(folder)


def _delete(run: Remote, path: str) -> None:
    if link := _link(run, path):
        os.unlink(link)  # what it points to is not under this run
        return
    garbage.abort_uploads(run, path)
    run.delete(join(path, names.MANIFEST))
    if not names.parse(posixpath.basename(path)):  # the Trainer's state goes last: it says which step this was
        for file in run.walk(path):
            if posixpath.basename(file) != layouts.STATE:
                run.delete(join(path, file))
    run.delete_folder(path)
    run.delete(path + names.OUTRANKED)


def _link(run: Remote, path: str) -> str | None:
    uri = run.uri(path)
    return uri if os.path.isabs(uri) and os.path.islink(uri) else None
