"""Ranged downloads, verified by the block and written in place.

Files grow in a hidden folder inside the destination and move into place once all of them are whole. Any
block that is already on this disk, there or in an older copy, is reused instead of fetched.
"""

import errno
import fcntl
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from ...core import layouts
from ...core.errors import BridgeError, DamagedCheckpointError, LocalDiskError
from ...core.manifest import FileEntry
from ...core.units import some
from ..backends.backend import CHUNK, Missing
from .local_disk import disk_errors, require_room
from .remote import Progress, Remote, in_parallel, no_progress

PARTIAL = ".ray-ckpt-partial"
_LOCK = ".ray-ckpt-lock"
_FETCHES = 3  # of a block that arrives wrong, before the fault is taken to be in the store
_LOCAL_READERS = 8

Block = tuple[FileEntry, int, int, int]  # file, index, offset, length
Sink = Callable[[bytes, int], object]
Spans = dict[str, list[range]]  # the bytes that are wanted, for files that are not wanted whole


def check(remote: Remote, entries: Sequence[FileEntry], progress: Progress = no_progress) -> list[str]:
    """Stream the files past their hashes, using no disk. Returns one line for each damaged file."""
    stop = threading.Event()
    damage: dict[str, str] = {}

    def read(block: Block) -> None:
        try:
            if block[0].path not in damage:
                _fetch(remote, block, lambda chunk, at: None, stop)
        except DamagedCheckpointError as error:
            damage.setdefault(block[0].path, str(error))
        progress(block[3])

    in_parallel(read, _blocks(entries, {}), remote.backend.connections, stop)
    return [damage[path] for path in sorted(damage)]


def intact(entries: Sequence[FileEntry], folder: Path, progress: Progress = no_progress) -> list[str]:
    """The paths of those files that `folder` holds, bit for bit."""
    differing = {entry.path for entry in _differing(entries, {}, folder, lambda size: progress(0))}
    return [entry.path for entry in entries if entry.path not in differing]


def download(
    remote: Remote,
    entries: Sequence[FileEntry],
    to: Path,
    *,
    overwrite: bool,
    keep: Iterable[str] = (),
    hints: Sequence[Path] = (),
    spans: Spans | None = None,
    progress: Progress = no_progress,
) -> int:
    """Make `to` hold these files, and return how many bytes had to be fetched.

    Differing files, and strays that a loader would pick up instead of ours, are replaced under `overwrite`
    and are an error otherwise. `keep` names files that are no strays, and `hints` folders with likely copies.
    Outside its `spans` a file is left empty, even within a block, so that nothing can be read from half its bytes.
    """
    total, spans = sum(entry.size for entry in entries), _partial(entries, spans or {})
    with disk_errors(to, total, "restore a checkpoint"), locked(to):
        for entry in entries:
            if not (to / entry.path).parent.resolve().is_relative_to(to.resolve()):
                raise LocalDiskError(f"{to / entry.path} leads out of {to} through a link. Use another folder.")
        stale = _differing(entries, spans, to, progress)
        known = {entry.path for entry in entries}.union(keep)
        strays = [path for path in _loadable_files(to) if path not in known]
        in_the_way = strays + [entry.path for entry in stale if os.path.lexists(to / entry.path)]
        if in_the_way and not overwrite:
            raise LocalDiskError(
                f"{to} already holds other files: {some(in_the_way)}. Choose an empty folder, or allow "
                "replacing them (--force, or overwrite=True)."
            )

        fetched = _assemble(remote, stale, spans, to / PARTIAL, [to, *hints], progress)
        for path in strays:
            (to / path).unlink()
        for entry in stale:
            if (to / entry.path).is_dir() and not (to / entry.path).is_symlink():  # as Lightning's shards are
                shutil.rmtree(to / entry.path)
            (to / entry.path).parent.mkdir(parents=True, exist_ok=True)
            os.replace(to / PARTIAL / entry.path, to / entry.path)
        shutil.rmtree(to / PARTIAL, ignore_errors=True)
    return fetched


