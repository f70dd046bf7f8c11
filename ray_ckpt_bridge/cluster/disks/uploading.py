"""Upload the files of all disks and commit them as one checkpoint. All ranks plan, upload and commit together."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

from ...core import layouts, names, plan
from ...core.errors import IncompleteCheckpointError
from ...core.manifest import FileEntry, Manifest
from ...store.backends.backend import join
from ...store.records import commit
from ...store.transfer.remote import Remote
from ...store.transfer.reuse import Reuse
from ...store.transfer.upload import hashed, upload_reusing
from ..group import Group
from ..run import Run
from . import redacting
from .disk import Signature
from .early_upload import EarlyUpload
from .messages import LargeMessages

# Given the paths of all disks, on rank 0: the manifest without its files, or an error if they are not enough.
Describe = Callable[[Collection[str]], Manifest]


class Hold(Protocol):
    """Has the agents hold a checkpoint, so that it outlives its workers."""

    def hand_over(self, folder: str, files: Sequence[tuple[FileEntry, Path]], run: Remote) -> Any: ...
    def publish(self, manifest: Manifest, nodes: Sequence[Any], keep_alive: Callable[[], None]) -> None: ...
    def written(self) -> None: ...


def upload_and_commit(
    group: Group,
    run: Run,
    name: str,
    source: Path,
    listing: Mapping[str, Signature],
    leaders: list[int],
    describe: Describe,
    reuse: Reuse | None = None,
    early: EarlyUpload | None = None,
    hold: Hold | None = None,
) -> Manifest | None:
    """Store `source` as the folder `name`. Each disk's leader passes its `listing`. Rank 0 gets the manifest."""
    remote, claim = run.store(group).remote, run.claim
    messages = LargeMessages(group, remote.below(name))
    manifest: Manifest | None = None

    def assign(listings: list[dict[str, Signature]]) -> list[Any]:
        nonlocal manifest
        sizes = {rank: {path: stat[0] for path, stat in listings[rank].items()} for rank in set(leaders)}
        uploaders = plan.assign(sizes, leaders)
        manifest = redacting.of_manifest(describe(uploaders.keys()))
        shares: list[dict[str, Signature]] = [{} for _ in leaders]
        for path, rank in uploaders.items():
            shares[rank][path] = listings[leaders[rank]][path]
        chosen = {path: sizes[leaders[rank]][path] for path, rank in uploaders.items()}
        commit.announce(remote, claim, name, manifest.folder, chosen)
        replicas = {
            rank: [path for path in sizes[rank] if leaders[uploaders[path]] != rank]
            for rank in (sizes if layouts.replicas_must_match(manifest.layout) else ())
        }
        return [(join(name, manifest.folder), share, replicas.get(rank, [])) for rank, share in enumerate(shares)]

    def complete(shares: list[Any]) -> Manifest:
        assert manifest
        files = sorted((FileEntry(**entry) for share, *_ in shares for entry in share), key=lambda entry: entry.path)
        _check_replicas(files, [replicas for _, replicas, *_ in shares], name)
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        return replace(manifest, files=files, time=now, attempt=claim.attempt)

    def publish(shares: list[Any]) -> list[None]:
        assert hold
        hold.publish(complete(shares), [node for *_, node in shares], group.keep_alive)
        return [None] * group.size

    def write_manifest(shares: list[Any]) -> list[None]:
        nonlocal manifest
        manifest = complete(shares)
        commit.commit(remote, claim, name, manifest)
        return [None] * group.size

    with group.together():
        if names.is_numbered(name):  # Train V1 hands out an unreported name again
            group.decide(f"clear {name}", lambda: remote.delete_folder(name))
        folder, share, replicas = messages.scatter(f"plan {name}", dict(listing), assign)
        early = early or EarlyUpload()
        # A copy without credentials goes in the place of each file that has some.
        with redacting.copies(source, [*share, *replicas], group.keep_alive) as (scratch, cleaned):

            def file_of(path: str) -> Path:
                return (scratch if path in cleaned else source) / path

            def check_unchanged() -> None:
                for path, signature in share.items():
                    _check_unchanged(source / path, Signature(*signature), f"{path} of {name}")

            entry_of = cache(lambda path: hashed(file_of(path), path, group.rank, group.keep_alive))
            hashes = {path: entry_of(path).blocks for path in replicas}
            if hold:
                files = [(entry_of(path), file_of(path)) for path in share]
                check_unchanged()
                node = hold.hand_over(folder, files, remote)
                messages.scatter(f"hold {name}", ([vars(entry) for entry, _ in files], hashes, node), publish)
                hold.written()
            send = partial(_send, group, run, remote.below(folder), reuse := reuse or Reuse())
            sizes = {path: size for path, (size, _) in share.items() if path not in cleaned}
            entries = send(source, {path: size for path, size in sizes.items() if path not in early.sizes})
            entries += early.result(entry_of, sizes, reuse)
            stored = {entry.path for entry in entries}
            entries += send(source, {path: size for path, size in sizes.items() if path not in stored})
            entries += send(scratch, {path: size for path, size in cleaned.items() if path in share})
        check_unchanged()
        messages.scatter(f"commit {name}", ([vars(entry) for entry in entries], hashes), write_manifest)
    return manifest


def _send(group: Group, run: Run, to: Remote, reuse: Reuse, folder: Path, sizes: dict[str, int]) -> list[FileEntry]:
    work = partial(upload_reusing, folder.absolute(), sizes, group.rank, reuse)
    entries, learnt = run.agent.run(work, sum(sizes.values()), to, group.keep_alive, threading.Event())
    reuse.merge(learnt)
    return entries


def _check_replicas(files: list[FileEntry], replicas: list[dict[str, list[str]]], name: str) -> None:
    stored = {entry.path: entry for entry in files}
    for rank, hashes in enumerate(replicas):
        for path in (path for path in hashes if hashes[path] != stored[path].blocks):
            raise IncompleteCheckpointError(
                f"{name} was not committed: the disks of ranks {stored[path].rank} and {rank} hold different files "
                f"named {path}, and a checkpoint has room for one. Put the rank in the name, or write it on one rank."
            )


def _check_unchanged(path: Path, signature: Signature, what: str) -> None:
    with suppress(FileNotFoundError):
        if Signature.of(path) == signature:
            return
    raise IncompleteCheckpointError(
        f"{what} changed while it was being uploaded, so nothing was committed. Finish writing a checkpoint's "
        "files before on_save returns."
    )
