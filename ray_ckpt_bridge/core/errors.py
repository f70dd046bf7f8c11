"""Every error that the package raises. Each message says what happened, where, and what to do."""

from typing import Any, Literal

StorageCode = Literal[
    "unreachable", "credentials", "access-denied", "no-bucket", "unsupported", "inconsistent", "other"
]


class BridgeError(Exception):
    """Base of all errors of this package."""


class ConfigurationError(BridgeError, ValueError):
    """An argument, setting or library version that cannot work."""


class ArgumentTypeError(ConfigurationError, TypeError):
    """Raised where the Ray class that we replace raises a `TypeError`."""


class StorageError(BridgeError):
    """The store refused a request or stayed out of reach. Says nothing about any checkpoint's health.

    The message is `problem` followed by `remedy`. Programs decide by `code`, which docs/storage.md explains.
    """

    def __init__(self, problem: str = "", remedy: str = "", code: StorageCode = "other") -> None:
        super().__init__(f"{problem} {remedy}" if remedy else problem)
        self.problem, self.remedy, self.code = problem, remedy, code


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


class NotFiniteError(BridgeError):
    """Trained weights have stopped being finite, so nothing was committed."""


class ResumeError(BridgeError):
    """The checkpoint is intact, but this job cannot continue from it."""


class SupersededError(BridgeError):
    """Another job has taken this run's name or its output folder."""


class CoordinationError(BridgeError):
    """Some rank did not arrive in time, went away, or made a different call."""


def is_permanent(error: BaseException | None) -> bool:
    """Whether the same job would meet this error, or the one that caused it, again."""
    refusals = (
        ConfigurationError, CheckpointNotFoundError, DamagedCheckpointError, UnsupportedFormatError, ResumeError,
        SupersededError,
    )  # fmt: skip
    if isinstance(error, StorageError):
        return error.code in ("no-bucket", "unsupported")
    if isinstance(error, BridgeError):
        return isinstance(error, refusals)
    return error is not None and is_permanent(error.__cause__)


def encode(error: BaseException, origin: str) -> list[Any]:
    """Describe an error as JSON, for other ranks to raise."""
    if isinstance(error, BridgeError):
        parts = ("problem", "remedy", "code") if isinstance(error, StorageError) else ()
        return [type(error).__name__, f"{error} [{origin}]", {name: getattr(error, name) for name in parts}]
    return [BridgeError.__name__, f"{type(error).__name__}: {error} [{origin}]", {}]


def decode(encoded: list[Any]) -> BridgeError:
    kind, message, parts = encoded
    error = {kind.__name__: kind for kind in BridgeError.__subclasses__()}.get(kind, BridgeError)(message)
    vars(error).update(parts)
    return error
