"""What a checkpoint says of the job that wrote it, and what it means when the job that resumes it differs."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import torch

from ...core import layouts
from ...core.errors import ResumeError
from ...core.log import logger
from ...core.manifest import Manifest, plain
from ...core.units import some
from ...state import models
from ...state.hyperparameters import Settings
from ...upstream import deepspeed_api, fsdp_api
from ...upstream.torch_api import without_inner_wrappers
from .. import transformers_api
from . import progress

# The training arguments that shape the final weights.
ARGUMENTS = (
    "adam_beta1", "adam_beta2", "adam_epsilon", "average_tokens_across_devices", "bf16", "data_seed",
    "dataloader_drop_last", "dataloader_num_workers", "ddp_find_unused_parameters", "eval_steps", "fp16",
    "gradient_accumulation_steps", "greater_is_better", "group_by_length", "label_smoothing_factor", "learning_rate",
    "lr_scheduler_kwargs", "lr_scheduler_type", "max_grad_norm", "max_length", "max_steps", "metric_for_best_model",
    "neftune_noise_alpha", "num_train_epochs", "optim", "optim_args", "packing", "per_device_train_batch_size", "seed",
    "tf32", "train_sampling_strategy", "warmup_ratio", "warmup_steps", "weight_decay",
)  # fmt: skip
_SHAPE_THE_BATCH = {"gradient_accumulation_steps", "per_device_train_batch_size"}
_BASE = "base_weights"
_ASPECTS = {
    "type": "architecture",
    "source": "pretrained model",
    "shapes": "set of weights",
    "base": "base model under the adapter",
}


def arguments(args: Any, dataset: Any) -> dict[str, Any]:
    found = {name: plain(getattr(args, name)) for name in ARGUMENTS if hasattr(args, name)}
    found |= transformers_api.batch_settings(args)
    try:
        return {**found, "dataset_rows": len(dataset)}
    except TypeError:
        return found


def fingerprint(model: Any, *, sharded: bool) -> dict[str, str]:
    """Only what two jobs can both tell is compared. A model that is already `sharded` hides its shapes."""
    model = models.unwrapped(model)
    config = getattr(model, "config", None)
    found = {"type": getattr(config, "model_type", "")}
    source = str(getattr(config, "_name_or_path", ""))
    if re.fullmatch(r"[\w.-]+/[\w.-]+", source) and not os.path.exists(source):
        found["source"] = source.lower()  # a name on the Hub; a local path may change between attempts
    if not sharded:
        weights = {without_inner_wrappers(name): weight for name, weight in model.named_parameters()}
        found["shapes"] = _digest(sorted((name, list(getattr(w, "ds_shape", w.shape))) for name, w in weights.items()))
        # An adapter's checkpoint does not hold the weights under it, so they must be the same ones.
        frozen = [w for w in weights.values() if not w.requires_grad and w.dim() > 1 and type(w) is torch.nn.Parameter]
        if models.is_adapted(model) and frozen and all(w.numel() and not w.is_meta for w in frozen):
            found["base"] = _digest([w.flatten()[:16].bfloat16().float().tolist() for w in frozen[:8]])
        if models.is_adapted(model):
            found[_BASE] = " ".join(f"{_digest(name)[:8]}={_digest(first)[:8]}" for name, first in _base_of(model))
    return {key: value for key, value in found.items() if value and isinstance(value, str)}


def _base_of(model: Any) -> Iterator[tuple[str, list[float]]]:
    """The first values of the first frozen matrices, packed as they are if quantized. Rank 0 has those under ZeRO-3."""
    frozen = [(name, weight) for name, weight in model.named_parameters() if not weight.requires_grad]
    matrices = [(name, weight) for name, weight in frozen if len(getattr(weight, "ds_shape", weight.shape)) > 1]
    packed = [(name, each) for name, each in model.named_buffers() if name.endswith(".qweight")]  # GPTQ's and AWQ's
    for name, weight in [*matrices[:8], *packed[:8]]:
        split = deepspeed_api.slice_of(weight)
        values = _unpacked(split.local if split else fsdp_api.own_shard(weight))
        if values.numel() >= 16 and not values.is_meta and not (split and split.start is None):
            first = values.flatten()[:16]
            first = first.bfloat16().float() if first.is_floating_point() else first
            yield without_inner_wrappers(name), first.tolist()


def _unpacked(values: Any) -> Any:
    """A tensor subclass, such as torchao's, holds its quantized values in a plain tensor."""
    while hasattr(values, "__tensor_flatten__"):
        values = getattr(values, values.__tensor_flatten__()[0][0])
    return values


