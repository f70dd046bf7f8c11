"""The internals of DeepSpeed: where ZeRO's shards lie, and how another number of ranks loads them."""

import copy
import gc
import pickle
import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from ..core.errors import ConfigurationError
from . import fsdp_api, serialization_api, torch_api
from .patching import patched, patched_in_this_thread

_TAG = "universal"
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


def can_convert() -> bool:
    from deepspeed.checkpoint import ds_to_universal

    return hasattr(ds_to_universal, "_inject_missing_state") and hasattr(ds_to_universal, "extract_zero_shards_stage3")


def convert(folder: Path, to: Path) -> None:
    """Make a universal checkpoint of all ranks' shards, in this one process."""
    from deepspeed.checkpoint import ds_to_universal

    options = Namespace(
        input_folder=str(shards_in(folder)[0].parent),
        output_folder=str(to / _TAG),
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    ds_to_universal.main(options)


def load_converted(engine: Any, folder: Path, converted: Path, *, strict: bool) -> Any:
    """Collective. Also corrects what DeepSpeed's own loading of a universal checkpoint gets wrong.

    Returns what `load_checkpoint` does.
    """
    with patched(engine._config, load_universal_checkpoint=True):
        loaded = type(engine).load_checkpoint(engine, str(converted), tag=_TAG, load_module_strict=strict)

    # Under ZeRO-3 every group is given the first one's settings, so that biases would begin to decay.
    saved = _read(converted / _TAG / "zero" / "optimizer_state.pt")["param_groups"]
    for group, settings in zip(torch_api.innermost(engine.optimizer).param_groups, saved, strict=True):
        group.update({key: value for key, value in settings.items() if key != "params"})

    # The groups also share one tensor for the step count, which each of them would increment.
    for state in torch_api.innermost(engine.optimizer).state.values():
        state["step"] = copy.deepcopy(state["step"])

    # Frozen weights are not loaded at all. An adapter's checkpoint holds none.
    frozen = {name: weight for name, weight in engine.module.named_parameters() if not weight.requires_grad}
    files = sorted(folder.glob("*/*_model_states.pt"), key=lambda file: (len(file.name), file.name))
    where = "frozen_param_fragments" if engine.zero_optimization_partition_weights() else "module"
    parts = [_read(file).get(where) or {} for file in files] if frozen else [{}]
    for name in frozen.keys() & parts[0].keys():
        weight, whole = frozen[name], torch.cat([part[name].reshape(-1) for part in parts])
        own = fsdp_api.own_shard(weight)
        if hasattr(weight, "ds_tensor"):
            whole = whole[: weight.ds_numel][torch.distributed.get_rank() * own.numel() :][: own.numel()]
            own[: len(whole)].copy_(whole)
        else:
            own.copy_(whole.view_as(own))
    return loaded


def _read(file: Path) -> dict[str, Any]:
    """As DeepSpeed reads the file, except that the tensors stay on disk."""
    return torch.load(file, map_location="cpu", weights_only=False, mmap=True)
