"""A backend with retries: the small operations that the rest of the store is built from."""

import os
import posixpath
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from threading import Event
from typing import TypeVar

from ...core import names
from ...core.errors import DamagedCheckpointError, StorageError
from ..backends.backend import Backend, Missing, Stat, join
from .retry import Retrier

T = TypeVar("T")
Progress = Callable[[int], None]


def no_progress(size: int) -> None:
    """The default `Progress`. A real one is called, from any thread, with the bytes moved since its last call."""


@dataclass(frozen=True)
class Remote:
    backend: Backend
    retry: Retrier

    @property
    def connections(self) -> int:
        return self.backend.connections

    def uri(self, key: str = "") -> str:
        return self.backend.uri(key)

    def at(self, path: str) -> "Remote":
        """Another folder of the same store, by its full path (for S3, `bucket/prefix`)."""
        return Remote(self.backend.at(path), self.retry)

    def below(self, folder: str) -> "Remote":
        return self.at(join(self.backend.root, folder))

    def children(self, folder: str = "") -> list[str]:
        return self.retry(f"list {self.uri(folder)}", lambda: self.backend.children(folder))

    def children_if_allowed(self, on_refusal: Callable[[str], None] = lambda message: None) -> list[str]:
        """Empty if the store refuses, as it does outside the prefix that a role is limited to. An outage raises."""
        try:
            return self.children()
        except StorageError as error:
            if error.code == "unreachable":
                raise
            on_refusal(str(error))
            return []

    def walk(self, folder: str) -> dict[str, Stat]:
        return self.retry(f"list {self.uri(folder)}", lambda: self.backend.walk(folder))

    def chunks(self, key: str, offset: int, length: int) -> Generator[bytes, None, None]:
        """Stream a range, in one try."""
        with self.backend.get(key, offset, length) as chunks:
            yield from chunks

    def read(self, key: str, limit: int) -> bytes | None:
        """A small object, cut off one byte past `limit`; None if it does not exist."""
        try:
            return self.retry(f"read {self.uri(key)}", lambda: b"".join(self.chunks(key, 0, limit + 1)))
        except Missing:
            return None

    def load(self, key: str, limit: int, parse: Callable[[bytes, str], T]) -> T | None:
        """A small object, parsed. It is read again before it counts as damaged: the fault may be the network's."""

        def once() -> T | None:
            data = self.read(key, limit)
            return None if data is None else parse(data, self.uri(key))

        with suppress(DamagedCheckpointError):
            return once()
        return once()

    def write(self, key: str, data: bytes) -> None:
        self.retry(f"write {self.uri(key)}", lambda: self.backend.put(key, data))

    def delete(self, key: str) -> None:
        self.retry(f"delete {self.uri(key)}", lambda: self.backend.delete(key))

    def delete_folder(self, folder: str) -> None:
        if names.is_checkpoint(posixpath.basename(folder)):
            self.delete(join(folder, names.MANIFEST))  # first, so that a deletion cut short leaves no commit
        self.retry(f"delete {self.uri(folder)}", lambda: self.backend.delete_folder(folder))

    def drop_if_empty(self, folder: str) -> None:
        """Remove an empty folder, or the empty object that stands for one on S3. This never deletes a file."""
        parent, name = posixpath.split(join(self.backend.root, folder))
        if getattr(self.backend, "is_local", False):
            with suppress(OSError):
                os.rmdir(self.uri(folder))
        elif self.backend.parts and parent and not self.children(folder):
            self.at(parent).delete(f"{name}/")  # Arrow's marker of a folder


def in_parallel(call: Callable[[T], None], items: Iterable[T], workers: int, stop: Event) -> None:
    """Call for each item, taking items as threads come free. The first failure sets `stop` and is raised."""
    running: set[Future[None]] = set()
    failures: list[BaseException] = []

    def call_or_stop(item: T) -> None:
        try:
            call(item)
        except BaseException as error:
            failures.append(error)  # the later ones may only say that they were stopped
            stop.set()

    def reap() -> None:
        running.difference_update(wait(running, return_when=FIRST_COMPLETED).done)
        if failures:
            raise failures[0]

    with ThreadPoolExecutor(workers, thread_name_prefix="ray-ckpt-transfer") as pool:
        try:
            for item in items:
                if len(running) >= 2 * workers:
                    reap()
                running.add(pool.submit(call_or_stop, item))
            while running:
                reap()
        except BaseException:
            stop.set()
            pool.shutdown(cancel_futures=True)
            raise
