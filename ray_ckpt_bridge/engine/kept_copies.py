"""The copies below `kept/` that a job makes by itself. Training never stops because one could not be made."""

from collections.abc import Callable
from functools import partial

from ..cluster.group import Group
from ..cluster.run import Run
from ..core.errors import BridgeError, SupersededError
from ..core.log import logger
from ..store.checkpoints import CheckpointStore
from ..store.copies import keeping
from ..store.transfer.remote import Remote
from ..store.transfer.retry import QUICK_TIMEOUT, Retrier

OWED = "not_yet_kept"  # in a manifest's state


class KeptCopies:
    """All ranks call each method. Until its copy is made, a source is off Ray's list, so retention leaves it."""

    def __init__(self, run: Run, every: int | None) -> None:
        self._run, self._every = run, every
        self.owed: list[str] = []  # on rank 0: the commits whose copy has failed

    def close_the_last_stage(self, group: Group) -> None:
        run, retention = self._run, self._run.host.retention

        def close() -> None:
            store, forget = self._store(group), run.forget if retention.key else None
            if not _tried(
                partial(keeping.close_stage, store, run.stage - 1, group.keep_alive, forget), "the last stage"
            ):
                run.forget([found.name for found in run.store(group).list() if found.stage == run.stage - 1])

        if run.stage and retention.keep is not None:
            group.decide("keep a stage", close)

    def keep_milestones(self, group: Group, newest: str, *, only_owed: bool = False) -> None:
        """Before `newest` is reported, which is when retention deletes."""
        if every := self._every:
            names = [*dict.fromkeys(self.owed if only_owed else [*self.owed, newest])]
            group.decide(f"keep {newest}", lambda: self._keep(group, names, newest, every))

    def _keep(self, group: Group, names: list[str], newest: str, every: int) -> None:
        store, has_retention = self._store(group), self._run.host.retention.keep is not None
        self.owed = []
        for name in names:
            if not _tried(
                partial(keeping.keep_milestone, store, name, every, group.keep_alive), store.remote.uri(name)
            ):
                self.owed.append(name)
            elif has_retention and name != newest:
                _tried(partial(_delete_if_unlisted, store, name), store.remote.uri(name))
        if has_retention:
            self._run.forget([name for name in self.owed if name != newest])

    def _store(self, group: Group) -> CheckpointStore:
        return CheckpointStore.over(
            Remote(self._run.store(group).remote.backend, Retrier(QUICK_TIMEOUT, group.keep_alive))
        )


def _tried(work: Callable[[], None], what: str) -> bool:
    try:
        work()
    except SupersededError:
        raise
    except BridgeError as error:
        logger.warning(f"Could not keep {what} yet. It stays where it is, and is tried again later. {error}")
        return False
    return True


def _delete_if_unlisted(store: CheckpointStore, name: str) -> None:
    """As retention would have."""
    if name not in (store.listed_by_ray() or [name]):
        store.remote.delete_folder(name)
