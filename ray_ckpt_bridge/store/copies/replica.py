"""Copy one checkpoint's folder, whole or absent. Copying again finishes or repairs an earlier copy."""

import json
import posixpath
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from ...core import layouts, names
from ...core import manifest as manifests
from ...core.errors import CheckpointNotFoundError, ConfigurationError, DamagedCheckpointError, StorageError
from ...core.manifest import FileEntry, block_size_for
from .. import garbage
from ..backends import temporary
from ..backends.backend import join
from ..catalog import StoredCheckpoint
from ..records import commit, ray_list
from ..transfer import blocks
from ..transfer.remote import Progress, Remote
from ..transfer.retry import jitter
from ..transfer.upload import copy_files, in_parts

_RECORD = ".next-steps-"
_RENEWAL = 60.0  # seconds between two writes of a copy's marker


def make(
    source: Remote,
    found: StoredCheckpoint,
    target: Remote,
    path: str,
    quick: bool,
    progress: Progress,
    listed: Collection[str] | None = None,
) -> bool:
    """Copy a usable checkpoint of `source` to `path` below `target`. False if it was there already.

    `progress` counts each byte twice, copied and read back, or once if `quick`. A `CheckpointNotFoundError` says
    that the checkpoint was deleted meanwhile. `listed` is Ray's list of the source, if the caller has read it.
    """
    was_listed = _is_listed(source, found.name) if listed is None else found.name in listed
    try:
        was_whole = _holds(target, path, found)
        with _marked(target, path, found, was_whole, progress) as renewing:
            return _make(source, found, target, path, was_whole, quick, renewing)
    except DamagedCheckpointError as error:
        if names.MANIFEST not in target.children(path):
            garbage.abort_uploads(target, path)
            target.delete_folder(path)
        # Ray takes a name off its list, and then deletes the folder.
        is_gone = found.status == "committed" and names.MANIFEST not in source.children(found.name)
        if (was_listed or is_gone) and not _is_listed(source, found.name):
            raise CheckpointNotFoundError(
                f"{found.uri} was deleted while it was being copied, as by a running job's num_to_keep. Choose a "
                "newer checkpoint, or let the job keep its own with keep_every."
            ) from None
        raise DamagedCheckpointError(
            f"Could not copy {found.label}, which is damaged: {str(error).rstrip('.')}. `ray-ckpt verify` shows "
            "which checkpoints are intact."
        ) from None


def take_name(refuse_if_taken: Callable[[], None], write: Callable[[], object], undo: Callable[[], None]) -> None:
    """Take a name that another process may be taking at the same time, with no conditional write.

    Each process writes and then checks again. One that sees a rival undoes its write, as the rival may already have
    succeeded. If both undo, the first to retry wins, and `refuse_if_taken` raises a `ConfigurationError` in the other.
    """
    delay = 0.1
    while True:
        refuse_if_taken()
        write()
        try:
            return refuse_if_taken()
        except ConfigurationError:
            undo()
        time.sleep(jitter.uniform(0, delay))
        delay = min(delay * 2, 30)


@contextmanager
def _marked(
    target: Remote, path: str, found: StoredCheckpoint, was_whole: bool, progress: Progress
) -> Iterator[Progress]:
    """Remove what killed copies left, and write a marker so that `gc` spares this copy. A failure leaves the marker."""
    own, renewed = temporary.marker_name(), time.monotonic()
    stored = target.walk(path)
    # A folder with no manifest that is only being repaired must not get a marker: it would look unfinished.
    is_new = not was_whole and (found.status == "committed" or not stored or any(map(temporary.is_marker, stored)))

    def renewing(size: int) -> None:
        nonlocal renewed
        if is_new and (now := time.monotonic()) - renewed > _RENEWAL:
            renewed = now
            target.write(join(path, own), b"")
        progress(size)

    if is_new:
        target.write(join(path, own), b"")
    wanted = {join(found.contents.folder, entry.path) for entry in found.contents.files}
    for file in stored.keys() - wanted - {own}:
        if temporary.is_abandoned(file, stored[file]):
            target.delete(join(path, file))
    yield renewing
    # The folder is whole now, so other processes' markers can go too.
    for file in {*filter(temporary.is_marker, stored), *[own] * is_new} - wanted:
        target.delete(join(path, file))


