"""From files on the ranks' disks to one commit: plan, upload, commit. Every rank takes part in each."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ..core import plan
from ..core.errors import IncompleteCheckpointError
from ..core.manifest import FileEntry, Manifest
from ..core.names import Claim
from ..store import commit
from ..store.backends.backend import join
from ..store.transfer.remote import Remote
from ..store.transfer.upload import upload
from .disk import Signature
from .group import Group

# Given the paths of all disks, on rank 0: the manifest without its files, or an error if they are not enough.
Describe = Callable[[Collection[str]], Manifest]


def ship(
    group: Group,
    run: Remote,
    claim: Claim,
    name: str,
    source: Path,
    listing: Mapping[str, Signature],
    leaders: list[int],
    describe: Describe,
) -> Manifest | None:
    """Store `source` as the folder `name`. Each disk's leader passes its `listing`. Rank 0 gets the manifest."""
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
        commit.announce(run, claim, name, manifest.folder, chosen)
        return [(join(name, manifest.folder), share) for share in shares]

    def seal(shares: list[list[dict[str, Any]]]) -> None:
        nonlocal manifest
        assert manifest
        files = sorted((FileEntry(**entry) for share in shares for entry in share), key=lambda entry: entry.path)
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        manifest = replace(manifest, files=files, time=now, attempt=claim.attempt)
        commit.commit(run, claim, name, manifest)

    folder, share = group.scatter(f"plan {name}", dict(listing), assign)
    with group.together():
        sizes = {path: size for path, (size, _) in share.items()}
        entries = upload(run.below(folder), source, sizes, group.rank, group.pulse)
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
