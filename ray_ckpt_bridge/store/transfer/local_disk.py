"""Errors of the local disk, with the numbers that a person needs."""

import errno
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
