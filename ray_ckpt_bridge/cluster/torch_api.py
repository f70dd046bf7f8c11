"""All that the cluster layer knows of torch's internals: where the process group keeps its key-value store."""

import os
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist

from ..core.errors import ConfigurationError
from .group import KeyValue


def connect(world_size: int) -> KeyValue:
    """A client of its own, so that no thread of ours ever waits on the one that the process group uses."""
    if world_size == 1:
        return _alone()
    if not dist.is_initialized():
        raise ConfigurationError(
            "The workers have no torch.distributed process group to coordinate through. Launch them with "
            "ray.train.torch.TorchTrainer, and do not destroy the group before the last save or export."
        )
    store: Any = dist.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    host, port = (
        (store.host, store.port) if hasattr(store, "port") else (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])
    )
    return dist.TCPStore(host, int(port), is_master=False, timeout=timedelta(seconds=60))


@cache
def _alone() -> KeyValue:
    return dist.HashStore()
