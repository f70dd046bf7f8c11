"""A process outside Ray Train, alone or in any process group. Its run keeps every checkpoint."""

import os
import socket
import uuid
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import torch.distributed as dist
from pyarrow import fs as arrow

from ...core.errors import DamagedCheckpointError
from ...core.manifest import Manifest
from ...core.names import order
from ...store.checkpoints import CheckpointStore
from ...store.records import ray_list
from .host import Host

_started = count()


class LocalHost(Host):
    goes_on, reports_alone = False, True

    def __init__(self, folder: str | Path, filesystem: arrow.FileSystem | None = None) -> None:
        """`folder` is the run's, within `filesystem`, and all ranks must see the same one."""
        is_one_of_many = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if is_one_of_many else (0, 1)
        self.neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        self.filesystem, self.path = filesystem or arrow.LocalFileSystem(), str(folder)
        self.run_name, self.run_id, self.node = Path(folder).name, uuid.uuid4().hex[:12], socket.gethostname()
        # torchrun keeps its key-value store when it restarts the workers.
        self.channel = f"local-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}-{next(_started)}/"

    @cached_property
    def _store(self) -> CheckpointStore:
        return CheckpointStore(self.path, self.filesystem)

    def listed(self, store: CheckpointStore) -> list[str]:
        return store.listed_by_ray() or []

    def report(self, name: str, metrics: dict[str, Any]) -> None:
        """Keep the list that Ray would, by which a lost manifest is told from an unfinished save."""
        if self.rank == 0:
            store = self._store
            names = sorted({*self.listed(store), name} & {*store.remote.children()}, key=order)
            store.remote.write(ray_list.FILE, ray_list.RayList.of([(each, Manifest(0)) for each in names]).dumps())

    def forget(self, names: list[str]) -> None:
        remote = self._store.remote
        with suppress(DamagedCheckpointError):
            if known := ray_list.read(remote):
                remote.write(ray_list.FILE, known.without(names).dumps())
