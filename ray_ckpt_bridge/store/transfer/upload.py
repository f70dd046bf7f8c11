"""Upload files in parallel parts, hashing each byte in the read that sends it."""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import xxhash

from ...core.errors import BridgeError, IncompleteCheckpointError, LocalDiskError, StorageError
from ...core.manifest import FileEntry, block_size_for
from ..backends.backend import CHUNK, Missing, OpenUpload, Transient, join
from .remote import Progress, Remote, in_parallel, no_progress
from .reuse import Reuse, Stored

T = TypeVar("T")


def in_parts(remote: Remote, size: int) -> bool:
    return remote.backend.parts is not None and size > block_size_for(size)


def upload(
    remote: Remote,
    source: Path,
    sizes: Mapping[str, int],
    rank: int = 0,
    progress: Progress = no_progress,
    reuse: Reuse | None = None,
) -> list[FileEntry]:
    """Store the files below `source` that `sizes` names. Memory is one chunk for each connection."""
    stop = threading.Event()
    files = [
        _FileUpload(
            remote, source / path, FileEntry(path, size, rank, block_size_for(size), None), progress, stop, reuse
        )
        for path, size in sorted(sizes.items(), key=lambda item: -item[1])
    ]
    pieces = ((file, index) for file in files for index in range(len(file.pieces)))
    try:
        in_parallel(lambda piece: piece[0].send(piece[1]), pieces, remote.backend.connections, stop)
    except BaseException:
        with suppress(Transient, BridgeError):  # what stays open is collected by a later attempt
            for file in files:
                file.abort()
        raise
    if reuse:
        reuse.remember([file.stored() for file in files if file.parts])
    return [file.result() for file in files]


def block_hashes(file: Path, progress: Progress = no_progress) -> list[str]:
    """What an upload of this file would record."""
    hashes = []
    with open(file, "rb") as source:
        while block := source.read(block_size_for(os.fstat(source.fileno()).st_size)):
            hashes.append(xxhash.xxh3_128_hexdigest(block))
            progress(len(block))
    return hashes


class _FileUpload:
    def __init__(
        self,
        remote: Remote,
        source: Path,
        entry: FileEntry,
        progress: Progress,
        stop: threading.Event,
        reuse: Reuse | None,
    ) -> None:
        self.reuse = reuse
        self.remote, self.source, self.entry, self.progress, self.stop = remote, source, entry, progress, stop
        self.parts = remote.backend.parts if in_parts(remote, entry.size) else None
        self.pieces = entry.ranges() if self.parts else [(0, entry.size)]
        self.hashes: dict[int, list[str]] = {}
        self.tags: dict[int, str] = {}
        self.open: OpenUpload | None = None
        self.lock = threading.Lock()

    def send(self, index: int) -> None:
        try:
            descriptor = os.open(self.source, os.O_RDONLY)
        except OSError as error:
            raise LocalDiskError(f"Cannot read {self.source} to upload it: {error}. Check the disk.") from error
        try:
            body = _Slice(self, descriptor, *self.pieces[index])
            self._send(index, body)
            self.hashes[index] = body.hashes
        except Missing:
            raise StorageError(
                f"The upload of {self.remote.uri(self.entry.path)} was aborted from outside.",
                "Check for another job under this run's name, and for a lifecycle rule that aborts uploads too soon.",
            ) from None
        finally:
            os.close(descriptor)

    def _send(self, index: int, body: "_Slice") -> None:
        key, parts, retry = self.entry.path, self.parts, self.remote.retry
        what = f"upload {self.remote.uri(key)}"
        if parts is None:
            retry(what, lambda: body.sent(lambda: self.remote.backend.put(key, body)), self.stop)
            return
        with self.lock:
            opened = self.open = self.open or retry(what, lambda: parts.begin(key), self.stop)
        if not (tag := self.reuse and self.reuse.copy(parts, opened, self.entry, index, body.digest)):
            tag = retry(what, lambda: body.sent(lambda: parts.put_part(opened, index + 1, body)), self.stop)
        with self.lock:
            self.tags[index] = tag
            if len(self.tags) < len(self.pieces):
                return
        tags = [self.tags[number] for number in range(len(self.pieces))]
        retry(what, lambda: parts.complete(opened, tags, self.entry.size), self.stop)
        self.open = None

    def abort(self) -> None:
        if self.parts and self.open:
            self.parts.abort(self.open)

    def stored(self) -> Stored:
        tags = [self.tags[number] for number in range(len(self.pieces))]
        return Stored(join(self.remote.backend.root, self.entry.path), self.result(), tags)

    def result(self) -> FileEntry:
        blocks = [block for index in range(len(self.pieces)) for block in self.hashes[index]]
        if len(blocks) != len(self.entry.ranges()):
            raise StorageError(
                f"The store accepted {self.remote.uri(self.entry.path)} before it was sent in full.",
                "Check the endpoint and any proxy in front of it.",
                "inconsistent",
            )
        return replace(self.entry, blocks=blocks)


class _Slice:
    """A range of a file as a request body."""

    def __init__(self, file: _FileUpload, descriptor: int, start: int, length: int) -> None:
        self._file, self._descriptor, self._start, self._length = file, descriptor, start, length
        self._counted = 0
        self._failure: Exception | None = None
        self.seek(0)

    def __len__(self) -> int:
        return self._length

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> int:
        """Only the two ends are meaningful: hashes need the bytes in order."""
        self._at = offset + (self._length if whence == os.SEEK_END else 0)
        self._hash = xxhash.xxh3_128()
        self.hashes: list[str] = []
        return self._at

    def digest(self) -> str:
        """Of a slice that is one block."""
        self.seek(0)
        while self.read():
            pass
        return self.hashes[0]

    def sent(self, request: Callable[[], T]) -> T:
        """Make one request with this body. HTTP clients report a body's own failure as the network's."""
        self.seek(0)
        try:
            return request()
        except Exception:
            if self._failure is None:
                raise
        raise self._failure

    def read(self, size: int = -1) -> bytes:
        # `size` is ignored. The HTTP client asks for small pieces but sends whatever it gets, and every
        # trip through Python takes the interpreter lock from the training thread.
        try:
            return self._next_chunk()
        except Exception as error:
            self._failure = error
            raise

    def _next_chunk(self) -> bytes:
        file = self._file
        wanted = min(CHUNK, self._length - self._at)
        if file.stop.is_set():
            raise BridgeError("The upload was given up.")
        if wanted <= 0:
            return b""
        try:
            chunk = os.pread(self._descriptor, wanted, self._start + self._at)
        except OSError as error:
            raise LocalDiskError(f"Cannot read {file.source} to upload it: {error}. Check the disk.") from error
        if len(chunk) < wanted:
            raise IncompleteCheckpointError(
                f"{file.entry.path} shrank while it was being uploaded. Do not change a checkpoint's files "
                "after on_save."
            )
        self._hash.update(chunk)
        self._at += wanted
        if self._at % file.entry.block_size == 0 or self._at == self._length:
            self.hashes.append(self._hash.hexdigest())
            self._hash.reset()
        file.progress(max(0, self._at - self._counted))
        self._counted = max(self._counted, self._at)
        return chunk
