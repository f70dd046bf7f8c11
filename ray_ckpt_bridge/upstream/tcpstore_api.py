"""The key-value store of torch's process group, through which ranks coordinate."""

import os
from datetime import timedelta
from functools import cache
from typing import Any, Literal, Protocol

import torch
import torch.distributed as dist
from packaging.version import Version

from ..core.errors import ConfigurationError

# An older `compare_set` allocates its result without the GIL, which corrupts the process's memory (pytorch#125990).
COMPARES_SAFELY = Version(torch.__version__) >= Version("2.4")


class KeyValue(Protocol):
    """The part of torch's `TCPStore` that is used here."""

    def set(self, key: str, value: bytes) -> None: ...
    def get(self, key: str) -> bytes: ...
    def multi_set(self, keys: list[str], values: list[bytes]) -> None: ...
    def multi_get(self, keys: list[str]) -> list[bytes]: ...
    def add(self, key: str, amount: int) -> int: ...
    def check(self, keys: list[str]) -> bool: ...
    def compare_set(self, key: str, expected: Literal[""], desired: str) -> bytes: ...
    def delete_key(self, key: str) -> bool: ...


def connect(world_size: int) -> KeyValue:
    """A separate client, so that none of our threads ever waits on the client that the process group uses."""
    if world_size == 1:
        return _single_process_store()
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
    return _safe(dist.TCPStore(host, int(port), is_master=False, timeout=timedelta(seconds=60)))


@cache
def _single_process_store() -> KeyValue:
    return _safe(dist.HashStore())


def _safe(store: Any) -> KeyValue:
    return store if COMPARES_SAFELY else OlderStore(store)


class OlderStore:
    """A store built from the four calls that are safe in every torch: `set`, `get`, `add` and `delete_key`.

    Each value has a count of its writers, which can be read without waiting. `wait` cannot test for a key: after a
    timeout, its late reply is taken for the answer to the next request.
    """

    def __init__(self, store: Any) -> None:
        self._store = store

    def _writers(self, key: str, more: int) -> int:
        return self.add(f"{key}/writers", more)

    def add(self, key: str, amount: int) -> int:
        return self._store.add(key, amount)

    def get(self, key: str) -> bytes:
        return self._store.get(key)

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)
        self._writers(key, 1)

    def compare_set(self, key: str, expected: Literal[""], desired: str) -> bytes:
        if self._writers(key, 1) == 1:
            self._store.set(key, desired)
        return self.get(key)  # waits, if the first writer is between its two requests

    def check(self, keys: list[str]) -> bool:
        return all(self._writers(key, 0) for key in keys)

    def delete_key(self, key: str) -> bool:
        self._store.delete_key(f"{key}/writers")
        return self._store.delete_key(key)

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return [self.get(key) for key in keys]

    def multi_set(self, keys: list[str], values: list[bytes]) -> None:
        for key, value in zip(keys, values, strict=True):
            self.set(key, value)
