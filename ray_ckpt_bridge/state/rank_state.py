"""The file in which a rank of a plain loop or of Lightning keeps what is its own, and the random state in it."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from ..core import layouts
from ..upstream import serialization_api
from . import devices, generators, optimizer_loading, round_trip
from .random_state import RandomState, seed_new_rank

_ORDER = "device_order"


def write(folder: Path, rank: int, state: dict[str, Any]) -> None:
    file = folder / layouts.loop_rank_file(rank)
    file.parent.mkdir(parents=True, exist_ok=True)
    round_trip.require(state, "the objects named in state")
    torch.save({**state, _ORDER: devices.order()}, file)


def read(folder: Path, rank: int, saved_by: int, *, weights_only: bool = False) -> dict[str, Any]:
    """What was on a GPU is put on this rank's. A rank that was not among the `saved_by` gets rank 0's."""
    file = folder / layouts.loop_rank_file(rank if rank < saved_by else 0)
    place = devices.placing(lambda: serialization_api.load_tensors(file, on="meta").get(_ORDER, {}))
    arrays = optimizer_loading.allowing_classes([file], []) if weights_only else nullcontext()
    with arrays, serialization_api.loading_onto(place):
        state = torch.load(file, weights_only=weights_only)

    waiting, seen = [state], set()
    while waiting:  # an object may also keep the device that it makes its tensors on
        seen.add(id(holder := waiting.pop()))
        for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            if isinstance(value, torch.device):
                holder[key] = torch.device(place(str(value)))
            elif isinstance(value, dict | list) and id(value) not in seen:
                waiting.append(value)
    return state


def random_state() -> dict[str, Any]:
    host, accelerators = RandomState.capture()
    return {"generators": generators.to_json(host), "devices": accelerators}


def put_back_random_state(state: dict[str, Any], rank: int, saved_by: int, step: int) -> None:
    """A new rank gets one of its own."""
    if rank >= saved_by:
        seed_new_rank(rank, step)
    else:
        RandomState(json.loads(state["generators"]), state["devices"]).restore()
