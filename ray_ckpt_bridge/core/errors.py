"""Every error that the package raises. Each message says what happened, where, and what to do."""


class BridgeError(Exception):
    """Base of all errors of this package."""


class ConfigurationError(BridgeError, ValueError):
    """An argument, setting or library version that cannot work."""


class StorageError(BridgeError):
    """The store refused a request or stayed out of reach. Says nothing about any checkpoint's health."""


class LocalDiskError(BridgeError):
    """A local folder is full, unwritable, or holds files that are in the way."""


class CheckpointNotFoundError(BridgeError):
    """The store answered, and has no such run, step or export."""


class DamagedCheckpointError(BridgeError):
    """What is stored differs from what was committed."""


class UnsupportedFormatError(BridgeError):
    """A newer release wrote this checkpoint. It is not damage, so nothing falls back past it."""


class IncompleteCheckpointError(BridgeError):
    """What the ranks wrote does not make a whole checkpoint, so nothing was committed."""


class ResumeError(BridgeError):
    """The checkpoint is intact, but this job cannot continue from it."""


class SupersededError(BridgeError):
    """Another job has taken this run's name or its output folder."""


class CoordinationError(BridgeError):
    """Some rank did not arrive in time, went away, or made a different call."""


def encode(error: BaseException, origin: str) -> list[str]:
    """Describe an error as JSON, for other ranks to raise."""
    if isinstance(error, BridgeError):
        return [type(error).__name__, f"{error} [{origin}]"]
    return [BridgeError.__name__, f"{type(error).__name__}: {error} [{origin}]"]


def decode(encoded: list[str]) -> BridgeError:
    kinds = {kind.__name__: kind for kind in BridgeError.__subclasses__()}
    return kinds.get(encoded[0], BridgeError)(encoded[1])
