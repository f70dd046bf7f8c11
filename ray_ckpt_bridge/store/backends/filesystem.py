"""The backend for local and NFS paths, and for any `pyarrow.fs` filesystem that is used as it is."""

import errno
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pyarrow import fs as arrow

from ...core.errors import BridgeError, StorageCode, StorageError
from ...core.secrets.redaction import redacted
from . import temporary
from .backend import CHUNK, Body, Missing, Stat, Transient, join
from .uris import uri_of

_PERMANENT_ERRNO = {errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR, errno.EEXIST}
_NO_RENAME = {errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV}
# Arrow reports remote faults as text only.
_REFUSALS: dict[StorageCode, str] = {
    "access-denied": "ACCESS_DENIED|PERMISSION_DENIED",
    "credentials": "INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|UNAUTHENTICATED",
    "no-bucket": "NO_SUCH_BUCKET|[Bb]ucket .* not found|bucket does not exist",
}


class FilesystemBackend:
    parts = None

    def __init__(self, filesystem: arrow.FileSystem, root: str, base: str = "") -> None:
        self.filesystem = filesystem
        self._base = base  # of a subtree, with its trailing slash; `root` and `at` are relative to it
        self.root = root.rstrip("/") or root
        self.is_local = isinstance(filesystem, arrow.LocalFileSystem)
        # Asked to create a folder, an object store's filesystem would create a bucket whose name was mistyped.
        self._has_folders = not re.search(r"\b(s3|gcs|gs)\b", filesystem.type_name)
        # A remote filesystem's writers each buffer tens of megabytes.
        self.connections = 8 if self.is_local else 4

    def uri(self, key: str = "") -> str:
        return uri_of(self.filesystem, self._path(key))

    def at(self, path: str) -> "FilesystemBackend":
        return type(self)(self.filesystem, path, self._base)

    def children(self, folder: str) -> list[str]:
        return sorted(info.base_name for info in self._list(folder, recursive=False))

    def walk(self, folder: str) -> dict[str, Stat]:
        prefix = self._path(folder).strip("/") + "/"
        return {
            info.path.lstrip("/").removeprefix(prefix): Stat(info.size, info.mtime)
            for info in self._list(folder, recursive=True)
            if info.is_file and not info.path.endswith("/")
        }

    @contextmanager
    def get(self, key: str, start: int = 0, length: int | None = None) -> Iterator[Iterator[bytes]]:
        with self.faults("read", key):
            self._forget_listings()
            file = self._open(self._path(key))
            size = file.size()
        with file:
            yield self._chunks(key, file.read_at, size, start, length)

    def _open(self, path: str) -> Any:
        try:
            return self.filesystem.open_input_file(path)
        except OSError as error:
            # A folder is no object, and some filesystems say "not found" for any fault: ask what is there.
            if not (self.is_local or isinstance(error, FileNotFoundError)) or _refusal(error):
                raise
            if not self.filesystem.get_file_info(path).is_file:
                raise Missing(path) from None
            if isinstance(error, FileNotFoundError):
                raise Transient("the file is there but could not be opened") from None
            raise

    def _chunks(
        self, key: str, read_at: Callable[[int, int], bytes], size: int, start: int, length: int | None
    ) -> Iterator[bytes]:
        chunk_size = CHUNK if self.is_local else 8 * CHUNK  # each read of a remote file is a request
        with self.faults("read", key):
            end = size if length is None else min(size, start + length)
            while start < end:
                chunk = read_at(min(chunk_size, end - start), start)
                if not chunk:
                    raise Transient("a read ended early")
                start += len(chunk)
                yield chunk

    def put(self, key: str, body: Body | bytes) -> None:
        chunks = [body] if isinstance(body, bytes) else iter(body.read, b"")
        path = self._path(key)
        with self.faults("write", key):
            if self.is_local:
                _write_durably(path, chunks)
                return
            if self._has_folders:
                self.filesystem.create_dir(path.rpartition("/")[0])
            # By default Arrow would compress a file whose name ends in .gz.
            with self.filesystem.open_output_stream(path, compression=None) as stream:
                for count, chunk in enumerate(chunks, 1):
                    stream.write(chunk)
                    if count % 32 == 0 and self.filesystem.type_name in ("s3", "abfs"):
                        stream.flush()  # Arrow queues parts and blocks in memory without limit
            self._forget_listings()
            stored = self.filesystem.get_file_info(path).size
            if stored != len(body):
                raise Transient(f"{stored} of {len(body)} bytes arrived")

    def delete(self, key: str) -> None:
        with suppress(Missing), self.faults("delete", key):
            self.filesystem.delete_file(self._path(key))

    def delete_folder(self, folder: str) -> None:
        with suppress(Missing), self.faults("delete", folder):
            self._forget_listings()
            self.filesystem.delete_dir(self._path(folder))

    def _path(self, key: str) -> str:
        path = join(self.root, key)
        return (self._base + path.lstrip("/")).rstrip("/") if self._base else path

    def _list(self, folder: str, recursive: bool) -> list[arrow.FileInfo]:
        with suppress(Missing), self.faults("list", folder):
            self._forget_listings()
            if not self.filesystem.get_file_info(self._path(folder)).is_file:
                selector = arrow.FileSelector(self._path(folder), allow_not_found=True, recursive=recursive)
                return list(self.filesystem.get_file_info(selector))
        return []

    def _forget_listings(self) -> None:
        """fsspec caches listings, and other machines write here too."""
        handler = getattr(self.filesystem, "handler", None)
        if isinstance(handler, arrow.FSSpecHandler):
            handler.fs.invalidate_cache()

    @contextmanager
    def faults(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except (BridgeError, Missing, Transient):
            raise
        except Exception as error:  # an fsspec filesystem raises whatever its client library does
            if isinstance(error, NotADirectoryError) and action != "write":
                raise Missing(self.uri(key)) from None
            permanent = (
                isinstance(error, ValueError | TypeError | NotImplementedError)
                or getattr(error, "errno", None) in _PERMANENT_ERRNO
                or _refusal(error)
            )
            if isinstance(error, FileNotFoundError) and not permanent and action != "write":
                raise Missing(self.uri(key)) from None
            if permanent or (self.is_local and getattr(error, "errno", None) not in (errno.EIO, errno.ESTALE)):
                raise StorageError(
                    f"Could not {action} {self.uri(key)}: {redacted(error)}.",
                    "Check that the place exists, has room, and can be read and written from every node.",
                    _refusal(error) or "other",
                ) from None
            raise Transient(f"{type(error).__name__}: {redacted(error)}") from None


def _refusal(error: Exception) -> StorageCode | None:
    if isinstance(error, PermissionError) or getattr(error, "errno", None) in (errno.EACCES, errno.EPERM):
        return "access-denied"
    return next((code for code, text in _REFUSALS.items() if re.search(text, str(error))), None)


def _write_durably(path: str, chunks: Any) -> None:
    """Make the file appear whole or not at all, and outlast a power cut."""
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, temporary.file_name())
    try:
        with open(partial, "wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        try:
            os.replace(partial, path)
        except OSError as error:
            if error.errno not in _NO_RENAME:
                raise
            raise StorageError(
                f"Could not write {path}: this mount cannot rename a file ({error.strerror}).",
                "If it is a mounted bucket, as with Mountpoint for S3, give the bucket's own URI: s3://bucket/path.",
                "unsupported",
            ) from None
    finally:
        with suppress(OSError):
            os.unlink(partial)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # not every mount can sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
