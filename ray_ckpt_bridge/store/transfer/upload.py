"""Write files to the store in parallel parts: a new save's files (`upload`), or stored ones (`copy_files`).

Each file appears whole or not at all. The two differ only in where the bytes come from.
"""

import io
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import xxhash

from ...core.errors import BridgeError, IncompleteCheckpointError, LocalDiskError, StorageError
from ...core.manifest import MIB, FileEntry, block_size_for
from ..backends.backend import CHUNK, Body, Missing, OpenUpload, Parts, Transient, join
from .blocks import Block, GrowingFolder, LocalFolder, Source, blocks_of, move
from .remote import Progress, Remote, in_parallel, no_progress
from .reuse import Reuse, StoredFile

T = TypeVar("T")
_Chunks = Callable[[], Iterator[bytes]]  # each call starts again from the first byte
_COPY_MEMORY = 512 * MIB  # for all blocks in flight
_READ_AHEAD = 4  # blocks that are read at once for a file that must be written in order


def in_parts(target: Remote, size: int, block_size: int | None = None) -> bool:
    """Whether a file goes as a multipart upload, a part for each block. Smaller blocks than ours cannot be parts."""
    usual = block_size_for(size)
    return target.backend.parts is not None and size > (block_size or usual) >= usual


def upload(
    remote: Remote,
    source: Path | GrowingFolder,
    sizes: Mapping[str, int],
    rank: int = 0,
    progress: Progress = no_progress,
    reuse: Reuse | None = None,
    stop: threading.Event | None = None,
) -> list[FileEntry]:
    """Store the files below `source` that `sizes` names. Memory is one chunk for each connection."""
    transfer = _Transfer(remote, progress, stop=stop or threading.Event())
    if isinstance(source, GrowingFolder):  # in the order in which they are written
        folder: Source = source.until(transfer.stop)
    else:
        folder, sizes = LocalFolder(source), dict(sorted(sizes.items(), key=lambda item: -item[1]))
    entries = [FileEntry(path, size, rank, block_size_for(size), None) for path, size in sizes.items()]
    files = [_NewFile(transfer, entry, folder, reuse) for entry in entries]
    transfer.run(files, remote.connections)
    if reuse:
        root = remote.backend.root
        reuse.remember([StoredFile(join(root, f.entry.path), f.hashed_entry(), f.tags) for f in files if f.parts])
    return [file.hashed_entry() for file in files]


def upload_reusing(
    source: Path | GrowingFolder,
    sizes: Mapping[str, int],
    rank: int,
    reuse: Reuse,
    remote: Remote,
    progress: Progress,
    stop: threading.Event,
) -> tuple[list[FileEntry], Reuse]:
    """`upload` for another process, from which `reuse` must come back."""
    return upload(remote, source, sizes, rank, progress, reuse, stop), reuse


