"""Whole, verified, exactly resumable Hugging Face checkpoints on Ray Train."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .core.errors import (
    BridgeError,
    CheckpointNotFoundError,
    ConfigurationError,
    CoordinationError,
    DamagedCheckpointError,
    IncompleteCheckpointError,
    LocalDiskError,
    NotFiniteError,
    ResumeError,
    StorageError,
    SupersededError,
    UnsupportedFormatError,
)

if TYPE_CHECKING:
    from .cluster.ray.run_config import prepare_run
    from .cluster.ray.shards import get_dataset_shard
    from .engine.export import export
    from .engine.restore import restore
    from .hf.callback import RayTrainReportCallback
    from .hf.trainer import prepare_trainer
    from .loop.checkpointer import Checkpointer
    from .store.catalog import StoredCheckpoint
    from .store.checkpoints import CheckpointStore

# Loaded on first use, so that reading a bucket never pays for torch or Transformers.
_HOMES = {
    "Checkpointer": ".loop.checkpointer",
    "CheckpointStore": ".store.checkpoints",
    "RayTrainReportCallback": ".hf.callback",
    "StoredCheckpoint": ".store.catalog",
    "export": ".engine.export",
    "get_dataset_shard": ".cluster.ray.shards",
    "prepare_run": ".cluster.ray.run_config",
    "prepare_trainer": ".hf.trainer",
    "restore": ".engine.restore",
}

__all__ = [
    "BridgeError",
    "CheckpointNotFoundError",
    "CheckpointStore",
    "Checkpointer",
    "ConfigurationError",
    "CoordinationError",
    "DamagedCheckpointError",
    "IncompleteCheckpointError",
    "LocalDiskError",
    "NotFiniteError",
    "RayTrainReportCallback",
    "ResumeError",
    "StorageError",
    "StoredCheckpoint",
    "SupersededError",
    "UnsupportedFormatError",
    "export",
    "get_dataset_shard",
    "prepare_run",
    "prepare_trainer",
    "restore",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
