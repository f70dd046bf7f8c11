"""All that this package knows of torch's internals."""

import os
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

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
    return _complete(dist.TCPStore(host, int(port), is_master=False, timeout=timedelta(seconds=60)), _OlderStore)


@cache
def _alone() -> KeyValue:
    return _complete(dist.HashStore(), _OlderHashStore)


def _complete(store: Any, older: type["_OlderStore"]) -> Any:
    return store if hasattr(store, "check") else older(store)


class _OlderStore:
    """Adds the calls that a store lacks before torch 2.3."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def check(self, keys: list[str]) -> bool:
        # A comparison that fails changes nothing. It gives the key's value, or the expected one if there is none.
        return all(self._store.compare_set(key, "absent", "") != b"absent" for key in keys)

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return [self._store.get(key) for key in keys]

    def multi_set(self, keys: list[str], values: list[bytes]) -> None:
        for key, value in zip(keys, values, strict=True):
            self._store.set(key, value)


class _OlderHashStore(_OlderStore):
    """An older `HashStore` crashes the process when a comparison finds no key."""

    def check(self, keys: list[str]) -> bool:
        try:
            self._store.wait(keys, timedelta(milliseconds=1))  # zero would mean for ever
        except RuntimeError:
            return False
        return True


def rebuilds_buckets(model: Any) -> bool:
    """Whether this is DDP of the kind that regroups its gradients after the first backward pass."""
    return isinstance(model, DistributedDataParallel) and (not model.find_unused_parameters or model.static_graph)


def replay_backward(model: Any, parameters: Sequence[torch.Tensor]) -> None:
    """Show DDP gradients in this order, so that it groups them as it did after a real first pass. Collective."""
    model.reducer.prepare_for_forward()
    model.reducer.prepare_for_backward([])
    with torch.enable_grad():
        for parameter in parameters:
            parameter.sum().backward()
    model.zero_grad()


def is_fsdp1(model: Any) -> bool:
    return type(model).__name__ == "FullyShardedDataParallel"


def local_part(parameter: Any) -> torch.Tensor:
    """What this rank holds of a parameter, sharing its memory."""
    return getattr(parameter, "_local_tensor", parameter).data


def read_sharded(folder: Path) -> dict[str, Any]:
    """All of a `torch.distributed.checkpoint` folder, in this one process."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    merged = folder.with_suffix(".pt")
    dcp_to_torch_save(folder, merged)
    return torch.load(merged, mmap=True, weights_only=True)
