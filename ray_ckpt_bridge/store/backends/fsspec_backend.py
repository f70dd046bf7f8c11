"""The backend for an fsspec filesystem that is used as it is.

Arrow's adapter cannot be trusted to read, list or delete. It asks `isfile`, `isdir` and `find`, which turn an
outage into "not there", and it deletes with `rm`, which takes `[` and `*` in a name for a pattern.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .backend import Missing, Stat, join
from .filesystem import FilesystemBackend


class FsspecBackend(FilesystemBackend):
    @property
    def _fs(self) -> Any:
        return self.filesystem.handler.fs

    def children(self, folder: str) -> list[str]:
        return sorted(self._entries(folder).keys() - {""})

    def walk(self, folder: str) -> dict[str, Stat]:
        found = {}
        for name, entry in self._entries(folder).items():
            if name and entry["type"] == "directory":
                found.update({f"{name}/{path}": stat for path, stat in self.walk(join(folder, name)).items()})
            elif name:
                found[name] = Stat(entry["size"], entry.get("LastModified"))
        return found

    @contextmanager
    def get(self, key: str, start: int = 0, length: int | None = None) -> Iterator[Iterator[bytes]]:
        path = self._path(key)
        with self.faults("read", key):
            self._forget_listings()
            info = self._fs.info(path)
        if info["type"] == "directory":
            raise Missing(self.uri(key))

        def read_at(count: int, at: int) -> bytes:  # an open file would read tens of megabytes ahead
            return bytes(self._fs.cat_file(path, start=at, end=at + count))

        yield self._chunks(key, read_at, info["size"], start, length)

    def delete(self, key: str) -> None:
        with suppress(Missing), self.faults("delete", key):
            self._fs.rm_file(self._path(key))

    def delete_folder(self, folder: str) -> None:
        for name, entry in sorted(self._entries(folder).items(), reverse=True):
            if name and entry["type"] == "directory":
                self.delete_folder(f"{folder}/{name}")
            else:
                self.delete(f"{folder}/{name}")
        if self._has_folders:
            with suppress(Missing), self.faults("delete", folder):
                self._fs.rmdir(self._path(folder))

    def _entries(self, folder: str) -> dict[str, dict[str, Any]]:
        """What is directly in a folder, by name. An object store's marker for the folder has the empty name."""
        with suppress(Missing), self.faults("list", folder):
            self._forget_listings()
            prefix = self._fs._strip_protocol(self._path(folder)).strip("/") + "/"
            listed = {entry["name"].lstrip("/"): entry for entry in self._fs.ls(self._path(folder), detail=True)}
            return {
                path.removeprefix(prefix).rstrip("/"): entry for path, entry in listed.items() if path + "/" != prefix
            }
        return {}
