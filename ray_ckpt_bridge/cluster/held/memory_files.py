"""Files in anonymous memory. They count against the container's limit, and go with their last process."""

import io
import os
import shutil
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ...core.errors import BridgeError
from ...core.manifest import MIB
from ...core.units import human_size
from ...state import memory
from ...upstream import python_api

MARGIN = 0.1  # of the node's memory, below Ray's threshold, that stays free
SMALL = MIB


class Place(NamedTuple):
    """Where a file's bytes lie."""

    descriptor: int  # by its number among those that are passed on
    offset: int


def create(size: int = 0) -> BinaryIO:
    """`size` is about how much will be written."""
    if size > SMALL and size > (spare := memory.room(MARGIN)):
        raise BridgeError(f"{human_size(size)} of memory are needed, and the node can spare {human_size(spare)}")
    return open(python_api.memfd_create("ray-ckpt"), "r+b", buffering=0)


def is_in_memory(file: BinaryIO) -> bool:
    return os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:ray-ckpt")


def free(file: BinaryIO) -> None:
    """Closing is not enough: a loader's worker that was forked meanwhile shares the file."""
    with file, suppress(OSError, ValueError):
        if is_in_memory(file):
            os.ftruncate(file.fileno(), 0)


def open_all(files: Mapping[str, Path], stack: ExitStack, *, copies: bool) -> tuple[list[BinaryIO], dict[str, Place]]:
    """Small files are copied into one in memory. With `copies`, so are all that lie on a disk."""
    sizes = {key: file.stat().st_size for key, file in files.items()}
    is_copied = {
        key: sizes[key] < SMALL or (copies and not os.path.realpath(file).startswith("/memfd:"))
        for key, file in files.items()
    }
    opened = [packed := stack.enter_context(create(sum(sizes[key] for key in files if is_copied[key])))]
    places = {}
    for key, file in files.items():
        if is_copied[key]:
            places[key] = Place(0, packed.tell())
            with open(file, "rb") as source:
                shutil.copyfileobj(source, packed, MIB)
        else:
            places[key] = Place(len(opened), 0)
            opened.append(stack.enter_context(io.FileIO(file, "r+" if copies else "r")))
    return opened, places


class MemoryFolder:
    """A folder of links to files in memory, for writers that take a path."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        self._files: list[BinaryIO] = []
        self._is_stopped = False

    def add(self, name: str) -> Path:
        with self._lock:
            if self._is_stopped:
                raise BridgeError("The snapshot was given up.")
            self._files.append(create())
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).symlink_to(f"/proc/self/fd/{self._files[-1].fileno()}")
        return self.path / name

    def stop(self) -> None:
        """Any thread may call it. The next write fails."""
        with self._lock:
            self._is_stopped = True
            for file in self._files:
                python_api.forbid_growth(file.fileno())

    def close(self, *, is_held: bool) -> None:
        """`is_held` says that another process has taken the files over."""
        with self._lock:
            files, self._files = self._files, []
        shutil.rmtree(self.path, ignore_errors=True)
        for file in files:
            file.close() if is_held else free(file)
