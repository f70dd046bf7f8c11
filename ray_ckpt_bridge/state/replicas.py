"""The weights, buffers and optimizer state in which a rank differs from rank 0, whose copy alone a framework saves.

That happens where DDP does not know of a weight, as after it was unfrozen, and where each rank keeps the momentum of
its own share of the weights. The ranks compare samples; the digests at a resume cover every value.
"""

from collections.abc import Mapping
from typing import Any

import torch
import xxhash

from ..upstream import fsdp_api, torch_api
from .tracking import tensors

Replicas = dict[str, dict[Any, Any]]  # by name: an optimizer's state for one weight, or one tensor under the key ""


def of(modules: Mapping[str, Any], optimizers: Mapping[str, Any], *, only_buffers: bool) -> Replicas:
    found: Replicas = {}
    for title, module in modules.items():
        held = torch_api.persistent_buffers(module) | ({} if only_buffers else torch_api.named_tensors(module))
        found |= {f"{title}.{name}": {"": each} for name, each in held.items() if _is_plain(each)}
    for name, (state, weight) in {}.items() if only_buffers else _states(optimizers).items():
        found[name] = {key: each for key, each in state.get(weight, {}).items() if _is_plain(each)}
    return found


def _states(optimizers: Mapping[str, Any]) -> dict[str, tuple[dict[Any, Any], Any]]:
    return {
        f"{title}.state[{index}]": (inner.state, weight)
        for title, inner in ((title, torch_api.innermost(each)) for title, each in optimizers.items())
        if isinstance(inner, torch.optim.Optimizer) and not torch_api.is_partitioning(inner)
        for index, weight in enumerate(torch_api.weights_of(inner))
    }


def _is_plain(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not fsdp_api.shard_kind(value) and tensors.local_values(value) is not None
    return type(value) in (bool, int, float)


def differing(found: Replicas, own: Mapping[str, str], rank_0s: Mapping[str, str]) -> Replicas:
    """By the two ranks' `digests`. Each tensor comes with whether it is on the host."""
    return {
        name: {
            key: (tensors.with_own_storage(tensors.values_of(each)), each.device.type == "cpu")
            if torch.is_tensor(each)
            else each
            for key, each in values.items()
        }
        for name, values in found.items()
        if rank_0s.get(name) != own[name]
    }


def summary(digests: Mapping[str, str]) -> str:
    return xxhash.xxh3_64_hexdigest(repr(digests).encode())


def digests(found: Replicas) -> dict[str, str]:
    held = (each for values in found.values() for each in values.values() if isinstance(each, torch.Tensor))
    samples = tensors.samples({id(each): tensors.values_of(each) for each in held})
    return {
        name: xxhash.xxh3_64_hexdigest(
            b"".join(
                key.encode() + (samples[id(each)] if id(each) in samples else repr(each).encode())
                for key, each in sorted((str(key), each) for key, each in values.items())
            )
        )
        for name, values in found.items()
    }


def load(saved: Replicas, modules: Mapping[str, Any], optimizers: Mapping[str, Any]) -> None:
    """Once the framework has loaded rank 0's, and DDP has broadcast those."""
    held, states = of(modules, {}, only_buffers=False), _states(optimizers)
    for name, values in saved.items():
        if name in held:
            tensors.copy_into(tensors.values_of(held[name][""]), values[""][0])
        elif name in states:
            state, weight = states[name]
            others = {key: each for key, each in state.pop(weight, {}).items() if not _is_plain(each)}
            own = {
                key: each[0].to("cpu" if each[1] else weight.device, copy=True) if isinstance(each, tuple) else each
                for key, each in values.items()
            }
            state.update({weight: others | own} if own else {})
