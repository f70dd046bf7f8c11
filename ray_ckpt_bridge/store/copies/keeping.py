"""Kept checkpoints: copies below `kept/<name>/`, which Ray's retention never deletes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ...core import names
from ...core.errors import ConfigurationError, DamagedCheckpointError
from ...core.log import logger
from ...core.manifest import Manifest
from .. import catalog
from ..backends.backend import join
from ..catalog import StoredCheckpoint
from ..run_folder import RunFolder
from ..selection import history, ranking
from ..transfer.remote import Progress
from . import replica


def keep(
    run: RunFolder, found: StoredCheckpoint, name: str | None, quick: bool, progress: Progress
) -> StoredCheckpoint:
    """A name that the user gives holds one checkpoint. The default, `step-N`, holds every save of that step."""
    if found.status == "unverified" or not names.is_checkpoint(found.folder):
        raise ConfigurationError(
            f"{found.uri} is no commit of a run, so a kept copy could not be told from an unfinished one. Copy it "
            "elsewhere with `ray-ckpt cp` or `ray-ckpt pull`."
        )
    if name is None:
        return _copy(run, found, found.kept or step_name(found.contents), quick, progress)
    name = names.kept_name(name)
    remote, path = run.remote, join(names.KEPT, name, found.folder)

    def refuse_if_taken() -> None:
        for other in catalog.kept(remote, name):
            if other.folder != found.folder and other.status != "incomplete":
                raise ConfigurationError(
                    f"{other.label.capitalize()} is already kept as {name!r}. Choose another name, or remove that "
                    "one with `ray-ckpt rm --kept`."
                )

    refuse_if_taken()
    if names.MANIFEST in remote.children(path):  # already kept under this name, so only verify and repair it
        return _copy(run, found, name, quick, progress)
    try:
        replica.take_name(
            refuse_if_taken,
            lambda: _copy(run, found, name, quick, progress),
            lambda: remote.delete(join(path, names.MANIFEST)),
        )
    except ConfigurationError:
        if names.MANIFEST not in remote.children(path):
            remote.delete_folder(path)
        raise
    return replace(found, name=path, uri=remote.uri(path))


def step_name(manifest: Manifest) -> str:
    return f"stage-{manifest.stage}-step-{manifest.step}" if manifest.stage else f"step-{manifest.step}"


def keep_milestone(store: RunFolder, name: str, every: int, progress: Progress) -> None:
    """Keep this commit if it is the first at or past a multiple of `every` steps."""
    found = catalog.inspect(store.remote, name, ())
    if found.status != "committed" or found.kept or found.contents.step // every <= _step_before(store, found) // every:
        return
    path = join(names.KEPT, step_name(found.contents), found.folder)
    try:
        if replica.make(store.remote, found, store.remote, path, True, progress):
            logger.info(f"Kept {found.label} as {store.remote.uri(path)}.")
    except ConfigurationError as error:  # Train V1 reuses folder names, so every retry would fail the same way
        logger.warning(f"Did not keep {found.label}: {error}")


def _step_before(store: RunFolder, found: StoredCheckpoint) -> int:
    manifest = found.contents
    if manifest.parent is None:
        start = manifest.origin.get("start")
        return step if isinstance(start, dict) and type(step := start.get("step")) is int else 0
    if parent := names.parse(manifest.parent):
        return parent.step
    earlier = [other.step for other in history.merged(store.list(), store.kept()) if other.stage == manifest.stage]
    return max((step for step in earlier if step is not None and step < manifest.step), default=0)


def close_stage(store: RunFolder, stage: int, progress: Progress, forget: Callable[[list[str]], None] | None) -> None:
    """Keep a finished stage's last and best checkpoints. With `forget`, then unlist and delete its originals.

    Ray's retention would otherwise rank their scores against the next stage's. The copies are read back only if the
    originals will be deleted.
    """
    live = [found for found in store.list() if not found.plain]
    own = [found for found in live if found.status == "committed" and found.stage == stage]
    copies = [found for found in store.kept() if found.usable and found.stage == stage]
    quick = forget is None or not own
    saves = history.merged(own, copies)

    def keep_as(wanted: StoredCheckpoint, role: str) -> bool:
        for source in (found for found in [*own, *copies] if found.folder == wanted.folder):
            path = join(names.KEPT, stage_name(stage, role), source.folder)
            try:
                if replica.make(store.remote, source, store.remote, path, quick, progress):
                    logger.info(f"Kept {source.label}, the {role} of stage {stage}, as {store.remote.uri(path)}.")
                return True
            except DamagedCheckpointError as error:
                logger.warning(str(error))
        return False

    last = next((found for found in saves[::-1] if keep_as(found, "last")), None)
    if last is None:
        return
    best, is_safe = None, last is saves[-1]
    with suppress(DamagedCheckpointError):
        best = ranking.best_of(saves[: saves.index(last) + 1])
    if best and best is not last:
        is_safe &= keep_as(best, "best")
    if forget and own and is_safe:
        forget([found.name for found in own])
        listed = store.listed_by_ray() or ()
        for found in own:  # oldest first, so that a resume in between finds the stage finished
            if found.name in listed:
                break
            store.remote.delete_folder(found.name)
            progress(0)


def stage_name(stage: int, role: str) -> str:
    return f"stage-{stage}-{role}"


def _copy(run: RunFolder, found: StoredCheckpoint, name: str, quick: bool, progress: Progress) -> StoredCheckpoint:
    path = join(names.KEPT, name, found.folder)
    replica.make(run.remote, found, run.remote, path, quick, progress)
    return replace(found, name=path, uri=run.remote.uri(path))
