"""What staging must know of a job's tensors: the memory for its first save, and which are trained in place."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch

from ...core import layouts
from ...upstream import fsdp_api, torch_api
from ..load_checks import checkpoint_bytes


class Need(NamedTuple):
    """Of one rank for one save, in bytes."""

    copied: int = 0  # into buffers that every save uses again
    taken_over: int = 0  # the framework's own copies, held until the commit


def estimate(layout: str, modules: Iterable[Any], optimizers: Iterable[Any], rank: int, ranks: int) -> Need:
    model = torch.nn.ModuleList(modules)
    weights, whole = checkpoint_bytes(model), checkpoint_bytes(model, *optimizers)
    is_trainers = layout not in layouts.LIGHTNING  # which stores the weights twice, where it gathers them
    if stage := layouts.zero_stage(layout):
        shard, own = (whole - weights) * 3 // 2, weights * (rank == 0 and stage < 3)  # with the fp32 weights
        return Need(shard + own, own * is_trainers)
    if layout in ("fsdp-full", layouts.LIGHTNING_FULL):
        return Need(0, 0 if rank else (whole + weights * is_trainers) * ranks)
    if layouts.gathers_copies(layout):  # the framework moves its shards from an accelerator to host memory
        return Need(whole) if all(each.device.type == "cpu" for each in model.parameters()) else Need(0, whole)
    if layout == layouts.LOOP:  # its ranks share the writing of what they all hold
        is_sharded = any(map(fsdp_api.is_sharded, model.parameters())) or any(map(fsdp_api.is_fsdp1, model.modules()))
        return Need(whole if is_sharded else whole // ranks)
    return Need(0 if rank else whole)


def has_state(optimizers: Collection[Any]) -> bool:
    return any(getattr(torch_api.innermost(each), "state", None) for each in optimizers)


def live_storages(modules: Iterable[Any], optimizers: Iterable[Any]) -> set[int]:
    """The addresses of those in host memory that training changes."""
    tensors = [each for module in modules for each in (*module.parameters(), *module.buffers())]
    for inner in map(torch_api.innermost, optimizers):
        tensors += torch_api.weights_of(inner)
        for weight, state in getattr(inner, "state", {}).items():
            tensors += [weight, *(state.values() if isinstance(state, dict) else ())]
    local = (fsdp_api.own_shard(each) for each in tensors if torch.is_tensor(each) and each.device.type == "cpu")
    return {
        each.untyped_storage().data_ptr() for each in local if type(each) is torch.Tensor and torch_api.is_dense(each)
    }
