"""From files on the ranks' disks to one commit: plan, upload, commit. Every rank takes part in each."""

import json
import posixpath
import tempfile
import threading
import uuid
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ...core import layouts, names, plan
from ...core.errors import DamagedCheckpointError, IncompleteCheckpointError, StorageError
from ...core.manifest import MAX_BYTES, FileEntry, Manifest
from ...core.secrets import pickled_secrets
from ...store import commit
from ...store.backends.backend import join
from ...store.transfer.remote import Remote, in_parallel
from ...store.transfer.upload import block_hashes, upload
from ..group import Group
from ..run import Run
from .disk import Signature

# Given the paths of all disks, on rank 0: the manifest without its files, or an error if they are not enough.
Judge = Callable[[Collection[str]], Manifest]

_INLINE = 1024  # bytes, once compressed


def upload_and_commit(
    group: Group, run: Run, name: str, source: Path, listing: Mapping[str, Signature], leaders: list[int], judge: Judge
) -> Manifest | None:
    """Store `source` as the folder `name`. Each disk's leader passes its `listing`. Rank 0 gets the manifest."""
    remote, claim = run.store(group).remote, run.claim
    post = _Post(group, remote.below(name))
    manifest: Manifest | None = None

    def assign(listings: list[dict[str, Signature]]) -> list[Any]:
        nonlocal manifest
        sizes = {rank: {path: mark[0] for path, mark in listings[rank].items()} for rank in set(leaders)}
        uploaders = plan.assign(sizes, leaders)
        manifest = judge(uploaders.keys())
        shares: list[dict[str, Signature]] = [{} for _ in leaders]
        for path, rank in uploaders.items():
            shares[rank][path] = listings[leaders[rank]][path]
        chosen = {path: sizes[leaders[rank]][path] for path, rank in uploaders.items()}
        commit.announce(remote, claim, name, manifest.folder, chosen)
        twins = {
            rank: [path for path in sizes[rank] if leaders[uploaders[path]] != rank]
            for rank in (sizes if layouts.replicas_must_match(manifest.layout) else ())
        }
        return [(join(name, manifest.folder), share, twins.get(rank, [])) for rank, share in enumerate(shares)]

    def seal(shares: list[tuple[list[dict[str, Any]], dict[str, list[str]]]]) -> list[None]:
        nonlocal manifest
        assert manifest
        files = sorted((FileEntry(**entry) for share, _ in shares for entry in share), key=lambda entry: entry.path)
        _check_twins(files, [twins for _, twins in shares], name)
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        manifest = replace(manifest, files=files, time=now, attempt=claim.attempt)
        commit.commit(remote, claim, name, manifest)
        return [None] * group.size

    with group.together():
        if names.is_numbered(name):  # Train V1 hands out an unreported name again
            group.decide(f"clear {name}", lambda: remote.delete_folder(name))
        folder, share, twins = post.scatter(f"plan {name}", dict(listing), assign)
        entries = _upload(group, remote.below(folder), source, share)
        for path, signature in share.items():
            _check_unchanged(source / path, Signature(*signature), f"{path} of {name}")
        hashes = {path: block_hashes(source / path, group.pulse) for path in twins}
        post.scatter(f"commit {name}", ([vars(entry) for entry in entries], hashes), seal)
    return manifest


def _upload(group: Group, to: Remote, source: Path, share: dict[str, Signature]) -> list[FileEntry]:
    """The Trainer pickles its arguments with any token in them. A copy without goes in that file's place."""
    sizes, entries = {path: size for path, (size, _) in share.items()}, []
    for path in [path for path in sizes if posixpath.basename(path) == layouts.ARGUMENTS]:
        if clean := pickled_secrets.without_secrets((source / path).read_bytes()):
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, path).parent.mkdir(parents=True, exist_ok=True)
                entries += upload(to, Path(scratch), {path: Path(scratch, path).write_bytes(clean)}, group.rank)
            del sizes[path]
    return entries + upload(to, source, sizes, group.rank, group.pulse)


def _check_twins(files: list[FileEntry], twins: list[dict[str, list[str]]], name: str) -> None:
    stored = {entry.path: entry for entry in files}
    for rank, hashes in enumerate(twins):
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


class _Post:
    """Lists of files and hashes grow with the checkpoint, so all but the shortest travel through the store."""

    def __init__(self, group: Group, folder: Remote) -> None:
        self._group, self._folder = group, folder

    def scatter(self, purpose: str, value: Any, decide: Callable[[list[Any]], list[Any]]) -> Any:
        """As `Group.scatter`. Each rank then deletes what was stored by it or for it."""

        def answer(letters: list[Any]) -> list[Any]:
            first, *others = decide([value, *self._each(self._open, letters[1:])])
            return [[first], *self._each(self._seal, others)]

        question = self._seal(value) if self._group.rank else None
        reply = self._group.scatter(purpose, question, answer)
        opened = self._open(reply)
        for letter in (question, reply):
            if isinstance(letter, str):
                self._folder.delete(letter)
        return opened

    def _seal(self, value: Any) -> list[Any] | str:
        packed = zlib.compress(json.dumps(value).encode(), 1)
        if len(packed) <= _INLINE:
            return [value]
        self._folder.write(key := f".message-{uuid.uuid4().hex}", packed)
        return key

    def _open(self, letter: list[Any] | str) -> Any:
        if isinstance(letter, list):
            return letter[0]

        def parse(data: bytes, where: str) -> Any:
            try:
                return json.loads(zlib.decompress(data))
            except zlib.error:
                raise DamagedCheckpointError(f"{where} did not come back as it was written. Check the store.") from None

        self._group.pulse()
        if (value := self._folder.load(letter, MAX_BYTES, parse)) is None:
            raise StorageError(f"{self._folder.uri(letter)} is gone.", "Check for another job under this run's name.")
        return value

    def _each(self, call: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        results = list(items)

        def one(index: int) -> None:
            results[index] = call(items[index])

        in_parallel(one, range(len(items)), self._folder.backend.connections, threading.Event())
        return results
