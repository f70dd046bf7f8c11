"""What a typed location turns out to be: a run, one checkpoint, a folder of runs, or nothing."""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from ..core import names
from ..core.errors import CheckpointNotFoundError, StorageError
from ..core.units import some
from ..store.catalog import StoredCheckpoint
from ..store.checkpoints import CheckpointStore
from ..store.run_folder import is_run
from ..store.selection import choice
from ..store.selection.selector import Selector
from . import output

READERS = 8
_V1_FILES = ("trainer.pkl", "tuner.pkl")


@contextmanager
def opened(uri: str, endpoint_url: str | None, profile: str | None) -> Iterator[CheckpointStore]:
    store = CheckpointStore(uri, endpoint_url=endpoint_url, profile=profile)
    try:
        yield store
    except StorageError as error:
        if error.code == "no-bucket" and (buckets := _buckets(store)):
            remedy = f"{error.remedy} Buckets at this endpoint: {some(buckets)}."
            raise StorageError(error.problem, remedy, error.code) from error
        raise


def runs_in(store: CheckpointStore, children: Collection[str]) -> dict[str, CheckpointStore]:
    """The runs directly below a folder, by name."""

    def entries(name: str) -> list[str]:
        try:
            return store.remote.children(name)
        except StorageError as error:
            if error.code == "unreachable":
                raise
            output.warn(str(error))  # such as lost+found, or another team's prefix
            return []

    below = [name for name in children if names.is_safe_path(name)]
    with ThreadPoolExecutor(READERS) as pool:
        listings = dict(zip(below, pool.map(entries, below), strict=True))
    return {name: CheckpointStore.over(store.remote.below(name)) for name in below if is_run(listings[name])}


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
    """For the commands that act on a run: a mistyped one must not look like a tidy one."""
    if store.only and not store.exists() and store.only not in (store.listed_by_ray() or ()):
        raise store.not_found()
    run = narrowed(store.run)
    if not is_run(run.remote.children()):
        raise run.not_found()
    return run


def _buckets(store: CheckpointStore) -> list[str]:
    from botocore.exceptions import BotoCoreError, ClientError

    from ..store.backends.s3 import S3Backend

    backend = store.remote.backend
    if not isinstance(backend, S3Backend):
        return []
    try:
        return [bucket["Name"] for bucket in backend.connection.client().list_buckets().get("Buckets", ())]
    except (BotoCoreError, ClientError):  # few roles may list buckets
        return []


def choose(store: CheckpointStore, selector: Selector) -> tuple[CheckpointStore, StoredCheckpoint]:
    """The store to read the selected checkpoint through, and the checkpoint."""
    store = narrowed(store)
    if selector.export is not None:
        store = store.export(selector.export)
    return store, choice.exactly(store, selector, output.warn)
