"""Bring one checkpoint to every disk, with all ranks agreeing on which."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from ...core import layouts
from ...core.errors import DamagedCheckpointError
from ...core.manifest import Manifest
from ...core.mesh import Mesh
from ...state import stored_weights
from ...state.finite import Count
from ...store import catalog
from ...store.catalog import StoredCheckpoint
from ...store.checkpoints import CheckpointStore
from ..group import Group
from ..run import passed_over
from .disk import Disk
from .downloading import Download, on_every_disk

T = TypeVar("T")


class Candidates(Protocol):
    def next(self) -> StoredCheckpoint | None: ...
    def reject(self, found: StoredCheckpoint, problem: str) -> None: ...


def first_intact(candidates: Candidates, fetch: Callable[[StoredCheckpoint], T]) -> T | None:
    """Call `fetch` for one candidate after another, until it meets no damage. This needs no other rank."""
    while found := candidates.next():
        try:
            return fetch(found)
        except DamagedCheckpointError as error:
            passed_over.add(found.uri)
            candidates.reject(found, str(error))
    return None


def agree_on_first_intact(
    group: Group,
    leaders: list[int],
    store: CheckpointStore,
    candidates: Candidates,
    fetch: Callable[[StoredCheckpoint], object],
) -> StoredCheckpoint | None:
    """As `first_intact`, on all ranks, with rank 0's candidates.

    The list of files grows with the checkpoint, so each disk's leader reads it from the store. Other ranks go without.
    """
    shared = _SharedCandidates(group, candidates)

    def read_and_fetch(brief: StoredCheckpoint) -> StoredCheckpoint:
        def read() -> StoredCheckpoint:
            whole = shared.whole or catalog.inspect(store.remote, brief.name, [brief.name])
            return replace(whole, manifest=whole.contents)

        fetch(found := on_every_disk(group, leaders, read) or brief)
        return found

    return first_intact(shared, read_and_fetch)


class _SharedCandidates:
    """Rank 0's, on all ranks, without the parts of a manifest that can be large."""

    def __init__(self, group: Group, candidates: Candidates) -> None:
        self._group, self._candidates = group, candidates
        self.whole: StoredCheckpoint | None = None  # on rank 0: the latest candidate

    def next(self) -> StoredCheckpoint | None:
        if not (fields := self._group.decide("choose a checkpoint", self._propose)):
            return None
        return StoredCheckpoint(**{**fields, "manifest": fields["manifest"] and Manifest.from_json(fields["manifest"])})

    def _propose(self) -> dict[str, Any] | None:
        found = self.whole = self._candidates.next()
        if found is None or found.manifest is None:
            return None if found is None else vars(found)
        state = {**found.manifest.state, "ranks": found.manifest.state.get("ranks", [])[:1]}
        brief = replace(found.manifest, files=[], metrics={}, metric_steps={}, configs={}, state=state)
        return {**vars(found), "manifest": brief.to_json()}

    def reject(self, found: StoredCheckpoint, problem: str) -> None:
        if self.whole:
            with self._group.together():
                self._candidates.reject(self.whole, problem)


def to_output_folder(
    download: Download,
    disk: Disk,
    reader: str,
    mesh: Mesh | None,
    is_a_fault: Callable[[str, Count], bool],
    weights_only: bool,
) -> int:
    """Make `checkpoint-N` on every disk hold what its ranks will read. Returns the bytes that this rank fetched."""
    group, saved = download.group, download.found.contents
    folder = disk.folder(saved.step)
    paths, hints = [entry.path for entry in saved.files], []
    paths = layouts.for_inference(paths) if weights_only else paths
    try:
        with ExitStack() as filling:
            if disk.leads:
                with group.together():
                    hints = filling.enter_context(disk.filling(saved.step))
            fetched = download.for_ranks(reader, mesh, paths, folder, hints)
        on_every_disk(group, disk.leaders, lambda: stored_weights.require_finite(folder, saved, is_a_fault))
    except DamagedCheckpointError:
        disk.discard(saved.step)
        raise
    return fetched
