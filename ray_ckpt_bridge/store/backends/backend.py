"""The storage contract. Keys are relative to the backend's root and use "/".

Every operation makes one try and raises `Missing`, `Transient` or, for a permanent fault,
`StorageError`. Retries belong to `retry.Retrier` alone.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from datetime import datetime
from typing import NamedTuple, Protocol

CHUNK = 1 << 20


class Missing(Exception):
    """The store answered that the object does not exist."""


class Transient(Exception):
    """A fault that a retry may cure. `remedy` is what to tell the user if retries do not."""

    remedy = "Check that the store is up, and that this machine can reach its endpoint."

    def __init__(self, fault: str, remedy: str = "") -> None:
        super().__init__(fault)
        self.remedy = remedy or self.remedy


class Stat(NamedTuple):
    size: int
    modified: datetime | None


class OpenUpload(NamedTuple):
    key: str
    upload_id: str


class Body(Protocol):
    """Bytes to store. `read` gives a chunk at a time, then nothing; `seek(0)` starts over."""

    def __len__(self) -> int: ...
    def read(self, size: int = -1) -> bytes: ...
    def seek(self, offset: int, whence: int = 0) -> int: ...


class Parts(Protocol):
    """Multipart uploads, for the backends that have them."""

    def begin(self, key: str) -> OpenUpload: ...
    def put_part(self, upload: OpenUpload, number: int, body: Body | bytes) -> str: ...
    def copy_part(self, upload: OpenUpload, number: int, source: str, start: int, length: int) -> str:
        """As `put_part`, from a range of another object in this store. `source` is a root joined with a key."""

    def complete(self, upload: OpenUpload, tags: list[str], size: int) -> None: ...
    def abort(self, upload: OpenUpload) -> None: ...
    def open_uploads(self, prefix: str) -> list[OpenUpload]: ...


class Backend(Protocol):
    @property
    def parts(self) -> Parts | None: ...

    @property
    def connections(self) -> int:
        """How many transfers are worth running at once."""

    def uri(self, key: str = "") -> str:
        """A location as users write it, with no credential."""

    def at(self, path: str) -> "Backend":
        """The same store, rooted at another path within it (for S3, `bucket/prefix`)."""

    @property
    def root(self) -> str: ...

    def children(self, folder: str) -> list[str]:
        """Names of the files and folders directly in a folder; none if it does not exist."""

    def walk(self, folder: str) -> dict[str, Stat]:
        """Every file below a folder, by its path relative to that folder."""

    def get(self, key: str, start: int = 0, length: int | None = None) -> AbstractContextManager[Iterator[bytes]]:
        """Stream a range in chunks. It ends early only if the object does."""

    def put(self, key: str, body: Body | bytes) -> None: ...

    def delete(self, key: str) -> None:
        """Remove one file. One that is already gone is no error."""

    def delete_folder(self, folder: str) -> None: ...


def join(*parts: str) -> str:
    return "/".join(part for part in parts if part)
