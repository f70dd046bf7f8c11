"""The block mover: read a block from a `Source`, verify it against the manifest's hash, and pass it to a sink.

Downloads, copies and `verify` all read through `move`.
"""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from threading import Event
from typing import BinaryIO, NamedTuple, Protocol

import xxhash

from ...core.errors import BridgeError, DamagedCheckpointError
from ...core.manifest import FileEntry
from ..backends.backend import CHUNK, Missing, Transient
from .remote import Progress, in_parallel, no_progress
from .retry import Retrier

Sink = Callable[[bytes, int], object]  # takes a chunk and its offset in the file
_READS = 3  # a block that arrives wrong this many times is damaged at its source


class Block(NamedTuple):
    entry: FileEntry
    number: int
    offset: int
    length: int


class Source(Protocol):
    """Somewhere that holds a checkpoint's files: a `LocalFolder`, a `Peer`, or a `Remote` folder of the store."""

    @property
    def connections(self) -> int:
        """How many blocks are worth reading at once."""

    @property
    def retry(self) -> Retrier: ...

    def uri(self, key: str = "") -> str: ...

    def chunks(self, key: str, offset: int, length: int) -> Generator[bytes, None, None]:
        """Stream a range of a file, in one try. It may raise `Missing` or `Transient`, or end early."""


class LocalFolder:
    """A folder on this machine as a `Source`. Its faults are `OSError`s, for the caller to explain."""

    connections, retry = 8, Retrier(0)

    def __init__(self, path: Path) -> None:
        self.path = path

    def uri(self, key: str = "") -> str:
        return str(self.path / key)

    def chunks(self, key: str, offset: int, length: int) -> Generator[bytes, None, None]:
        end = offset + length
        with open(self.path / key, "rb", buffering=0) as file:
            for at in range(offset, end, CHUNK):
                yield os.pread(file.fileno(), min(CHUNK, end - at), at)


class GrowingFolder(LocalFolder):
    """Files that are being appended to, in `path` or in `final`, to which they may move. A read waits for its bytes."""

    def __init__(self, path: Path, final: Path, stop: Event | None = None) -> None:
        self.path, self.final, self._stop = path, final, stop

    def until(self, stop: Event) -> "GrowingFolder":
        return GrowingFolder(self.path, self.final, stop)

    def chunks(self, key: str, offset: int, length: int) -> Generator[bytes, None, None]:
        end = offset + length
        while not (file := self._open(key)):
            self._wait()
        with file:
            for at in range(offset, end, CHUNK):
                while os.fstat(file.fileno()).st_size < min(at + CHUNK, end):
                    self._wait()
                yield os.pread(file.fileno(), min(CHUNK, end - at), at)

    def _open(self, key: str) -> BinaryIO | None:
        for folder in (self.path, self.final):
            with suppress(FileNotFoundError):
                return open(folder / key, "rb", buffering=0)
        return None

    def _wait(self) -> None:
        if not self._stop or self._stop.wait(0.01):
            raise BridgeError("The upload was given up.")


def blocks_of(entry: FileEntry) -> list[Block]:
    return [Block(entry, number, offset, length) for number, (offset, length) in enumerate(entry.ranges())]


def largest_first(entries: Iterable[FileEntry]) -> Iterator[Block]:
    """The blocks of these files. Small files come last, to fill the connections that fall idle."""
    for entry in sorted(entries, key=lambda entry: -entry.size):
        yield from blocks_of(entry)


def discard(chunk: bytes, offset: int) -> None:
    """The sink for a block that is only verified."""


def move(
    block: Block, source: Source, sink: Sink, stop: Event, caches: Iterable[Source] = (), peer: Source | None = None
) -> Source:
    """Pass the block to `sink` from the first that has it intact of `caches`, `peer` and `source`. Returns which.

    The sink may get a range more than once, and only the last pass is verified. If this raises, what the sink got
    must not be used. A cache is verified before it is read into the sink, so a stale one costs no writes.
    """

    def until_stopped(chunk: bytes, offset: int) -> None:
        if stop.is_set():
            raise BridgeError("The transfer was given up.")
        sink(chunk, offset)

    for cache in caches:
        if holds(cache, block) and holds(cache, block, until_stopped):
            return cache
    if peer and holds(peer, block, until_stopped):
        return peer
    uri, end = source.uri(block.entry.path), block.offset + block.length
    try:
        for _ in range(_READS):
            if source.retry(f"download {uri}", lambda: _read(source, block, until_stopped), stop):
                return source
    except Missing:
        raise DamagedCheckpointError(f"{uri} is missing") from None
    raise DamagedCheckpointError(f"{uri} differs from what was saved, within bytes {block.offset} to {end}")


def holds(cache: Source, block: Block, sink: Sink = discard) -> bool:
    """Whether one read shows that the cache has this block. A block with no recorded hash never matches."""
    with suppress(Missing, Transient, FileNotFoundError, PermissionError):
        return block.entry.blocks is not None and _read(cache, block, sink)
    return False


def _read(source: Source, block: Block, sink: Sink) -> bool:
    """Whether the bytes had the block's length and, if one is recorded, its hash."""
    entry, at, end = block.entry, block.offset, block.offset + block.length
    digest = xxhash.xxh3_128()
    with closing(source.chunks(entry.path, block.offset, block.length)) as chunks:
        for chunk in chunks:
            if at + len(chunk) > end:
                return False
            digest.update(chunk)
            sink(chunk, at)
            at += len(chunk)
    return at == end and (entry.blocks is None or digest.hexdigest() == entry.blocks[block.number])


def check(source: Source, entries: Sequence[FileEntry], progress: Progress = no_progress) -> list[str]:
    """Verify the files without storing them. Returns one line for each damaged file."""
    stop = Event()
    damage: dict[str, str] = {}

    def verify(block: Block) -> None:
        try:
            if block.entry.path not in damage:
                move(block, source, discard, stop)
        except DamagedCheckpointError as error:
            damage.setdefault(block.entry.path, str(error))
        progress(block.length)

    in_parallel(verify, largest_first(entries), source.connections, stop)
    return [damage[path] for path in sorted(damage)]