def _make(
    source: Remote, found: StoredCheckpoint, target: Remote, path: str, was_whole: bool, quick: bool, progress: Progress
) -> bool:
    is_commit, passes = found.status == "committed", 1 if quick else 2
    folder = found.contents.folder if is_commit else ""
    entries = found.contents.files if is_commit else _all_files(source, found)
    origin, copy = source.below(join(found.name, folder)), target.below(join(path, folder))

    stored = copy.walk("")
    present = [entry for entry in entries if entry.path in stored and stored[entry.path].size == entry.size]
    if not (quick and was_whole):  # what an earlier try left may be wrong
        present = _intact(copy, present, lambda size: progress(0))
    progress(passes * sum(entry.size for entry in present))
    have = {entry.path for entry in present}
    lacking = [entry for entry in entries if entry.path not in have]
    if not lacking and (was_whole or not is_commit):
        _copy_records(source, found, target, path)
        return False

    manifest = _manifest_of(source, found) if is_commit else None
    if problems := commit.size_problems(source, found.name, found.contents):
        raise DamagedCheckpointError(problems[0])
    garbage.abort_uploads(target, path)
    if multipart := [join(folder, entry.path) for entry in lacking if in_parts(copy, entry.size, entry.block_size)]:
        target.write(join(path, commit.INTENT), json.dumps(multipart).encode())
    # With no manifest, the Trainer's state is what makes a folder look like a checkpoint.
    last = [entry for entry in lacking if not is_commit and posixpath.basename(entry.path) == layouts.STATE]
    for batch in ([entry for entry in lacking if entry not in last], last):
        copy_files(origin, copy, batch, progress)
    problems = [] if quick else blocks.check(copy, lacking, progress)
    if problems and (damage := blocks.check(origin, lacking, lambda size: progress(0))):
        raise DamagedCheckpointError(damage[0])
    if problems := problems or commit.size_problems(target, path, found.contents):
        raise StorageError(f"After the copy, {problems[0]}.", "Check the store, and try again.", "inconsistent")
    _copy_records(source, found, target, path)
    if multipart:
        target.delete(join(path, commit.INTENT))
    if manifest and not was_whole:
        target.write(join(path, names.MANIFEST), manifest)
    return True


def _holds(target: Remote, path: str, found: StoredCheckpoint) -> bool:
    """Whether this checkpoint is committed there. Under Train V1, two runs use the same folder names."""
    try:
        there = target.load(join(path, names.MANIFEST), manifests.MAX_BYTES, manifests.loads)
    except DamagedCheckpointError:
        return False
    if there and there.files != found.contents.files:
        raise ConfigurationError(f"{target.uri(path)} holds another checkpoint. Remove it, or choose another place.")
    return there is not None


def _intact(folder: Remote, entries: list[FileEntry], progress: Progress) -> list[FileEntry]:
    hashed = [entry for entry in entries if entry.blocks]
    if not blocks.check(folder, hashed, progress):
        return entries
    return [entry for entry in entries if not (entry.blocks and blocks.check(folder, [entry], progress))]


def _manifest_of(source: Remote, found: StoredCheckpoint) -> bytes:
    """The stored bytes, which keep any fields of a later release."""
    key = join(found.name, names.MANIFEST)
    pair = source.load(key, manifests.MAX_BYTES, lambda data, where: (data, manifests.loads(data, where)))
    if pair is None or pair[1].files != found.contents.files:
        raise DamagedCheckpointError(f"{source.uri(key)} is missing")
    return pair[0]


def _all_files(source: Remote, found: StoredCheckpoint) -> list[FileEntry]:
    sizes = {path: stat.size for path, stat in source.walk(found.name).items() if names.is_safe_path(path)}
    if not sizes:
        raise DamagedCheckpointError(f"{found.uri} is gone")
    return [FileEntry(path, size, 0, block_size_for(size), None) for path, size in sizes.items()]


def _copy_records(source: Remote, found: StoredCheckpoint, target: Remote, path: str) -> None:
    """Copy the records of the steps that followed the save. A resume compares its own steps with them."""
    for name in set(source.children(found.name)).difference(target.children(path)):
        if name.startswith(_RECORD) and (data := source.read(join(found.name, name), manifests.MAX_BYTES)):
            target.write(join(path, name), data)


def _is_listed(run: Remote, name: str) -> bool:
    return bool((known := ray_list.read_if_intact(run)) and name in known.names)
