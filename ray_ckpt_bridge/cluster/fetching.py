"""Bring one checkpoint to every disk, with all ranks agreeing on which."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..core import layouts
from ..core.errors import DamagedCheckpointError
from ..core.manifest import Manifest
from ..store.catalog import StoredCheckpoint
from ..store.checkpoints import CheckpointStore
from ..store.choice import Choice
from .disk import Disk
from .group import Group


def share(group: Group, leaders: list[int], find: Callable[[], StoredCheckpoint | None]) -> StoredCheckpoint | None:
    """Give all ranks what rank 0 finds. Only the leaders of disks get its list of files."""

    def answer(_: object) -> list[Any]:
        found = find()
        if found is None:
            return [None] * group.size
        manifest = found.contents
        whole = {**vars(found), "manifest": replace(manifest, metrics={}).to_json()}
        brief = {**whole, "manifest": replace(manifest, metrics={}, files=[]).to_json()}
        return [whole if leader == rank else brief for rank, leader in enumerate(leaders)]

    fields = group.scatter("choose a checkpoint", None, answer)
    return fields and StoredCheckpoint(**{**fields, "manifest": Manifest.from_json(fields["manifest"])})


def on_every_disk(group: Group, leaders: list[int], fetch: Callable[[], object]) -> None:
    """Let each disk's leader fetch. Damage that any one meets is raised on all, and leaves the group usable."""
    problem = None
    with group.together():
        try:
            if leaders[group.rank] == group.rank:
                fetch()
        except DamagedCheckpointError as error:
            problem = f"{error} [{group.origin}]"
    if problem := group.agree("fetch a checkpoint", problem, lambda problems: next(filter(None, problems), None)):
        raise DamagedCheckpointError(problem)


def to_output_folder(
    group: Group,
    disk: Disk,
    store: CheckpointStore,
    found: StoredCheckpoint,
    *,
    under_zero: bool,
    weights_only: bool = False,
) -> int:
    """Make `checkpoint-N` on every disk hold what its ranks will read. Returns the bytes that this rank fetched."""
    manifest, fetched = found.contents, 0
    folder = disk.folder(manifest.step)

    def fetch() -> None:
        nonlocal fetched
        paths = [entry.path for entry in manifest.files]
        paths = layouts.for_inference(paths) if weights_only else paths
        mine = layouts.for_ranks(paths, manifest.layout, disk.ranks) if under_zero else paths
        disk.adopt(manifest.step)
        fetched = store.fetch(found, mine, folder, overwrite=True, hints=disk.copies(), progress=group.pulse)
        # DeepSpeed wants every rank's optimizer file to exist, and opens only its own.
        for path in set(paths).difference(mine):
            if path.endswith("optim_states.pt"):
                (folder / path).touch()

    on_every_disk(group, disk.leaders, fetch)
    return fetched


def first_intact(
    group: Group, leaders: list[int], candidates: Choice, fetch: Callable[[StoredCheckpoint], object]
) -> StoredCheckpoint | None:
    """Call `fetch` on all ranks for one candidate after another, until none of them meets damage."""
    while found := share(group, leaders, candidates.next):
        try:
            fetch(found)
        except DamagedCheckpointError as error:
            if group.rank == 0:
                with group.together():
                    candidates.reject(found, str(error))
        else:
            return found
    return None
