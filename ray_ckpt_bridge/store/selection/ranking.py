"""Find the best checkpoint, the next best ones, and their kept copies."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from ...core import names, scores
from ...core.errors import ConfigurationError, DamagedCheckpointError
from ...core.manifest import Manifest
from .. import catalog
from ..catalog import StoredCheckpoint
from ..run_folder import RunFolder
from . import history


def best_of(
    checkpoints: Sequence[StoredCheckpoint], metric: str | None = None, mode: str = "min"
) -> StoredCheckpoint | None:
    """The best within the `train()` call that wrote the newest. If damage may hide the best, that is an error."""
    if mode not in ("min", "max"):
        raise ConfigurationError(f"mode={mode!r} is not understood. Use 'min' or 'max'.")
    saves = [found for found in history.comparable(checkpoints[::-1]) if found.status != "incomplete"]
    damaged = [*takewhile(lambda found: not found.usable, saves)]  # these may be, or may name, the best
    best = None
    if len(damaged) < len(saves):
        newest = saves[len(damaged)].contents
        usable = [found for found in saves if found.usable and found.contents.stage == newest.stage]
        if metric is None and newest.best_step is not None:
            named = [found for found in saves if names.folder_of(newest.best_name or found.name) == found.folder]
            same = [
                found for found in named if found.step == newest.best_step and (found in usable or not found.usable)
            ]
            best = same[0] if same and same[0].usable else None
            damaged += [] if best else same[:1] or [found for found in named if found.step is None]
        else:
            if metric is None:
                metric, mode = str(newest.ranking.get("key")), newest.ranking.get("mode", "max")
            best = next(iter(_ranked(usable, metric, mode)), None)
            damaged += _damaged_in_stage(saves, newest.stage) if best else []
    if damaged:
        others = f" Of the others, {best.label} is the best." if best else ""
        raise DamagedCheckpointError(
            f"The best checkpoint is damaged, or damage hides which it is: {str(damaged[0].problem).rstrip('.')}."
            f"{others} Ask for one by its step."
        )
    return best


def _damaged_in_stage(newest_first: Iterable[StoredCheckpoint], stage: int) -> Iterator[StoredCheckpoint]:
    """Checkpoints that a resume skipped do not count, as their steps were trained again."""
    parent = None
    for found in newest_first:
        if not found.usable:
            if parent is None or names.order(found.name) <= names.order(parent):
                yield found
        elif found.contents.stage == stage and (found.contents.parent or stage == 0):
            parent = found.contents.parent
        else:
            return


def best_candidates(
    store: RunFolder, newest: Manifest, name: str | None, metric: str, mode: str
) -> list[StoredCheckpoint]:
    """`newest` and its ancestors in its stage, by their own score for `metric`: the best first.

    `name` is its folder, or None if it is not stored. No file is read, so a download may yet find damage.
    """
    saves = []
    ceiling, step = name or newest.parent, newest.step + bool(name)
    for found in history.merged(store.run.list(), store.run.kept())[::-1] if ceiling else ():
        # Saves between a commit and its parent were skipped by a resume. If the parent is gone, compare steps.
        if not found.usable or found.plain or found.step is None or names.order(found.name) > names.order(str(ceiling)):
            continue
        is_parent = found.folder == names.folder_of(str(ceiling))
        if not is_parent and (gone := names.parse(str(ceiling))):
            step = min(step, gone.step)
        if found.contents.stage != newest.stage or (not is_parent and found.step >= step):
            continue
        saves.append(found)
        ceiling, step = found.contents.parent if found.status == "committed" else found.name, found.step
        if ceiling is None:
            break
    return _ranked(saves, metric, mode)


def locate(store: RunFolder, step: int, name: str | None, stage: int | None) -> list[StoredCheckpoint]:
    """The checkpoint saved as `name`, which may be damaged, and then its kept copies.

    With no name, it is the newest usable one of a step.
    """
    if name:
        name = names.folder_of(name)
        live = [catalog.inspect(store.remote, name, [name])] if store.remote.children(name) else []
        paths = [path for path in catalog.folders_below(store.remote, names.KEPT) if names.folder_of(path) == name]
        return live + [found for found in catalog.inspect_all(store.remote, paths, ()) if found.usable]
    everything = history.merged(store.list(), store.kept())[::-1]
    same = [found for found in everything if found.usable and not found.plain and found.step == step]
    return [found for found in same if stage in (None, found.contents.stage)][:1]


def _ranked(newest_first: Iterable[StoredCheckpoint], metric: str, mode: str) -> list[StoredCheckpoint]:
    """Those with a score of their own, the best first. A tie goes to the earlier step, as it does in the Trainer."""
    sign = 1 if mode == "min" else -1
    scored = [
        (score, found) for found in newest_first if (score := scores.own_score(found.contents, metric)) is not None
    ]
    return [found for _, found in sorted(scored, key=lambda pair: (sign * pair[0], pair[1].contents.step))]
