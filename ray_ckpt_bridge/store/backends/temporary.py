"""Files that exist only while a process writes or copies. The name identifies the process, for `gc`."""

import hashlib
import os
import posixpath
import re
import time
import uuid
from functools import cache
from pathlib import Path

from .backend import Stat

MAX_IDLE = 3600.0  # seconds without a write, after which even a file of another machine counts as abandoned
_NAME = re.compile(r"\.(?:([0-9a-f]{16})-(\d{1,9})-)?([0-9a-f]{32}|copying)\.tmp")  # release 0.1.0 named no process


def file_name() -> str:
    """For a file that is renamed once it is whole."""
    return f".{_machine()}-{os.getpid()}-{uuid.uuid4().hex}.tmp"


def marker_name() -> str:
    """For the empty file that says that this process is copying into a folder."""
    return f".{_machine()}-{os.getpid()}-copying.tmp"


def is_temporary(path: str) -> bool:
    return bool(_NAME.fullmatch(posixpath.basename(path)))


def is_marker(path: str) -> bool:
    return path.endswith("-copying.tmp") and is_temporary(path)


def is_abandoned(path: str, stat: Stat) -> bool:
    """Whether this is a temporary file whose process has ended."""
    if not (match := _NAME.fullmatch(posixpath.basename(path))):
        return False
    if match[1] == _machine() and not _is_running(int(match[2])):
        return True
    return stat.modified is not None and time.time() - stat.modified.timestamp() > MAX_IDLE


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)  # sends no signal
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


@cache
def _machine() -> str:
    """Equal for processes that share a PID namespace: one boot, one container."""
    try:
        facts = Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")
    except OSError:
        return uuid.uuid4().hex[:16]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
