"""The local disk: free space, errors that give the sizes involved, and folder locks."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...core.errors import LocalDiskError
from ...core.units import human_size


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def disk_full(folder: Path, needed: int, free: int, purpose: str) -> LocalDiskError:
    return LocalDiskError(
        f"No room in {folder} to {purpose}: {needed} bytes ({human_size(needed)}) needed, {free} bytes "
        f"({human_size(free)}) free. Free some space there, or use a larger disk."
    )


def require_room(folder: Path, needed: int, purpose: str) -> None:
    if needed > (free := free_bytes(folder)):
        raise disk_full(folder, needed, free, purpose)


@contextmanager
def disk_errors(folder: Path, needed: int, purpose: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise disk_full(folder, needed, free_bytes(folder), purpose) from error
        raise LocalDiskError(f"Cannot use {folder} to {purpose}: {error}. Choose a writable folder.") from error


@contextmanager
def locked(folder: Path, name: str = ".ray-ckpt-lock") -> Iterator[None]:
    """Let one process at a time fill a folder, and leave no lock file behind."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / name
    while True:
        with open(path, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if not _is_at(file.fileno(), path):
                    continue  # the previous holder deleted this file, and a third process may have locked a new one
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough: a forked child shares the lock


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return False
