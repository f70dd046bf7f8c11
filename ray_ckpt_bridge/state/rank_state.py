"""The file in which a rank of a plain loop or of Lightning keeps what is its own, and the random state in it."""

from pathlib import Path
from typing import Any

import torch

from ..core import layouts
from .randomness import device_random, generators, new_ranks


def write(folder: Path, rank: int, state: dict[str, Any]) -> None:
    file = folder / layouts.loop_rank_file(rank)
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, file)


def read(folder: Path, rank: int, saved_by: int) -> dict[str, Any]:
    """A rank that was not among the `saved_by` gets rank 0's."""
    # The index of a sharded checkpoint is a plain pickle too, so weights_only would protect nothing.
    file = folder / layouts.loop_rank_file(rank if rank < saved_by else 0)
    return torch.load(file, map_location="cpu", weights_only=False)


def random_state() -> dict[str, Any]:
    return {"generators": generators.states_of(generators.global_generators()), "devices": device_random.capture()}


def put_back_random_state(state: dict[str, Any], rank: int, saved_by: int, step: int) -> None:
    """A new rank gets one of its own."""
    if rank >= saved_by:
        new_ranks.reseed(rank, step)
    else:
        generators.put_back(generators.global_generators(), state["generators"])
        device_random.restore(state["devices"])
