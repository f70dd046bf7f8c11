"""Bring one checkpoint to every disk, with all ranks agreeing on which."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from ...core import layouts
from ...core.errors import DamagedCheckpointError
from ...core.manifest import Manifest
from ...state import stored_shards, stored_weights
from ...state.finite import Count
from ...store import catalog
from ...store.catalog import StoredCheckpoint
from ...store.checkpoints import CheckpointStore
from ...store.transfer.download import PARTIAL
from ...store.transfer.local_disk import disk_errors
from ..group import Group
from ..run import passed_over
from . import universal
from .disk import Disk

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


def on_every_disk(group: Group, leaders: list[int], work: Callable[[], T]) -> T | None:
    """Let each disk's leader work. Damage that any one meets is raised on all, and leaves the group usable."""
    result = problem = None
    with group.together():
        try:
            result = work() if leaders[group.rank] == group.rank else None
        except DamagedCheckpointError as error:
            problem = f"{error} [{group.origin}]"
    if problem := group.agree("fetch a checkpoint", problem, lambda problems: next(filter(None, problems), None)):
        raise DamagedCheckpointError(problem)
    return result


def to_output_folder(
    group: Group,
    disk: Disk,
    store: CheckpointStore,
    found: StoredCheckpoint,
    reader: str,
    is_a_fault: Callable[[str, Count], bool],
    weights_only: bool,
) -> int:
    """Make `checkpoint-N` on every disk hold what its ranks will read. Returns the bytes that this rank fetched."""
    step, is_converted = found.contents.step, layouts.must_be_converted(found.contents, group.size)
    reader = layouts.UNKNOWN if is_converted else reader

    def fetch() -> int:
        if is_converted:
            universal.check_room(disk, found.contents)
        paths = [entry.path for entry in found.contents.files]
        paths = layouts.for_inference(paths) if weights_only else paths
        with disk.filling(step) as hints:
            fetched = for_ranks(group, disk.ranks, store, found, reader, paths, disk.folder(step), hints)
        stored_weights.require_finite(disk.folder(step), found.contents, is_a_fault)
        return fetched

    try:
        return on_every_disk(group, disk.leaders, fetch) or 0
    except DamagedCheckpointError:
        disk.discard(step)
        raise


def for_ranks(
    group: Group,
    ranks: list[int],
    store: CheckpointStore,
    found: StoredCheckpoint,
    reader: str,
    paths: list[str],
    to: Path,
    hints: Sequence[Path],
) -> int:
    """For a leader alone: download what some ranks of a job in the layout `reader` will read of these files."""
    mine, fetched, spans = layouts.for_ranks(paths, reader, ranks), 0, {}
    with disk_errors(to, 1 << 12, "restore a checkpoint"):
        to.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=to, prefix=PARTIAL) as scratch:
            if len(ranks) < group.size and (indexes := layouts.shard_indexes(mine, reader)):
                fetched = store.fetch(
                    found, indexes, Path(scratch), overwrite=True, hints=[to], progress=group.keep_alive
                )
                spans = stored_shards.spans(Path(scratch), indexes, found.contents.world_size, ranks, group.size)
            mine = [path for path in mine if spans.get(path) != []]
            hints = [Path(scratch), *hints]
            fetched += store.fetch(found, mine, to, overwrite=True, hints=hints, spans=spans, progress=group.keep_alive)
        for path in layouts.placeholders(set(paths).difference(mine)):
            (to / path).touch()
    return fetched
