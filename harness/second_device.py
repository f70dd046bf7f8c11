"""Devices other than the CPU, for code that saves and loads: a real GPU, or storages that are tagged as on one."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist


class RealGpu:
    """The one visible card. A restart cannot give it another index."""

    accelerator, current = "cuda", "cuda:0"

    def restart(self):
        pass

    def put(self, tensor):
        return tensor.to(self.current)

    def where(self, tensor):
        return str(tensor.device)


class Tagged:
    """`torch.save` writes a storage's tag as its device, and `torch.load` tags it again, or lacks that device.

    The kind is one that torch knows by name and has no module for, so nothing but saving and loading sees it.
    """

    accelerator, kind = "cpu", "hpu"

    def __init__(self):
        self._tags = {}
        self.restart(count=2, current=1)

    def restart(self, count=1, current=0):
        """As a new process on a node with so many devices."""
        self._index, self.current = current, f"{self.kind}:{current}"
        self.generators = [torch.Generator().manual_seed(42) for _ in range(count)]

    def put(self, tensor, index=None):
        tensor = tensor.clone()
        self._tag(tensor.untyped_storage(), self.current if index is None else f"{self.kind}:{index}")
        return tensor

    def where(self, tensor):
        return self._tag_of(tensor.untyped_storage()) or "cpu"

    def _tag(self, storage, device):
        self._tags[storage._cdata] = device, storage  # which keeps its address from being used again
        return storage

    def _tag_of(self, storage):
        return self._tags.get(storage._cdata, [None])[0]

    def _load(self, storage, device):
        if not device.startswith(self.kind):
            return None
        if int(device.partition(":")[2]) >= len(self.generators):
            raise RuntimeError(f"This node has no {device}")
        return self._tag(storage, device)

    @contextmanager
    def installed(self):
        module = SimpleNamespace(
            is_available=lambda: True,
            current_device=lambda: self._index,
            device_count=lambda: len(self.generators),
            manual_seed_all=lambda seed: [each.manual_seed(seed) for each in self.generators],
            random=SimpleNamespace(
                get_rng_state=lambda index=None: self.generators[self._index if index is None else index].get_state(),
                set_rng_state=lambda state, index=None: self.generators[
                    self._index if index is None else index
                ].set_state(state),
            ),
        )
        registry = [(0, self._tag_of, self._load), *torch.serialization._package_registry]
        with (
            patch.object(torch, self.kind, module, create=True),
            patch.object(torch.serialization, "_package_registry", registry),
        ):
            yield self


@contextmanager
def as_under_nccl():
    """The default group says that it is for GPUs only. Yields a list: for each plan of shards, whether it took that."""
    real, on_the_default_group = dist.gather_object, []

    def gather_object(*args, group=None, **options):
        if "torch/distributed/checkpoint" in sys._getframe(1).f_code.co_filename:
            on_the_default_group.append(group in (None, dist.group.WORLD))
        return real(*args, group=group, **options)

    with patch.multiple(dist, get_backend_config=lambda group=None: "cuda:nccl", gather_object=gather_object):
        yield on_the_default_group
