"""Try what a run needs of its storage, before any training time is spent."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..core.errors import BridgeError, StorageError
from ..core.log import logger
from .backends import location
from .backends.backend import Backend, Transient
from .transfer.remote import Remote
from .transfer.retry import QUICK_TIMEOUT, Retrier, socket_timeout_for

PREFIX = ".ray-ckpt-probe-"


def probe(backend: Backend, also: Callable[[str], None] = lambda key: None) -> None:
    """Write, list, read and delete one object, giving up within 30 s. `also` runs while it exists."""
    remote = Remote(backend, Retrier(QUICK_TIMEOUT, shared=True))
    folder = f"{PREFIX}{uuid.uuid4().hex}"
    key, data = f"{folder}/probe", folder.encode()
    remote.write(key, data)
    try:
        if remote.children(folder) != ["probe"] or remote.read(key, len(data)) != data:
            raise StorageError(
                f"{remote.uri(key)} did not come back as it was written.",
                "Use a store with read-after-write consistency, and no cache in front of it.",
                "inconsistent",
            )
        also(key)
    except BaseException as error:
        if getattr(error, "code", None) != "unreachable":  # deleting in an unreachable store would hang again
            with suppress(Transient, BridgeError):
                backend.delete(key)
        raise
    remote.delete_folder(folder)


def check_filesystem(filesystem: Any, path: str) -> bool:
    """Probe Ray's storage path. Returns whether our boto3 client may be used instead of Ray's filesystem."""
    socket_timeout = socket_timeout_for(QUICK_TIMEOUT)
    ours = location.from_filesystem(filesystem, path, socket_timeout)
    theirs = Remote(location.from_filesystem(filesystem, path, socket_timeout, translate=False), Retrier(QUICK_TIMEOUT))
    if ours.parts is None:
        probe(ours)
        return False

    def compare(key: str) -> None:
        if theirs.read(key, 100) is None:
            problem = f"boto3 and Ray's filesystem reach different stores for {ours.uri()}."
            raise StorageError(problem, "Set one endpoint.", "inconsistent")

    try:
        probe(ours, compare)
    except StorageError as error:
        if error.code == "unreachable":
            raise
        # boto3 may read an AWS profile or variable that the filesystem does not.
        try:
            probe(theirs.backend)
        except StorageError:
            raise error from None
        logger.warning(f"Using Ray's filesystem as it is, which is slower, because: {error}")
        return False
    return True
