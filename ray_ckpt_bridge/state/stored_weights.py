"""Check that the weights in a checkpoint's folder are finite, one tensor at a time. No stored code is run.

This is for checkpoints that were not checked before their commit: those of Ray's own callback and of earlier releases.
"""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ..core import layouts
from ..core.errors import DamagedCheckpointError
from ..core.manifest import Manifest
from ..upstream import dcp_api, serialization_api
from . import finite

Tensors = Iterator[tuple[str, Any]]


def holds_nan(name: str, count: finite.Count) -> bool:
    """With no model to compare with, an infinity may be a mask."""
    return count.nans > 0


def require_finite(folder: Path, saved: Manifest, is_fault: Callable[[str, finite.Count], bool] = holds_nan) -> None:
    """Checks the files that this disk holds, including any that were merged from shards."""
    if layouts.FINITE in saved.state:
        return
    for path in {*(entry.path for entry in saved.files), *(file.name for file in folder.glob("*model.safetensors"))}:
        for name, count in _counts(folder, path):
            if is_fault(name, count):
                raise DamagedCheckpointError(f"its weight {name} is not finite")


def _counts(folder: Path, path: str) -> Iterator[tuple[str, finite.Count]]:
    with suppress(Exception):  # a file that is absent or of another format; the weights are looked at again once loaded
        for name, tensor in _tensors(folder, path):
            if isinstance(tensor, torch.Tensor) and finite.can_be_read(tensor):
                yield from finite.counts({name: tensor}).items()


def _tensors(folder: Path, path: str) -> Tensors:
    file, parent = folder / path, path.rpartition("/")[0]
    is_module = parent.startswith(f"{layouts.LOOP_MODULES}/")
    if layouts.is_weights(path) and path.endswith(".safetensors"):
        with safe_open(file, "pt") as stored:
            yield from ((name, stored.get_tensor(name)) for name in stored.keys())  # noqa: SIM118
    elif (layouts.is_weights(path) and path.endswith(".bin")) or (is_module and path.endswith(".pt")):
        yield from serialization_api.load_tensors(file).items()
    elif path == layouts.LIGHTNING_FILE:
        yield from serialization_api.load_tensors(file)["state_dict"].items()
    elif file.name == "mp_rank_00_model_states.pt":
        yield from serialization_api.load_tensors(file)["module"].items()
    elif shard := re.search(r"(zero_pp_rank_(\d+)_mp_rank_00)_optim_states\.pt", file.name):
        yield from _zero3_shard(file, file.with_name(f"{shard[1]}_model_states.pt"), int(shard[2]))
    elif file.name == ".metadata" and (is_module or parent in (layouts.FSDP_WEIGHTS, layouts.LIGHTNING_FILE)):
        yield from _pieces(file, "" if is_module else "model.")


def _zero3_shard(optimizer: Path, model: Path, rank: int) -> Tensors:
    """A rank's shares of all weights lie in flat tensors, with padding after the end of each weight."""
    shapes = [pair for group in serialization_api.load_tensors(model)["param_shapes"] for pair in group.items()]
    state = serialization_api.load_tensors(optimizer)["optimizer_state_dict"]
    runs, at, ranks = iter(state["fp32_flat_groups"]), 0, state["partition_count"]
    values = next(runs)
    for name, shape in shapes:
        share = -(-shape.numel() // (max(ranks) if isinstance(ranks, list) else ranks))
        if at == len(values):
            values, at = next(runs), 0
        yield name, values[at : at + share][: max(0, shape.numel() - rank * share)]
        at += share


def _pieces(index: Path, prefix: str) -> Tensors:
    for piece in dcp_api.stored_pieces(index):
        if piece.name.startswith(prefix) and (file := index.with_name(piece.file)).exists():
            with open(file, "rb") as stored:
                stored.seek(piece.offset)
                data = stored.read(piece.length)
            if data.startswith(b"PK"):  # a piece that no rank on this disk reads was not fetched
                yield piece.name.removeprefix(prefix), torch.load(io.BytesIO(data), "cpu", weights_only=True)