def copy_files(
    source: Remote,
    target: Remote,
    entries: Sequence[FileEntry],
    progress: Progress,
    stop: threading.Event | None = None,
) -> None:
    """Copy server-side where the store can. Bytes that pass through this process are verified."""
    transfer = _Transfer(target, progress, in_one_store(source, target), stop or threading.Event())
    files = [_CopiedFile(transfer, entry, source) for entry in entries]
    buffered = [min(f.entry.size, f.entry.block_size * (1 if f.parts else _READ_AHEAD)) for f in files]
    transfer.run(files, max(1, min(source.connections, target.connections, _COPY_MEMORY // max([1, *buffered]))))


def in_one_store(first: Remote, second: Remote) -> bool:
    """Whether both are S3 at one endpoint."""
    one, other = (getattr(remote.backend, "connection", None) for remote in (first, second))
    if one is None or other is None:
        return False
    return one is other or one.client().meta.endpoint_url == other.client().meta.endpoint_url


def block_hashes(file: Path, progress: Progress = no_progress) -> list[str]:
    """The hashes that an upload of this file would record."""
    hashes, chunk = [], memoryview(bytearray(CHUNK))
    with open(file, "rb") as source:
        size = os.fstat(source.fileno()).st_size
        for _ in range(0, size, block_size_for(size)):
            digest = xxhash.xxh3_128()
            for _ in range(block_size_for(size) // CHUNK):
                digest.update(chunk[: (count := source.readinto(chunk))])
                progress(count)
            hashes.append(digest.hexdigest())
    return hashes


def hashed(file: Path, path: str, rank: int, progress: Progress) -> FileEntry:
    """The entry that an upload of this file as `path` would record. It counts no byte as moved."""
    size = file.stat().st_size
    return FileEntry(path, size, rank, block_size_for(size), block_hashes(file, lambda _: progress(0)))


@dataclass
class _Transfer:
    """What the files of one call share."""

    target: Remote
    progress: Progress
    server_side: bool = False  # whether to ask the store to copy parts; its first refusal turns this off
    stop: threading.Event = field(default_factory=threading.Event)

    def run(self, files: Sequence["_File"], workers: int) -> None:
        requests = (partial(file.send, part) for file in files for part in file.ranges)
        try:
            in_parallel(lambda send: send(), requests, workers, self.stop)
        except BaseException:
            with suppress(Transient, BridgeError):  # the next attempt, or `gc`, aborts any upload that stays open
                for file in files:
                    file.abort()
            raise


class _File(ABC):
    """One file on its way to the store: a multipart upload with a part for each block, or a single PUT."""

    def __init__(self, transfer: _Transfer, entry: FileEntry) -> None:
        self.transfer, self.entry, self.uri = transfer, entry, transfer.target.uri(entry.path)
        self.parts = transfer.target.backend.parts if in_parts(transfer.target, entry.size, entry.block_size) else None
        self.ranges = blocks_of(entry) if self.parts else [Block(entry, 0, 0, entry.size)]  # one for each request
        self.tags = [""] * len(self.ranges)  # the ETag of each part
        self._unsent = len(self.ranges)
        self._reported = [0] * len(self.ranges)
        self._upload: OpenUpload | None = None
        self._lock = threading.Lock()

    @abstractmethod
    def _open(self, part: Block) -> AbstractContextManager[_Chunks]:
        """The bytes of one of `ranges`."""

    @abstractmethod
    def _copy_server_side(self, parts: Parts, upload: OpenUpload, part: Block) -> str | None:
        """The part's ETag if the store copied it from another object, and None if it must be sent."""

    def send(self, part: Block) -> None:
        try:
            if self.parts:
                self._send_part(self.parts, part)
            else:
                self._put(partial(self.transfer.target.backend.put, self.entry.path), part)
        except Missing:
            raise StorageError(
                f"The upload of {self.uri} was aborted from outside.",
                "Check for another job under this run's name, another copy to the same place, and a lifecycle rule "
                "that aborts uploads too soon.",
            ) from None
        self._report(part, part.length)

    def abort(self) -> None:
        if self.parts and self._upload:
            self.parts.abort(self._upload)

    def _send_part(self, parts: Parts, part: Block) -> None:
        """The first part to start opens the upload, and the last to finish completes it."""
        with self._lock:
            upload = self._upload = self._upload or self._retry(lambda: parts.begin(self.entry.path))
        copied = self._copy_server_side(parts, upload, part)
        self.tags[part.number] = copied or self._put(partial(parts.put_part, upload, part.number + 1), part)
        with self._lock:
            self._unsent -= 1
            if self._unsent:
                return
        self._retry(lambda: parts.complete(upload, self.tags, self.entry.size))
        self._upload = None

    def _put(self, request: Callable[[Body], T], part: Block) -> T:
        with self._open(part) as chunks:
            body = _Body(chunks, part.length, partial(self._report, part))
            return self._retry(lambda: body.send_with(request))

    def _retry(self, call: Callable[[], T]) -> T:
        return self.transfer.target.retry(f"upload {self.uri}", call, self.transfer.stop)

    def _report(self, part: Block, position: int) -> None:
        """Count each byte once, however often a checksum or a retry reads it."""
        self.transfer.progress(max(0, position - self._reported[part.number]))
        self._reported[part.number] = max(position, self._reported[part.number])


class _NewFile(_File):
    """A file of a new save. Its blocks are hashed in the same read that sends them."""

    def __init__(self, transfer: _Transfer, entry: FileEntry, source: Source, reuse: Reuse | None) -> None:
        super().__init__(transfer, entry)
        self._source, self._reuse = source, reuse
        self._hashes: dict[int, list[str]] = {}  # by part, from its latest read

    def hashed_entry(self) -> FileEntry:
        blocks = [digest for part in self.ranges for digest in self._hashes[part.number]]
        if len(blocks) != len(self.entry.ranges()):
            raise StorageError(
                f"The store accepted {self.uri} before it was sent in full.",
                "Check the endpoint and any proxy in front of it.",
                "inconsistent",
            )
        return replace(self.entry, blocks=blocks)

    def _open(self, part: Block) -> AbstractContextManager[_Chunks]:
        return nullcontext(partial(self._start_reading, part))

    def _copy_server_side(self, parts: Parts, upload: OpenUpload, part: Block) -> str | None:
        def digest() -> str:
            for _ in self._start_reading(part):
                self.transfer.progress(0)
            return self._hashes[part.number][0]

        return self._reuse.copy(parts, upload, part, digest) if self._reuse else None

    def _start_reading(self, part: Block) -> Iterator[bytes]:
        """Not a generator: the earlier read's hashes must go even if the store never asks for a byte."""
        self._hashes[part.number] = []
        return self._read(part, self._hashes[part.number])

    def _read(self, part: Block, hashes: list[str]) -> Iterator[bytes]:
        path, digest, at = self.entry.path, xxhash.xxh3_128(), 0
        try:
            for chunk in self._source.chunks(path, part.offset, part.length):
                if self.transfer.stop.is_set():
                    raise BridgeError("The upload was given up.")
                if len(chunk) < min(CHUNK, part.length - at):
                    raise IncompleteCheckpointError(
                        f"{path} shrank while it was being uploaded. Do not change a checkpoint's files after on_save."
                    )
                digest.update(chunk)
                at += len(chunk)
                if at % self.entry.block_size == 0 or at == part.length:
                    hashes.append(digest.hexdigest())
                    digest.reset()
                yield chunk
        except OSError as error:
            raise LocalDiskError(
                f"Cannot read {self._source.uri(path)} to upload it: {error}. Check the disk."
            ) from error


class _CopiedFile(_File):
    """A stored file. Each block is verified in memory before any of it is sent."""

    def __init__(self, transfer: _Transfer, entry: FileEntry, source: Remote) -> None:
        super().__init__(transfer, entry)
        self._source = source

    @contextmanager
    def _open(self, part: Block) -> Iterator[_Chunks]:
        blocks = [part] if self.parts else blocks_of(self.entry)
        if len(blocks) <= 1:
            data = [*map(self._read, blocks)]
            yield lambda: iter(data)
        else:
            with ThreadPoolExecutor(_READ_AHEAD, thread_name_prefix="ray-ckpt-transfer") as pool:
                yield lambda: self._read_ahead(pool, blocks)

    def _copy_server_side(self, parts: Parts, upload: OpenUpload, part: Block) -> str | None:
        """A store may refuse, as between accounts. If the source file is at fault, reading it says how."""
        if self.transfer.server_side:
            key = join(self._source.backend.root, self.entry.path)
            try:
                return self._retry(lambda: parts.copy_part(upload, part.number + 1, key, part.offset, part.length))
            except (Missing, StorageError) as error:
                if getattr(error, "code", None) == "unreachable":
                    raise
                self.transfer.server_side = False
        return None

    def _read_ahead(self, pool: ThreadPoolExecutor, blocks: list[Block]) -> Iterator[bytes]:
        reads: deque[Future[bytes]] = deque()
        for block in blocks:
            reads.append(pool.submit(self._read, block))
            if len(reads) == _READ_AHEAD:
                yield reads.popleft().result()
        while reads:
            yield reads.popleft().result()

    def _read(self, block: Block) -> bytes:
        buffer = io.BytesIO()

        def write(chunk: bytes, at: int) -> None:
            buffer.seek(at - block.offset)
            buffer.write(chunk)

        move(block, self._source, write, self.transfer.stop)
        return buffer.getvalue()


class _Body:
    """A request body. It can be rewound to the start, and `seek(0, SEEK_END)` tells its length."""

    def __init__(self, chunks: _Chunks, length: int, on_read: Callable[[int], None]) -> None:
        self._start, self._length, self._on_read = chunks, length, on_read
        self._failure: Exception | None = None
        self.seek(0)

    def __len__(self) -> int:
        return self._length

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at, self._chunks = (self._length, iter(())) if whence == os.SEEK_END else (0, self._start())
        return self._at

    def read(self, size: int = -1) -> bytes:
        # `size` is ignored. The HTTP client asks for small pieces but sends whatever it gets, and every
        # call into Python takes the GIL from the training thread.
        try:
            chunk = next(self._chunks, b"")
            self._at += len(chunk)
            self._on_read(self._at)
        except Exception as error:
            self._failure = error
            raise
        return chunk

    def send_with(self, request: Callable[[Body], T]) -> T:
        """Make one request. If reading failed, raise that error: HTTP clients would report it as the network's."""
        self.seek(0)
        try:
            return request(self)
        except Exception:
            if self._failure is None:
                raise
        finally:
            self._chunks = iter(())  # closes the file
        raise self._failure
