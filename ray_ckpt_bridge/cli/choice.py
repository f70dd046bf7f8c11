"""Which checkpoint `show` and `pull` mean."""

from ..core.errors import CheckpointNotFoundError
from ..store.catalog import StoredCheckpoint
from ..store.checkpoints import CheckpointStore
from . import output, places


def choose(
    store: CheckpointStore, step: int | None, best: bool, export: str | None
) -> tuple[CheckpointStore, StoredCheckpoint]:
    """The checkpoint, and the store to read it through. It is usable or damaged, never incomplete."""
    store = places.narrowed(store)
    if export is not None:
        store = store.export(export)
    found = store.get(step, best=best) if step is not None or best else _latest(store)
    if found.status == "incomplete":
        raise never_finished(found)
    return store, found


def never_finished(found: StoredCheckpoint) -> CheckpointNotFoundError:
    return CheckpointNotFoundError(f"{found.problem}. Choose another checkpoint; `ray-ckpt ls` shows them.")


def _latest(store: CheckpointStore) -> StoredCheckpoint:
    """The newest usable checkpoint, with a warning for each damaged one that it stands in for."""
    passed: list[StoredCheckpoint] = []
    for found in store.newest_first():
        if found.usable:
            for newer in passed:
                if newer.status == "damaged":
                    output.warn(f"Taking step {found.step}, because a newer checkpoint is damaged: {newer.problem}")
            return found
        passed.append(found)
    if not passed:
        raise store.not_found()
    return next((found for found in passed if found.status == "damaged"), passed[0])
