"""Exit codes. Scripts depend on them, and docs/cli.md lists them."""

from enum import IntEnum

from ..core import errors


class Exit(IntEnum):
    OK = 0
    DAMAGED = 1
    USAGE = 2
    NOT_FOUND = 3
    STORAGE = 4
    LOCAL_DISK = 5
    UNSUPPORTED = 6
    UNEXPECTED = 70
    INTERRUPTED = 130


_CODES = {
    errors.DamagedCheckpointError: Exit.DAMAGED,
    errors.IncompleteCheckpointError: Exit.DAMAGED,
    errors.ConfigurationError: Exit.USAGE,
    errors.CheckpointNotFoundError: Exit.NOT_FOUND,
    errors.StorageError: Exit.STORAGE,
    errors.LocalDiskError: Exit.LOCAL_DISK,
    errors.UnsupportedFormatError: Exit.UNSUPPORTED,
}


def code_for(error: errors.BridgeError) -> Exit:
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), Exit.UNEXPECTED)
