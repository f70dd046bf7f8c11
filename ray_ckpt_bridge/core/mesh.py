"""How a job's ranks divide its tensors."""

from typing import NamedTuple

from .manifest import Manifest

KEY = "mesh"  # in a manifest's state, unless every rank held an even share of all rows


class Mesh(NamedTuple):
    """Ranks are numbered by replica, then by shard, then by part, as torch's device meshes are."""

    shards: int  # FSDP's, by rows
    parts: int = 1  # of tensor parallelism

    def place(self, rank: int) -> tuple[int, int]:
        """Its shard and its part. Ranks with the same place hold the same values."""
        return rank // self.parts % self.shards, rank % self.parts


def mesh_of(saved: Manifest) -> Mesh:
    match saved.state.get(KEY):
        case [int(shards), int(parts)] if shards > 0 and parts > 0:
            return Mesh(shards, parts)
    return Mesh(saved.world_size)
