"""What is refused or warned of before the first step."""

from typing import Any

from ..cluster.ray.ray_api import Retention
from ..core import versions
from ..core.errors import ConfigurationError
from ..core.log import logger
from ..store.installed import installed_versions
from . import transformers_api


def refuse_bad_versions() -> None:
    for mix in versions.bad_mixes(installed_versions()):
        if mix.fatal:
            raise ConfigurationError(str(mix))


def check_callback_alone(args: Any, leaders: list[int]) -> None:
    """Faults inside the Trainer, which only `prepare_trainer` can reach."""
    installed, disks = installed_versions(), len(set(leaders))
    if transformers_api.save_strategy(args) != "no":
        if versions.DELETES_OTHER_NODES.applies_to(installed) and disks > 1 and not args.save_on_each_node:
            raise ConfigurationError(str(versions.DELETES_OTHER_NODES))
        if versions.EVERY_RANK_RENAMES.applies_to(installed) and disks < len(leaders):
            raise ConfigurationError(str(versions.EVERY_RANK_RENAMES))
    if args.load_best_model_at_end and disks > 1:
        logger.warning(
            "With load_best_model_at_end, only the node of rank 0 has the best weights to load. Call "
            "ray_ckpt_bridge.prepare_trainer(trainer) so that every rank gets them."
        )


def check_settings(args: Any, state: Any, retention: Retention, world_size: int, *, prepared: bool) -> None:
    if not transformers_api.trains_together(args, world_size):
        logger.warning(
            f"The {world_size} workers are training apart: their gradients are never averaged, and checkpoints hold "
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
    if args.load_best_model_at_end and retention.keep is not None:
        key, mode = best_metric(args)
        if (retention.key, retention.mode) != (key, mode) or (by_steps and eval_steps != save_steps):
            problem = (
                f"num_to_keep={retention.keep} could delete the checkpoint that load_best_model_at_end needs. Set "
                f"CheckpointConfig(checkpoint_score_attribute={key!r}, checkpoint_score_order={mode!r}) and make "
                "eval_steps equal save_steps, or remove num_to_keep."
            )
            if prepared:
                raise ConfigurationError(problem)
            logger.warning(problem)


def best_metric(args: Any) -> tuple[str, str]:
    """The Trainer's choice of the best checkpoint, in the words of Ray's `CheckpointConfig`."""
    name = args.metric_for_best_model or "loss"
    return f"eval_{name.removeprefix('eval_')}", "max" if args.greater_is_better else "min"
