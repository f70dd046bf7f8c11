"""Copy files between two places in storage: inside the store where it can, and otherwise through memory."""

import io
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import xxhash

from ...core.errors import BridgeError, DamagedCheckpointError, StorageError
from ...core.manifest import MIB, FileEntry, block_size_for
from ..backends.backend import Missing, OpenUpload, Transient, join
from .remote import Progress, Remote, in_parallel

_MEMORY = 512 * MIB  # for all blocks on their way
_AHEAD = 4  # blocks that are read at once for a file that must be written in order
_READS = 3  # of a block that arrives wrong, before the fault is taken to be in the store


def goes_in_parts(target: Remote, entry: FileEntry) -> bool:
    return target.backend.parts is not None and entry.size > entry.block_size >= block_size_for(entry.size)


def in_one_store(first: Remote, second: Remote) -> bool:
    """Whether both are S3 at one endpoint."""
    one, other = (getattr(remote.backend, "connection", None) for remote in (first, second))
    if one is None or other is None:
        return False
    return one is other or one.client().meta.endpoint_url == other.client().meta.endpoint_url


def copy_files(source: Remote, target: Remote, entries: Sequence[FileEntry], progress: Progress) -> None:
    """Each file appears whole or not at all. Bytes that pass through this process are checked against their hashes."""
    stop, inside = threading.Event(), threading.Event()
    if in_one_store(source, target):
        inside.set()
    files = [_FileCopy(source, target, entry, progress, stop, inside) for entry in entries]
    held = max((file.held for file in files), default=1)
    workers = max(1, min(source.backend.connections, target.backend.connections, _MEMORY // max(1, held)))
    try:
        in_parallel(lambda step: step(), (step for file in files for step in file.steps()), workers, stop)
    except BaseException:
        with suppress(Transient, BridgeError):  # what stays open is aborted by the next try
            for file in files:
                file.abort()
        raise


class _FileCopy:
    def __init__(
        self,
        source: Remote,
        target: Remote,
        entry: FileEntry,
        progress: Progress,
        stop: threading.Event,
        inside: threading.Event,
    ) -> None:
        """`inside` is set for as long as the store is thought to copy parts itself."""
        self._source, self._target, self._entry, self._progress = source, target, entry, progress
        self._stop, self._inside, self._ranges = stop, inside, entry.ranges()
        self._parts = target.backend.parts if goes_in_parts(target, entry) else None
        self._what = f"copy {source.uri(entry.path)} to {target.uri(entry.path)}"
        self._open: OpenUpload | None = None
        self._tags: dict[int, str] = {}
        self._lock = threading.Lock()
        self.held = min(entry.size, entry.block_size * (1 if self._parts else _AHEAD))

    def steps(self) -> list[Callable[[], None]]:
        return [partial(self._part, index) for index in range(len(self._ranges))] if self._parts else [self._whole]

    def abort(self) -> None:
        if self._parts and self._open:
            self._parts.abort(self._open)

    def _whole(self) -> None:
        put, path = self._target.backend.put, self._entry.path
        if len(self._ranges) <= 1:
            data = self._read(0) if self._ranges else b""
            self._target.retry(self._what, lambda: put(path, data), self._stop)
            self._progress(len(data))
            return
        with ThreadPoolExecutor(_AHEAD, thread_name_prefix="ray-ckpt-transfer") as pool:
            body = _Stream(lambda: self._in_order(pool), self._entry.size, self._progress)
            self._target.retry(self._what, lambda: put(path, body.rewound()), self._stop)

    def _in_order(self, pool: ThreadPoolExecutor) -> Iterator[bytes]:
        coming: deque[Future[bytes]] = deque()
        for index in range(len(self._ranges)):
            coming.append(pool.submit(self._read, index))
            if len(coming) == _AHEAD:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()

    def _part(self, index: int) -> None:
        parts, retry, what, stop = self._parts, self._target.retry, self._what, self._stop
        assert parts
        with self._lock:
            opened = self._open = self._open or retry(what, lambda: parts.begin(self._entry.path), stop)
        try:
            if (tag := self._part_inside(opened, index)) is None:
                data = self._read(index)
                tag = retry(what, lambda: parts.put_part(opened, index + 1, _Block(data)), stop)
            self._progress(self._ranges[index][1])
            with self._lock:
                self._tags[index] = tag
                if len(self._tags) < len(self._ranges):
                    return
            tags = [self._tags[number] for number in range(len(self._ranges))]
            retry(what, lambda: parts.complete(opened, tags, self._entry.size), stop)
        except Missing:
            raise StorageError(
                f"The copy to {self._target.uri(self._entry.path)} was aborted from outside.",
                "Check for another copy to the same place, and try again.",
            ) from None
        self._open = None

    def _part_inside(self, opened: OpenUpload, index: int) -> str | None:
        """None where the store will not, as between accounts. If the source is at fault, reading it says how."""
        if self._parts and self._inside.is_set():
            source = join(self._source.backend.root, self._entry.path)
            request = partial(self._parts.copy_part, opened, index + 1, source, *self._ranges[index])
            try:
                return self._target.retry(self._what, request, self._stop)
            except (Missing, StorageError) as error:
                if getattr(error, "code", None) == "unreachable":
                    raise
                self._inside.clear()
        return None

    def _read(self, index: int) -> bytes:
        entry, (offset, length) = self._entry, self._ranges[index]
        uri = self._source.uri(entry.path)

        def once() -> bytes:
            with self._source.backend.get(entry.path, offset, length) as chunks:
                return b"".join(chunks)

        for _ in range(_READS):
            try:
                data = self._source.retry(f"read {uri}", once, self._stop)
            except Missing:
                raise DamagedCheckpointError(f"{uri} is missing") from None
            if len(data) == length and (entry.blocks is None or xxhash.xxh3_128_hexdigest(data) == entry.blocks[index]):
                return data
        raise DamagedCheckpointError(f"{uri} differs from what was saved, within bytes {offset} to {offset + length}")


class _Block(io.BytesIO):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._length = len(data)

    def __len__(self) -> int:
        return self._length


class _Stream:
    """A whole file as a request body."""

    def __init__(self, blocks: Callable[[], Iterator[bytes]], size: int, progress: Progress) -> None:
        self._begin, self._size, self._progress, self._counted = blocks, size, progress, 0
        self.seek(0)

    def __len__(self) -> int:
        return self._size

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> int:
        """Only the two ends are meaningful."""
        self._at, self._blocks = (self._size, iter(())) if whence == io.SEEK_END else (0, self._begin())
        return self._at

    def rewound(self) -> "_Stream":
        self.seek(0)
        return self

    def read(self, size: int = -1) -> bytes:
        block = next(self._blocks, b"")
        self._at += len(block)
        self._progress(max(0, self._at - self._counted))
        self._counted = max(self._counted, self._at)
        return block