def _has_another_base(saved: Manifest, now: Manifest) -> bool:
    then, here = (dict(pair.partition("=")[::2] for pair in job.model.get(_BASE, "").split()) for job in (saved, now))
    return any(here.get(name, digest) != digest for name, digest in then.items())


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def configs(model: Any) -> dict[str, str]:
    """The files that `from_pretrained` needs beside the weights. Sharded FSDP writes none of them."""
    model = models.unwrapped(model)
    if models.is_adapted(model):
        active = model.active_adapters
        settings = model.peft_config[(active() if callable(active) else active)[0]].to_dict()
        return {"adapter_config.json": json.dumps({**settings, "inference_mode": True}, default=sorted, indent=2)}
    parts = {"config.json": "config", "generation_config.json": "generation_config"}
    found = {name: getattr(model, attribute, None) for name, attribute in parts.items()}
    return {name: config.to_json_string() for name, config in found.items() if hasattr(config, "to_json_string")}  # type: ignore[union-attr]


def refuse_another_job(saved: Manifest, now: Manifest, uri: str) -> None:
    """Raise, before any download, if this job cannot go on from that checkpoint."""
    for key, aspect in _ASPECTS.items():
        differs = key in saved.model and key in now.model and saved.model[key] != now.model[key]
        if differs or (key == "base" and _has_another_base(saved, now)):
            detail = f" ({saved.model[key]}, not {now.model[key]})" if key in ("type", "source") else ""
            raise ResumeError(
                f"{uri} is a checkpoint of another model: it has a different {aspect}{detail}. Train this model "
                "under a new run name, or build the model as before."
            )
    layouts.refuse_another_layout(saved, now, uri)


def _changed(saved: Manifest, now: Manifest) -> list[str]:
    return [name for name, value in saved.arguments.items() if now.arguments.get(name, value) != value]


def settings_by_arguments(saved: Manifest, now: Manifest, loaded: Settings) -> tuple[Settings, Settings]:
    """The optimizer's settings then and now, for a checkpoint that has recorded only the Trainer's arguments."""

    def of(arguments: dict[str, Any]) -> dict[str, Any]:
        names = {"lr": "learning_rate", "eps": "adam_epsilon", "weight_decay": "weight_decay"}
        betas = [arguments.get("adam_beta1"), arguments.get("adam_beta2")]
        return {"betas": betas, **{key: arguments.get(name) for key, name in names.items()}}

    old, new = of(saved.arguments), of(now.arguments)
    first = [{key: value for key, value in group.items() if old.get(key) == value} for group in loaded[0]]
    for group in first[1:] if not old["weight_decay"] else ():  # the Trainer's later groups never decay
        group.pop("weight_decay", None)
    return [first], [[{key: new[key] for key in group} for group in first]]


def obstacle(saved: Manifest, now: Manifest) -> str | None:
    """Why the steps after a checkpoint are not meant to repeat."""
    return f"{some(changed)} changed" if (changed := _changed(saved, now)) else None


def warn_of_changes(saved: Manifest, now: Manifest, *, keeps_the_place: bool) -> None:
    changed = _changed(saved, now)
    if keeps_the_place:
        changed = [name for name in changed if name not in _SHAPE_THE_BATCH]
    elif saved.world_size != now.world_size:
        before, after = progress.global_batches(saved, now) or ("a size that was not recorded", "this job's")
        outcome = (
            f"The global batch goes from {before} to {after}, so rows are repeated or skipped, and the result will"
        )
        if before == after:
            changed = [name for name in changed if name not in _SHAPE_THE_BATCH]
            outcome = "The global batch is the same, so each step trains the same rows. Dropout and rounding will"
        logger.warning(
            f"The checkpoint was saved by {saved.world_size} workers and this job has {now.world_size}. {outcome} "
            "differ from an uninterrupted run's."
        )
    if changed:
        listing = ", ".join(f"{name} {saved.arguments[name]!r} -> {now.arguments[name]!r}" for name in changed)
        logger.warning(
            f"Arguments changed since the checkpoint: {listing}. The result will differ from an uninterrupted run's."
        )
    moved = [
        f"{name} {version} -> {now.versions[name]}"
        for name, version in saved.versions.items()
        if name not in ("ray", "ray-ckpt-bridge") and now.versions.get(name, version) != version
    ]
    if moved:
        logger.warning(f"Libraries changed since the checkpoint: {', '.join(moved)}. The result may differ.")
