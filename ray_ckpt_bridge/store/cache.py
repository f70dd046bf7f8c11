"""Where `restore` puts a checkpoint when it is given no folder.

Each run has a directory, with one folder for a checkpoint and another for its weights alone. A process holds a shared
lock on every folder that it was given, until it exits. A download evicts the same run's folders that no process holds.
"""

import fcntl
import hashlib
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..core import names
from ..core.log import logger
from .catalog import StoredCheckpoint
from .run_folder import RunFolder
from .transfer.local_disk import locked

LOCK = ".ray-ckpt-restoring"
_HOLD = ".held"  # the suffix of a folder's lock file, which lies beside it
_WARN_AT = 5

_held: dict[Path, int] = {}  # a locked descriptor, by folder
_held_lock = threading.Lock()


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def home(store: RunFolder) -> Path:
    root = os.environ.get("RAY_CKPT_CACHE", "").strip() or "~/.cache/ray-ckpt"
    return Path(root).expanduser().absolute() / digest(store.run.uri)


def folder_for(store: RunFolder, found: StoredCheckpoint, weights_only: bool) -> Path:
    """The save's time is in the name, so a name that the store reuses gets a new folder."""
    return home(store) / f"{found.folder or names.DEFAULT_FOLDER}-{digest(found.contents.time, weights_only)[:8]}"


@contextmanager
def filling(folder: Path) -> Iterator[list[Path]]:
    """Lock the run's directory and yield its other folders, to copy blocks from. On success, hold `folder`."""
    with locked(folder.parent, LOCK):
        _release_deleted()
        yield [other for other in folder.parent.iterdir() if other.is_dir() and other != folder]
        hold(folder)
        for name in {path.name.removesuffix(_HOLD) for path in folder.parent.iterdir()} - {LOCK, folder.name}:
            _evict_unless_held(folder.with_name(name))


def hold(folder: Path) -> None:
    """Keep a folder until this process exits. Call it while another process holds it, or within `filling`."""
    with _held_lock:
        if folder in _held:
            return
        _held[folder] = os.open(f"{folder}{_HOLD}", os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.flock(_held[folder], fcntl.LOCK_SH)
        if sum(other.parent == folder.parent for other in _held) == _WARN_AT:
            logger.warning(
                f"This process holds {_WARN_AT} restored folders in {folder.parent}, and each stays until it ends. "
                "In a loop, delete each folder after use, or pass to= and overwrite=True."
            )


def _release_deleted() -> None:
    with _held_lock:
        for folder in [folder for folder in _held if not folder.exists()]:
            os.close(_held.pop(folder))


def _evict_unless_held(folder: Path) -> None:
    if folder in _held:  # on NFS, one process's locks need not exclude each other
        return
    with suppress(BlockingIOError, PermissionError), open(f"{folder}{_HOLD}", "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder, ignore_errors=True)
        os.unlink(file.name)
