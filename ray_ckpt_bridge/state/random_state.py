"""One record of a rank's random state: of its generators on the host, and of its accelerators."""

import json
import random
from typing import Any, NamedTuple

import numpy
import torch

from ..upstream import torch_api
from . import devices
from .generators import HostGenerators, States


class RandomState(NamedTuple):
    host: States
    accelerators: dict[str, str]  # as hex, by each device's position in `devices.order()`: a restart changes indexes

    @classmethod
    def capture(cls, **roots: Any) -> "RandomState":
        """Includes the generators that are reachable from `roots`. No idle accelerator is initialized."""
        accelerators = {
            _device_key(kind, position): bytes(getattr(torch, kind).random.get_rng_state(index).tolist()).hex()
            for kind, indexes in devices.order().items()
            for position, index in enumerate(indexes)
        }
        return cls(HostGenerators(**roots).states(), accelerators)

    @classmethod
    def from_json(cls, text: str) -> "RandomState":
        """Of what `generators.to_json` has written."""
        return cls(*json.loads(text))

    def restore(self, **roots: Any) -> None:
        HostGenerators(**roots).restore(self.host)
        for kind, module in devices.available():
            for position, index in enumerate(devices.indexes(kind) if kind in self.accelerators else ()):
                if text := self.accelerators.get(_device_key(kind, position)):
                    state = torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8, device="cpu")
                    module.random.set_rng_state(state, index)


def _device_key(kind: str, position: int) -> str:
    return f"{kind}+{position}" if position else kind


def seed_new_rank(rank: int, step: int) -> None:
    """Seed a rank that the checkpoint lacks, differently from all other ranks and from its own earlier attempts."""
    seeds = numpy.random.SeedSequence([torch.initial_seed(), rank, step]).generate_state(4).tolist()
    random.seed(seeds[0])
    numpy.random.seed(seeds[1])
    torch_api.reseed_keeping_initial_seed(seeds[2])
    for _, module in devices.available():
        module.manual_seed_all(seeds[3])
