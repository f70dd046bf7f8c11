"""A filesystem for Ray's controller that waits out an outage. Ray itself ends the run at the first failed write."""

import io
import posixpath
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import fs as arrow

from ...core import names
from ...store.backends import location
from ...store.backends.backend import Missing
from ...store.backends.filesystem import FilesystemBackend
from ...store.transfer.remote import Remote
from ...store.transfer.retry import Retrier, socket_timeout_for
from ...store.transfer.upload import upload


class RetryingHandler(arrow.FileSystemHandler):
    def __init__(self, filesystem: arrow.FileSystem, timeout: float, translate: bool) -> None:
        self.bridged_filesystem = filesystem  # `store.location` looks through the wrapper by this name
        self._timeout, self._translate = timeout, translate

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self.bridged_filesystem, self._timeout, self._translate)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RetryingHandler) and self.bridged_filesystem.equals(other.bridged_filesystem)

    @cached_property
    def _remote(self) -> Remote:
        backend = location.opener(self.bridged_filesystem, "", probed=True)(
            socket_timeout_for(self._timeout), self._translate
        )
        return Remote(backend, Retrier(self._timeout))

    def _beside(self, path: str) -> tuple[Remote, str]:
        folder, name = posixpath.split(path.rstrip("/"))
        return Remote(self._remote.backend.at(folder), self._remote.retry), name

    def _retrying(self, action: str, path: str, method: str, *arguments: Any, **options: Any) -> Any:
        plain = FilesystemBackend(self.bridged_filesystem, path)

        def once() -> Any:
            with plain.faults(action, ""):
                return getattr(self.bridged_filesystem, method)(*(arguments or [path]), **options)

        try:
            return self._remote.retry(f"{action} {plain.uri()}", once)
        except Missing:
            raise FileNotFoundError(path) from None

    def get_type_name(self) -> str:
        return self.bridged_filesystem.type_name

    def normalize_path(self, path: str) -> str:
        return self.bridged_filesystem.normalize_path(path)

    def get_file_info(self, paths: list[str]) -> list[arrow.FileInfo]:
        return [self._info(path) for path in paths]

    def _info(self, path: str) -> arrow.FileInfo:
        """Retention asks this before it deletes, and only our own client waits for credentials that have gone."""
        remote, name = self._beside(path)
        if remote.backend.parts and names.is_checkpoint(name) and remote.children(name):
            return arrow.FileInfo(path, arrow.FileType.Directory)
        return self._retrying("read", path, "get_file_info")

    def get_file_info_selector(self, selector: arrow.FileSelector) -> list[arrow.FileInfo]:
        return self._retrying("list", selector.base_dir, "get_file_info", selector)

    def create_dir(self, path: str, recursive: bool) -> None:
        if self._remote.backend.parts is None:  # S3 has no folders to create
            self._retrying("write", path, "create_dir", recursive=recursive)

    def delete_dir(self, path: str) -> None:
        remote, name = self._beside(path)
        remote.delete_folder(name)

    def delete_dir_contents(self, path: str, missing_dir_ok: bool = False) -> None:
        self._retrying("delete", path, "delete_dir_contents", missing_dir_ok=missing_dir_ok)

    def delete_root_dir_contents(self) -> None:
        raise PermissionError("A run's filesystem never empties the whole store.")

    def delete_file(self, path: str) -> None:
        self._retrying("delete", path, "delete_file")

    def move(self, source: str, destination: str) -> None:
        self._retrying("write", destination, "move", source, destination)

    def copy_file(self, source: str, destination: str) -> None:
        self._retrying("write", destination, "copy_file", source, destination)

    def open_input_stream(self, path: str) -> pyarrow.NativeFile:
        return self._retrying("read", path, "open_input_stream", compression=None)

    def open_input_file(self, path: str) -> pyarrow.NativeFile:
        return self._retrying("read", path, "open_input_file")

    def open_append_stream(self, path: str, metadata: Any) -> pyarrow.NativeFile:
        return self._retrying("write", path, "open_append_stream", compression=None, metadata=metadata)

    def open_output_stream(self, path: str, metadata: Any) -> pyarrow.NativeFile:
        remote, name = self._beside(path)
        spool = _UploadOnClose(name, lambda file: upload(remote, file.parent, {name: file.stat().st_size}))
        return pyarrow.PythonFile(spool, mode="w")


class _UploadOnClose(io.BufferedWriter):
    """Collects a stream on disk, so that sending it can be tried again."""

    def __init__(self, name: str, send: Callable[[Path], object]) -> None:
        self._folder, self._send = tempfile.TemporaryDirectory(prefix="ray-ckpt-"), send
        self._path = Path(self._folder.name, name)
        super().__init__(io.FileIO(self._path, "w"))

    def close(self) -> None:
        if not self.closed:
            with self._folder:
                super().close()
                self._send(self._path)
