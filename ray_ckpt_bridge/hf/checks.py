"""What is refused or warned of before the first step."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..cluster.group import Group
from ..cluster.hosts.host import Retention
from ..core import layouts, versions
from ..core.errors import ConfigurationError, ResumeError
from ..core.log import logger
from ..state import load_checks, models
from ..store.installed import installed_versions
from ..upstream import fsdp_api, torch_api
from . import transformers_api


def refuse_bad_versions() -> None:
    for mix in versions.bad_mixes(installed_versions()):
        if mix.fatal:
            raise ConfigurationError(str(mix))


def refuse_a_broken_save(model: Any, world_size: int) -> None:
    """For the callback alone, which hears of a save only afterwards."""
    if world_size > 1 and fsdp_api.is_fsdp1(model) and torch_api.lost_its_wrapper(model):
        raise ConfigurationError(
            "With torch_compile and FSDP1, the Trainer saves only a part of the weights outside the wrapped layers, so "
            "this step was not stored. Call ray_ckpt_bridge.prepare_trainer(trainer), or use FSDP2."
        )


def check_callback_alone(args: Any, state: Any, model: Any, disks: int, ranks: int) -> None:
    """Faults inside the Trainer, which only `prepare_trainer` can reach."""
    installed = installed_versions()
    is_lossy = versions.LOSES_AN_ADAPTER.applies_to(installed) and fsdp_api.is_fsdp1(model) and models.is_adapted(model)
    if is_lossy and (state.global_step or args.load_best_model_at_end):
        raise ConfigurationError(str(versions.LOSES_AN_ADAPTER))
    converts = layouts.is_replicated(transformers_api.expected_layout(args)) and transformers_api.converts_on_save(
        model
    )
    if converts and (args.load_best_model_at_end or state.global_step not in (0, _step_of(models.loaded_from(model)))):
        raise ConfigurationError(
            f"{type(model).__name__} converts its weights on save, and the Trainer leaves those unrestored when it "
            "resumes or loads its best model. Call ray_ckpt_bridge.prepare_trainer(trainer)."
        )
    if transformers_api.save_strategy(args) != "no":
        if versions.DELETES_OTHER_NODES.applies_to(installed) and disks > 1 and not args.save_on_each_node:
            raise ConfigurationError(str(versions.DELETES_OTHER_NODES))
        if versions.EVERY_RANK_RENAMES.applies_to(installed) and disks < ranks:
            raise ConfigurationError(str(versions.EVERY_RANK_RENAMES))


def _step_of(folder: str) -> int | None:
    """If it is a checkpoint of the Trainer's."""
    with suppress(OSError, ValueError):
        return json.loads(Path(folder, layouts.STATE).read_bytes()).get("global_step")
    return None


def check_settings(args: Any, state: Any, retention: Retention, world_size: int) -> None:
    if not transformers_api.trains_together(args, world_size):
        raise ConfigurationError(
            f"The {world_size} workers would train apart: their gradients are never averaged, and checkpoints hold "
            "rank 0's weights only. On CPUs, set use_cpu=True; on GPUs, ScalingConfig(use_gpu=True)."
        )
    evaluating, saving = transformers_api.eval_strategy(args), transformers_api.save_strategy(args)
    eval_steps, save_steps = (transformers_api.interval(args, state, name) for name in ("eval_steps", "save_steps"))
    by_steps = evaluating == saving == "steps"
    saves_are_scored = saving == "best" or evaluating == saving == "epoch" or (by_steps and not save_steps % eval_steps)
    if (retention.key or "").startswith("eval_") and not saves_are_scored:
        logger.warning(
            f"Ray ranks checkpoints by {retention.key}, but some steps are saved without being evaluated. Those have "
            "no score and rank lowest. Make save_steps a multiple of eval_steps."
        )


def check_optimizer(group: Group, optimizer: Any, saved: dict[str, Any] | None, folder: str) -> None:
    # With no note to go by, one rank without state proves nothing: its shard may hold no trainable weight.
    if group.agree(
        "check the optimizer", load_checks.optimizer_is_lost(optimizer, saved), all if saved is None else any
    ):
        raise ResumeError(
            f"The optimizer's state was not restored from {folder}, so training would go on with a fresh one. Resume "
            "through prepare_trainer, from a checkpoint with optimizer and scheduler files. To take only the weights, "
            "load them with from_pretrained."
        )
