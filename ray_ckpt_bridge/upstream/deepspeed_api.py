"""The internals of DeepSpeed: where ZeRO's shards lie, and how another number of ranks loads them."""

import gc
import pickle
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..core.errors import ConfigurationError
from . import fsdp_api, serialization_api, torch_api
from .patching import patched, patched_in_this_thread

# The attributes that DeepSpeed puts on the modules that it hooks.
HOOKS = re.compile(r"ds_\w+|applied_pre_backward\w*|(pre|post)_bwd_fn|_external_params|_original_parameters")


def shards_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*/*zero_pp_rank_*_mp_rank_00_optim_states.pt"))


def slice_of(weight: Any) -> fsdp_api.Slice | None:
    """None unless ZeRO-3 has partitioned the weight."""
    if getattr(weight, "ds_tensor", None) is None:
        return None
    local, share = fsdp_api.own_shard(weight), weight.ds_tensor.ds_numel
    start = torch.distributed.get_rank(weight.ds_process_group) * share
    is_in_memory = local.numel() == share  # and not on NVMe
    local = local[: max(0, weight.ds_numel - start)]  # the rest is padding
    return fsdp_api.Slice(weight, local, start if is_in_memory else None, weight.ds_numel)


def drop_gathered(weight: Any) -> None:
    """ZeRO-3 keeps small weights gathered, and would not see a write to their shards."""
    if hasattr(weight, "ds_tensor"):
        weight.partition()


def is_partitioned(weight: Any) -> bool:
    return isinstance(weight, torch.Tensor) and hasattr(weight, "ds_id")


def trained_through_copies() -> set[int]:
    """The ids of the optimizers and weights whose real values an engine in this process keeps in its own copies.

    Not every mode of DeepSpeed marks them, so this searches for the engines, which takes a pass over all objects.
    """
    if not (module := sys.modules.get("deepspeed.runtime.engine")):
        return set()
    kinds = [module.DeepSpeedEngine]
    for kind in kinds:
        kinds += kind.__subclasses__()
    found: set[int] = set()
    for engine in (each for each in gc.get_referrers(*kinds) if type(each) in kinds):
        if (inner := torch_api.innermost(optimizer := vars(engine).get("optimizer"))) is not optimizer:
            found |= {id(inner), *(id(weight) for weight in engine.module.parameters() if weight.requires_grad)}
    return found


def is_engine(value: Any) -> bool:
    return any(kind.__name__ == "DeepSpeedEngine" for kind in type(value).__mro__)


def parts_of(engine: Any) -> list[Any]:
    """The objects that its own checkpoint holds."""
    optimizers = [engine.optimizer, engine.client_optimizer, torch_api.innermost(engine.optimizer)]
    return [each for each in (*engine.module.modules(), *optimizers, engine.lr_scheduler) if each is not None]


def config_of(engine: Any) -> dict[str, Any]:
    """Also if it was given as a path."""
    return engine._config._param_dict


def late_writer(config: dict[str, Any]) -> str | None:
    """The setting, if any, with which DeepSpeed returns from a save before its files are whole."""
    if ((config.get("zero_optimization") or {}).get("offload_optimizer") or {}).get("super_offload"):
        return None  # which makes DeepSpeed wait for its writer
    if (writer := (config.get("checkpoint") or {}).get("writer")) is not None:
        return "checkpoint.writer.decoupled" if writer.get("decoupled") else None
    return "datastates_ckpt" if config.get("datastates_ckpt", False) is not False else None


def regroups(config: dict[str, Any]) -> bool:
    """Whether a rank writes or reads other shards than its own."""
    zero = config.get("zero_optimization") or {}
    return bool(zero.get("mics_shard_size", -1) > 0 or zero.get("elastic_checkpoint") or "tensor_parallel" in config)


def save(engine: Any, folder: Path) -> None:
    """Collective. The tag is the one that Lightning gives it."""
    engine.save_checkpoint(str(folder), tag="checkpoint")


def load(engine: Any, folder: str, **options: Any) -> Any:
    return type(engine).load_checkpoint(engine, folder, **options)


def holds_gradients(engine: Any) -> bool:
    return bool(engine.micro_steps % engine.gradient_accumulation_steps())


def plain_loader(loader: Any) -> Any:
    """Of DeepSpeed's own loader, the `DataLoader` that it builds anew for each pass. Of any other, itself."""
    if type(loader).__name__ != "DeepSpeedDataLoader" or loader.curriculum_learning_enabled:
        return loader
    if not hasattr(loader, "dataloader"):
        with patched_in_this_thread(torch.utils.data.DataLoader, "__iter__", lambda *_: iter(())):
            loader._create_dataloader()
    return loader.dataloader


def is_engine_or_optimizer(value: Any) -> bool:
    """Whether this is an engine, or DeepSpeed's wrapper of an optimizer."""
    is_deepspeeds = any(kind.__module__.startswith("deepspeed.runtime.") for kind in type(value).__mro__)
    return is_deepspeeds and hasattr(type(value), "backward")


def flattens(optimizer: Any) -> bool:
    """Whether it is DeepSpeed's optimizer or wraps that, and so holds padded copies of the model's weights."""
    return optimizer is not None and (
        type(optimizer).__module__.startswith("deepspeed.runtime") or flattens(getattr(optimizer, "optimizer", None))
    )


def stored_classes() -> list[type]:
    """The classes of its own that DeepSpeed pickles in a checkpoint."""
    from deepspeed.runtime.fp16 import loss_scaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    return [ZeroStageEnum, fragment_address, loss_scaler.LossScaler, loss_scaler.DynamicLossScaler]


def merge(folder: Path) -> dict[str, Any]:
    """The weights in all ranks' shards. Other objects in the files, such as a script's own, are not built."""
    try:
        from deepspeed.runtime.zero.config import ZeroStageEnum
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
    except ImportError:
        raise ConfigurationError(
            "This checkpoint has its weights only in ZeRO shards, and merging them needs DeepSpeed. Install it here: "
            "pip install deepspeed"
        ) from None
    try:
        with serialization_api.loading_tensors(ZeroStageEnum):
            return get_fp32_state_dict_from_zero_checkpoint(str(folder))
    except (AttributeError, TypeError) as error:  # as any use of an `Opaque` is
        raise pickle.UnpicklingError(f"its shards hold other objects than DeepSpeed's own ({error})") from error


# Loading the shards of another number of ranks.

_WEIGHTS, _FROZEN = "weights", "frozen_param_fragments"
_MOMENTS = ("exp_avg", "exp_avg_sq")
_NOT_THE_LAYOUTS = ("loss_scaler", "dynamic_loss_scale", "overflow", "clip_grad")


@dataclass
class Flat:
    """One rank's part of some weights, end to end."""

    group: int | str  # of the optimizer's; or the name of a frozen weight
    weights: dict[str, tuple[int, int]]  # the offset and the number of each weight's values, without padding
    size: int
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)  # the weights and their moments
    step: Any = None


@dataclass
class Shard:
    flats: list[Flat]
    settings: Any = None  # what does not depend on the number of ranks


def why_it_cannot_convert(config: dict[str, Any], optimizer: Any) -> str | None:
    """What keeps such an engine's checkpoints from loading on another number of ranks."""
    from deepspeed import DeepSpeedEngine

    zero, inner = config.get("zero_optimization") or {}, torch_api.innermost(optimizer)
    if not zero.get("stage") and "tensor_parallel" not in config:
        return None
    if regroups(config):
        return "its way of sharding ties each file to one rank"
    if any((zero.get(part) or {}).get("device") == "nvme" for part in ("offload_optimizer", "offload_param")):
        return "DeepSpeed does not convert state that is offloaded to NVMe"
    is_adam = re.fullmatch(r"(Fused|DeepSpeedCPU)?AdamW?", type(inner).__name__)
    if not is_adam or any(group.get("amsgrad") for group in inner.param_groups):
        return f"DeepSpeed converts only the state of plain Adam and AdamW, and not this {type(inner).__name__}'s"
    needed = ("_get_all_ckpt_names", "_get_all_zero_checkpoints", "_get_zero_param_shapes")
    is_recent = all(hasattr(DeepSpeedEngine, name) for name in needed)
    return None if is_recent else "this DeepSpeed is too old to convert its shards"


def _keys(state: dict[str, Any]) -> tuple[str, str]:
    """Of the inner optimizer's state, and of the flat weights."""
    if "fp32_flat_groups" in state:
        return "optimizer_state_dict", "fp32_flat_groups"
    return "base_optimizer_state", "single_partition_of_fp32_groups"


def _model_file(files: list[Path], rank: int) -> Path:
    """Only ZeRO-3 has one for each rank."""
    own = files[0].with_name(f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
    return own if rank or own.exists() else own.with_name("mp_rank_00_model_states.pt")


def _even_shares(shapes: dict[str, Any], rank: int, size: int) -> tuple[dict[str, tuple[int, int]], int]:
    """ZeRO-3 gives each rank an equal, padded share of every weight. Also returns their sum."""
    found, at = {}, 0
    for name, shape in shapes.items():
        share = -(-shape.numel() // size)
        found[name], at = (at, max(0, min(share, shape.numel() - rank * share))), at + share
    return found, at


def _flats(state: dict[str, Any], model: dict[str, Any], rank: int, size: int) -> list[Flat]:
    """Those of the optimizer's `state`, and then under ZeRO-3 those of the frozen weights, with no tensors."""
    inner, weights = (state[key] for key in _keys(state))
    groups = {index: number for number, group in enumerate(inner["param_groups"]) for index in group["params"]}
    if "ds_zero_partition_groups" in state or len(groups) != len(weights):
        raise ValueError("the weights are not divided evenly among all ranks")
    if "fp32_flat_groups" not in state:
        return [
            Flat(groups[index], {name: (at.start, at.numel) for name, at in places.items()}, 0)
            for index, places in enumerate(state["param_slice_mappings"])
        ]
    flats = [Flat(groups[index], *_even_shares(each, rank, size)) for index, each in enumerate(model["param_shapes"])]
    if [flat.size for flat in flats] != [each.numel() for each in weights]:
        raise ValueError("the weights are not divided evenly among all ranks")
    frozen = model.get("frozen_param_shapes") or {}
    return flats + [Flat(name, *_even_shares({name: shape}, rank, size)) for name, shape in frozen.items()]


def stored_shard(files: list[Path], rank: int) -> Shard:
    """What that rank saved, mapped from its files."""
    state = _read(files[0].with_name(files[0].name.replace("_rank_0_", f"_rank_{rank}_", 1)))["optimizer_state_dict"]
    model = _read(_model_file(files, rank)) if "fp32_flat_groups" in state else {}
    flats, (inner, weights) = _flats(state, model, rank, len(files)), (state[key] for key in _keys(state))
    for index, flat in enumerate(flats):
        own = inner["state"].get(index, {})
        if others := own.keys() - {*_MOMENTS, "step"}:
            raise ValueError(f"the optimizer keeps {others.pop()}")
        values = weights[index] if index < len(weights) else model[_FROZEN][flat.group]
        flat.tensors = {_WEIGHTS: values.detach().view(-1), **{key: own[key] for key in _MOMENTS if key in own}}
        flat.step = own.get("step")
    return Shard(flats, ({key: state[key] for key in _NOT_THE_LAYOUTS if key in state}, inner["param_groups"]))


def empty_shard(engine: Any, files: list[Path]) -> Shard:
    """This rank's, as the engine has divided the weights. An adapter's checkpoint holds no frozen weights."""
    state, model = engine.optimizer.state_dict(), {}
    if "fp32_flat_groups" in state:
        frozen = _read(_model_file(files, 0)).get("frozen_param_shapes") or {}
        shapes = {name: torch.Size(each.ds_shape) for name, each in engine.module.named_parameters() if name in frozen}
        model = {"param_shapes": engine._get_zero_param_shapes(), "frozen_param_shapes": shapes}
    flats = _flats(state, model, torch.distributed.get_rank(), torch.distributed.get_world_size())
    for flat in flats if not model else ():
        flat.size = torch_api.innermost(engine.optimizer).param_groups[flat.group]["params"][0].numel()
    return Shard(flats)


@contextmanager
def loading_instead(engine: Any, files: list[Path], shard: Shard, settings: Any) -> Iterator[None]:
    """Within it, the engine loads this shard as if this rank had saved it, and all else from rank 0's file."""
    state, (others, groups) = engine.optimizer.state_dict(), settings
    inner, weights = _keys(state)
    trained, frozen = shard.flats[: len(state[weights])], shard.flats[len(state[weights]) :]
    moments = {
        index: {key: flat.tensors[key] for key in _MOMENTS} | ({} if flat.step is None else {"step": flat.step})
        for index, flat in enumerate(trained)
        if len(flat.tensors) > 1
    }
    groups = [old | {"params": new["params"]} for old, new in zip(groups, state[inner]["param_groups"], strict=True)]
    state |= others | {inner: {"state": moments, "param_groups": groups}}
    state[weights] = [flat.tensors[_WEIGHTS] for flat in trained]
    changes = {"dp_world_size": (size := torch.distributed.get_world_size())}
    if frozen:
        changes[_FROZEN] = {flat.group: flat.tensors[_WEIGHTS] for flat in frozen}
    read = engine.checkpoint_engine.load
    with (
        patched(engine, _get_all_ckpt_names=lambda *_: [str(_model_file(files, 0))]),
        patched(engine, _get_all_zero_checkpoints=lambda *_: [state] * size),
        patched(engine.checkpoint_engine, load=lambda *args, **options: read(*args, **options) | changes),
    ):
        yield


def _read(file: Path) -> dict[str, Any]:
    """As DeepSpeed reads the file, except that the tensors stay on disk."""
    return torch.load(file, map_location="cpu", weights_only=False, mmap=True)