@contextmanager
def locked(folder: Path, name: str = _LOCK) -> Iterator[None]:
    """Let one process at a time fill a folder, and leave no lock file behind."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / name
    while True:
        with open(path, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if not _is_at(file.fileno(), path):
                    continue  # the holder before us removed this file, and a third process may hold the next
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # a forked child would keep it past the close


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return False


def _loadable_files(folder: Path) -> list[str]:
    """Files that a loader would read. Folders below that are not the Trainer's are somebody else's."""
    found = [path.name for path in folder.iterdir() if path.is_file()]
    for child in folder.iterdir():
        if child.is_dir() and not child.is_symlink() and layouts.is_training_state(f"{child.name}/x"):
            found += [f"{child.name}/{path.name}" for path in child.iterdir() if path.is_file()]
    return sorted(filter(layouts.is_loaded, found))


def _partial(entries: Iterable[FileEntry], spans: Spans) -> Spans:
    """The spans that leave some of a file out, with those that touch joined."""
    partial: Spans = {}
    for entry in (entry for entry in entries if entry.path in spans):
        joined: list[range] = []
        for span in sorted(spans[entry.path], key=lambda span: span.start):
            start = joined.pop().start if joined and joined[-1].stop == span.start else span.start
            joined.append(range(start, span.stop))
        if joined != [range(entry.size)]:
            partial[entry.path] = joined
    return partial


def _blocks(entries: Iterable[FileEntry], spans: Spans) -> Iterator[Block]:
    for entry in sorted(entries, key=lambda entry: -entry.size):
        wanted = spans.get(entry.path, [range(entry.size)])
        for index, (offset, length) in enumerate(entry.ranges()):
            if any(span.start < offset + length and offset < span.stop for span in wanted):
                yield entry, index, offset, length


def _differing(entries: Sequence[FileEntry], spans: Spans, folder: Path, progress: Progress) -> list[FileEntry]:
    """The files that `folder` does not already hold, bit for bit."""
    differing = {entry.path for entry in entries if not _has_size(folder / entry.path, entry.size)}

    def compare(block: Block) -> None:
        path = block[0].path
        if path not in differing and not _holds(folder / path, block):
            differing.add(path)
        progress(0)

    present = [entry for entry in entries if entry.path not in differing]
    in_parallel(compare, _blocks(present, spans), _LOCAL_READERS, threading.Event())
    progress(sum(entry.size for entry in entries if entry.path not in differing))
    return [entry for entry in entries if entry.path in differing]


def _assemble(
    remote: Remote,
    entries: Sequence[FileEntry],
    spans: Spans,
    partial: Path,
    copies: Sequence[Path],
    progress: Progress,
) -> int:
    begun = {entry.path for entry in entries if _has_size(partial / entry.path, entry.size)} - spans.keys()
    for path in list(partial.rglob("*")):  # what a download of another checkpoint left takes room
        if not path.is_dir() and path.relative_to(partial).as_posix() not in begun:
            path.unlink()
    held = sum(min(e.size, (partial / e.path).stat().st_blocks * 512) for e in entries if e.path in begun)
    needed = sum(sum(map(len, spans[e.path])) if e.path in spans else e.size for e in entries)
    require_room(partial.parent, needed - held, "restore a checkpoint")
    for entry in entries:
        if entry.path not in begun:
            (partial / entry.path).parent.mkdir(parents=True, exist_ok=True)
            with open(partial / entry.path, "wb") as file:
                file.truncate(entry.size)
    sources = {e.path: [c / e.path for c in copies if _has_size(c / e.path, e.size)] for e in entries}
    turns = {entry.path: threading.Lock() for entry in entries}  # the kernel spins on writers to one file
    stop = threading.Event()
    fetched: list[int] = []

    def fill(block: Block) -> None:
        entry, _, _, length = block
        target = partial / entry.path
        if entry.path not in begun or not _holds(target, block):
            with open(target, "r+b") as file:

                def write(chunk: bytes, at: int) -> None:
                    with turns[entry.path]:
                        for span in spans.get(entry.path, [range(entry.size)]):
                            if part := memoryview(chunk)[max(0, span.start - at) : max(0, span.stop - at)]:
                                file.seek(max(at, span.start))
                                file.write(part)
                    progress(0)

                if not any(_holds(copy, block) and _holds(copy, block, write) for copy in sources[entry.path]):
                    _fetch(remote, block, write, stop)
                    fetched.append(length)
        progress(length)

    in_parallel(fill, _blocks(entries, spans), remote.backend.connections, stop)
    return sum(fetched)


def _has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def _holds(path: Path, block: Block, sink: Sink = lambda chunk, at: None) -> bool:
    entry, _, offset, length = block
    if entry.blocks is None:
        return False
    with suppress(PermissionError, FileNotFoundError), open(path, "rb", buffering=0) as file:
        end = offset + length
        chunks = (os.pread(file.fileno(), min(CHUNK, end - at), at) for at in range(offset, end, CHUNK))
        return _matches(chunks, block, sink)
    return False


def _matches(chunks: Iterable[bytes], block: Block, sink: Sink) -> bool:
    entry, index, at, length = block
    end = at + length
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        if at + len(chunk) > end:
            return False
        digest.update(chunk)
        sink(chunk, at)
        at += len(chunk)
    return at == end and (entry.blocks is None or digest.hexdigest() == entry.blocks[index])


def _fetch(remote: Remote, block: Block, sink: Sink, stop: threading.Event) -> None:
    entry, _, offset, length = block

    def deliver(chunk: bytes, at: int) -> None:
        if stop.is_set():
            raise BridgeError("The download was given up.")
        sink(chunk, at)

    def once() -> bool:
        with remote.backend.get(entry.path, offset, length) as chunks:
            return _matches(chunks, block, deliver)

    try:
        if any(remote.retry(f"download {remote.uri(entry.path)}", once, stop) for _ in range(_FETCHES)):
            return
    except Missing:
        raise DamagedCheckpointError(f"{remote.uri(entry.path)} is missing") from None
    raise DamagedCheckpointError(
        f"{remote.uri(entry.path)} differs from what was saved, within bytes {offset} to {offset + length}"
    )
