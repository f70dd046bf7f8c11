"""The internals of FSDP1, FSDP2 and DTensor: which part of a weight this rank holds."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..core.mesh import Mesh
from .torch_api import is_distributed, plain_name, uncompiled


def is_fsdp1(model: Any) -> bool:
    return type(uncompiled(model)).__name__ == "FullyShardedDataParallel"


def is_sharding(model: Any) -> bool:
    return any(is_fsdp1(each) or _is_fsdp2(each) for each in model.modules())


def trained_names(model: Any) -> list[str]:
    """The plain names of the trainable weights, including those that FSDP1 has flattened."""
    names: list[str] = []
    for name, weight in model.named_parameters():
        parts = [name.removesuffix("_flat_param") + part for part in getattr(weight, "_fqns", [""])]
        names += map(plain_name, parts if weight.requires_grad else ())
    return names


def fails_on_one_rank(model: Any) -> bool:
    """Whether FSDP1, with nothing to shard over, would lose track of weights that no backward pass reaches."""
    return is_fsdp1(model) and any(not handle.flat_param.requires_grad for handle in _fsdp1_handles(model))


def _fsdp1_handles(model: Any) -> Iterator[Any]:
    return filter(None, (vars(module).get("_handle") for module in uncompiled(model).modules() if is_fsdp1(module)))


def local_part(parameter: Any) -> torch.Tensor:
    """What this rank holds of a parameter, sharing its memory."""
    return getattr(parameter, "_local_tensor", parameter).data


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "placements")


def is_sharded_like(tensor: Any, weight: Any) -> bool:
    """Whether `empty_like(weight)` can replace this tensor, however the weight is sharded by then."""
    return tensor.shape == weight.shape and getattr(tensor, "placements", None) == getattr(weight, "placements", None)


def mesh_of(modules: Iterable[Any]) -> Mesh | None:
    """How the ranks divide these modules' weights. None for FSDP1, and for meshes of any other shape."""
    axes, by_rows = set(), True  # the distance and the number of the ranks along each axis that splits a weight
    for module in modules:
        if any(map(is_fsdp1, module.modules())):
            return None
        for weight in filter(is_sharded, module.parameters()):
            for axis, placement in enumerate(weight.placements):
                ranks = dist.get_process_group_ranks(weight.device_mesh.get_group(axis))
                if len(ranks) > 1 and not placement.is_replicate():
                    step = ranks[1] - ranks[0]
                    first = dist.get_rank() - dist.get_rank() // step % len(ranks) * step
                    axes.add(
                        (step, len(ranks)) if ranks == [*range(first, first + step * len(ranks), step)] else (0, 0)
                    )
                    by_rows &= type(placement).__name__ == "Shard" and placement.dim == 0
    match sorted(axes):
        case []:
            return Mesh(dist.get_world_size() if is_distributed() else 1)
        case [(1, count)]:
            return Mesh(count) if by_rows else Mesh(1, count)
        case [(1, parts), (step, shards)] if step == parts:
            return Mesh(shards, parts)
    return None


def is_flat_shard(tensor: Any) -> bool:
    return hasattr(tensor, "_is_flat_param")


def is_flattened(weight: Any) -> bool:
    """Whether it is FSDP1's flat shard, or a view of that."""
    return is_flat_shard(weight) or getattr(weight, "_fsdp_flattened", False)


def own_shard(tensor: Any) -> torch.Tensor:
    """As `local_part`, also under ZeRO-3 and FSDP1, whether or not the whole is gathered just now."""
    for name in ("ds_tensor", "_local_shard"):
        if isinstance(shard := getattr(tensor, name, None), torch.Tensor):
            return shard.data
    return local_part(tensor)


def shard_kind(tensor: Any) -> str:
    """Empty for a whole tensor, and "rows" if its rows are split evenly over all ranks in their order."""
    if is_sharded(tensor):
        in_order = tensor.device_mesh.mesh.tolist() == list(range(dist.get_world_size()))
        return "rows" if in_order and getattr(tensor.placements[0], "dim", None) == 0 else "other"
    return "other" if is_flat_shard(tensor) or hasattr(tensor, "ds_tensor") else ""


def reshard(module: Any) -> None:
    """After a forward pass with no backward pass, FSDP2 leaves gathered copies instead of the root's weights."""
    if _is_fsdp2(module):
        module.reshard()


def _is_fsdp2(module: Any) -> bool:
    return any(base.__name__ == "FSDPModule" for base in type(module).__mro__)


@contextmanager
def root_gathered(model: Any) -> Iterator[None]:
    """Collective. FSDP2 gathers the weights outside the wrapped layers only when the whole model is called."""
    if _is_fsdp2(model):
        model.unshard()
    try:
        yield
    finally:
        reshard(model)


class Slice(NamedTuple):
    """What this rank holds of one weight, sharing its memory."""

    holder: Any  # the parameter that says whether it is trained
    local: torch.Tensor
    start: int | None  # the offset in the flattened weight; None if the values are not contiguous there
    total: int

    @property
    def is_trained(self) -> bool:
        return self.holder.requires_grad


def slices(model: Any) -> Iterator[tuple[str, Slice]]:
    """By plain name, including the weights that FSDP1 has flattened."""
    for prefix, module in uncompiled(model).named_modules():
        reshard(module)
        if is_fsdp1(module) and (handle := vars(module).get("_handle")):
            flat = handle.flat_param
            holders = flat._params or [flat] * len(flat._fqns)
            for name, holder, total, at in zip(flat._fqns, holders, flat._numels, flat._shard_param_infos, strict=True):
                local = own_shard(flat)[at.offset_in_shard or 0 :][: at.numel_in_shard or 0]
                own = Slice(holder, local, at.intra_param_start_idx or 0, total)
                yield plain_name(f"{prefix}.{name}".lstrip(".")), own
    for name, weight in uncompiled(model).named_parameters():
        if not is_flattened(weight):
            yield plain_name(name), Slice(weight, local_part(weight), _first_value(weight), weight.numel())


def _first_value(weight: Any) -> int | None:
    if not is_sharded(weight):
        return 0
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if not all(type(each) in (Replicate, Shard) and getattr(each, "dim", 0) == 0 for each in weight.placements):
        return None
    _, corner = compute_local_shape_and_global_offset(weight.shape, weight.device_mesh, weight.placements)
    return sum(corner[:1]) * math.prod(weight.shape[1:])


def drop_gathered(model: Any) -> None:
    """After an evaluation FSDP1 keeps the root's weights gathered, and would not see a write to their shards."""
    for handle in _fsdp1_handles(model):
        if hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard():
            handle.reshard(True)
