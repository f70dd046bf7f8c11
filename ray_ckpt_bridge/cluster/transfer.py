"""From the ranks' disks to one commit, and from a commit to every disk. All ranks call each function."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ..core import layouts, names, plan
from ..core.errors import DamagedCheckpointError, IncompleteCheckpointError
from ..core.manifest import FileEntry, Manifest
from ..store import commit
from ..store.backends.backend import join
from ..store.catalog import StoredCheckpoint
from ..store.checkpoints import CheckpointStore
from ..store.choice import Choice
from ..store.transfer.upload import upload
from .disk import Disk, Signature
from .group import Group
from .run import Run

# Given the paths of all disks, on rank 0: the manifest without its files, or an error if they are not enough.
Describe = Callable[[Collection[str]], Manifest]


def upload_and_commit(
    group: Group,
    run: Run,
    name: str,
    source: Path,
    listing: Mapping[str, Signature],
    leaders: list[int],
    describe: Describe,
) -> Manifest | None:
    """Store `source` as the folder `name`. Each disk's leader passes its `listing`. Rank 0 gets the manifest."""
    remote, claim = run.store(group).remote, run.claim
    manifest: Manifest | None = None

    def assign(listings: list[dict[str, Signature]]) -> list[Any]:
        nonlocal manifest
        sizes = {rank: {path: mark[0] for path, mark in listings[rank].items()} for rank in set(leaders)}
        uploaders = plan.assign(sizes, leaders)
        manifest = describe(uploaders.keys())
        shares: list[dict[str, Signature]] = [{} for _ in leaders]
        for path, rank in uploaders.items():
            shares[rank][path] = listings[leaders[rank]][path]
        chosen = {path: sizes[leaders[rank]][path] for path, rank in uploaders.items()}
        if names.is_numbered(name):
            remote.delete_folder(name)  # Train V1 hands out an unreported name again
        commit.announce(remote, claim, name, manifest.folder, chosen)
        return [(join(name, manifest.folder), share) for share in shares]

    def seal(shares: list[list[dict[str, Any]]]) -> None:
        nonlocal manifest
        assert manifest
        files = sorted((FileEntry(**entry) for share in shares for entry in share), key=lambda entry: entry.path)
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        manifest = replace(manifest, files=files, time=now, attempt=claim.attempt)
        commit.commit(remote, claim, name, manifest)

    folder, share = group.scatter(f"plan {name}", dict(listing), assign)
    with group.together():
        sizes = {path: size for path, (size, _) in share.items()}
        entries = upload(remote.below(folder), source, sizes, group.rank, group.pulse)
        for path, signature in share.items():
            _check_unchanged(source / path, Signature(*signature), f"{path} of {name}")
    group.agree(f"commit {name}", [vars(entry) for entry in entries], seal)
    return manifest


def _check_unchanged(path: Path, signature: Signature, what: str) -> None:
    with suppress(FileNotFoundError):
        if Signature.of(path) == signature:
            return
    raise IncompleteCheckpointError(
        f"{what} changed while it was being uploaded, so nothing was committed. Finish writing a checkpoint's "
        "files before on_save returns."
    )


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
    reader: str,
    *,
    weights_only: bool = False,
) -> int:
    """Make `checkpoint-N` on every disk hold what its ranks will read. Returns the bytes that this rank fetched.

    `reader` is the layout of the job that will read it.
    """
    manifest, fetched = found.contents, 0
    folder = disk.folder(manifest.step)

    def fetch() -> None:
        nonlocal fetched
        paths = [entry.path for entry in manifest.files]
        paths = layouts.for_inference(paths) if weights_only else paths
        mine = layouts.for_ranks(paths, manifest.layout, disk.ranks) if reader in layouts.ZERO else paths
        disk.adopt(manifest.step)
        fetched = store.fetch(found, mine, folder, overwrite=True, hints=disk.copies(), progress=group.pulse)
        for path in layouts.placeholders(set(paths).difference(mine)):
            (folder / path).touch()

    on_every_disk(group, disk.leaders, fetch)
    return fetched


def first_intact(
    group: Group, leaders: list[int], choice: Choice, fetch: Callable[[StoredCheckpoint], object]
) -> StoredCheckpoint | None:
    """Call `fetch` on all ranks for one candidate after another, until none of them meets damage."""
    while found := share(group, leaders, choice.next):
        try:
            fetch(found)
        except DamagedCheckpointError as error:
            if group.rank == 0:
                with group.together():
                    choice.reject(found, str(error))
        else:
            return found
    return None
