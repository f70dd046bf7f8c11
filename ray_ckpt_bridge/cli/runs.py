"""What a typed location turns out to be: a run, one checkpoint, a folder of runs, or nothing."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from ..core import names
from ..core.errors import CheckpointNotFoundError
from ..core.units import some
from ..store.catalog import StoredCheckpoint
from ..store.checkpoints import CheckpointStore
from ..store.run_folder import is_run
from ..store.selection import choice
from ..store.selection.selector import Selector
from . import output

READERS = 8
_V1_FILES = ("trainer.pkl", "tuner.pkl")


def runs_in(store: CheckpointStore, children: Collection[str]) -> dict[str, CheckpointStore]:
    """The runs directly below a folder, by name."""
    below = {name: store.remote.below(name) for name in children if names.is_safe_path(name)}
    with ThreadPoolExecutor(READERS) as pool:  # a folder may be closed to us, such as lost+found or another team's
        listings = pool.map(lambda folder: folder.children_if_allowed(output.warn), below.values())
    found = zip(below, listings, strict=True)
    return {name: CheckpointStore.over(below[name]) for name, listing in found if is_run(listing)}


def trials_of(store: CheckpointStore, children: Collection[str]) -> dict[str, CheckpointStore]:
    """Train V1 keeps checkpoints one folder further down, in a folder for each trial."""
    is_v1 = any(name in _V1_FILES for name in children) and not any(map(names.is_checkpoint, children))
    return runs_in(store, children) if is_v1 else {}


def narrowed(store: CheckpointStore) -> CheckpointStore:
    """The store that holds this run's checkpoints: itself, or its one Train V1 trial."""
    trials = {} if store.only else trials_of(store, store.remote.children())
    if len(trials) > 1:
        raise CheckpointNotFoundError(f"{store.uri} holds several trials. Add one to the path: {some(trials)}.")
    return next(iter(trials.values()), store)


def whole_run(store: CheckpointStore) -> CheckpointStore:
    """The run that `gc` or `repair` acts on. A mistyped name is an error, and not "nothing to do"."""
    if store.only and not store.exists() and store.only not in (store.listed_by_ray() or ()):
        raise store.not_found()
    run = narrowed(store.run)
    if not is_run(run.remote.children()):
        raise run.not_found()
    return run


def choose(store: CheckpointStore, selector: Selector) -> tuple[CheckpointStore, StoredCheckpoint]:
    """The store to read the selected checkpoint through, and the checkpoint."""
    store = narrowed(store)
    if selector.export is not None:
        store = store.export(selector.export)
    return store, choice.exactly(store, selector, output.warn)
