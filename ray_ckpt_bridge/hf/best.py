"""The best checkpoint so far: where it is stored, and how every rank gets it."""

from dataclasses import dataclass
from pathlib import Path

from ..cluster.disk import Disk, files_below
from ..cluster.fetching import share, to_output_folder
from ..cluster.group import Group
from ..cluster.run import Run
from ..cluster.sources import open_source
from ..core import layouts
from ..core.errors import ResumeError
from ..core.manifest import Manifest
from ..store import catalog
from ..store.catalog import StoredCheckpoint
from ..store.checkpoints import CheckpointStore


@dataclass
class Best:
    step: int
    name: str | None = None  # of its folder in the store, where that is known
    run: str | None = None  # the URI of another run that holds it
    folder: str | None = None  # a local folder, for one that was never stored

    @classmethod
    def of(cls, manifest: Manifest, elsewhere: str | None) -> "Best | None":
        if manifest.best_step is None:
            return None
        run, folder = manifest.state.get("best_run"), manifest.state.get("best_folder")
        return cls(manifest.best_step, manifest.best_name, run or elsewhere, folder)


def fetch_best(
    best: Best, run: Run, group: Group, disk: Disk, layout: str, source: CheckpointStore | None = None
) -> Path:
    """A folder with the best weights on every disk. All ranks call it. `source` is the other run, if it is open."""
    with group.together():
        store = run.store(group)
        if best.run:
            store = source if source and source.uri == best.run else open_source(best.run, run, group)
    found = share(group, disk.leaders, lambda: None if best.folder else _locate(store, best, run.stage))
    if found is None:
        return _on_all_disks(Path(best.folder or disk.folder(best.step)), best, group)
    weights_only = found.contents.layout == "ddp"  # the other layouts load their best with its optimizer
    to_output_folder(group, disk, store, found, under_zero=layout in layouts.ZERO, weights_only=weights_only)
    return disk.folder(found.contents.step)


def _locate(store: CheckpointStore, best: Best, stage: int) -> StoredCheckpoint | None:
    if best.name:
        return catalog.inspect(store.remote, best.name, [best.name]) if store.remote.children(best.name) else None
    same = (found for found in store.newest_first() if found.usable and found.step == best.step)
    return next((found for found in same if best.run or found.contents.stage == stage), None)


def _on_all_disks(folder: Path, best: Best, group: Group) -> Path:
    paths = files_below(folder)
    present = best.name is None and (not layouts.missing_weights(paths) or bool(layouts.weight_shards(paths)))
    if not group.agree("look for the best checkpoint", present, all):
        raise ResumeError(
            f"load_best_model_at_end needs the checkpoint of step {best.step}, which is neither stored nor on every "
            "node. Put it back, or set load_best_model_at_end=False to go on without it."
        )
    return folder
