"""Who may read a checkpoint's folder as soon as the Trainer has saved. For them, it must be written at once."""

from contextlib import AbstractContextManager
from typing import Any

from transformers import TrainerCallback

from ..core import layouts
from ..engine.parts import Save
from ..state import models
from . import transformers_api


def staging(trainer: Any, save: Save) -> AbstractContextManager[None]:
    """Within it, the save's large files are staged, if nothing may read them."""
    return save.staging.deferring(save.folder, is_large, obstacle(trainer, save.staging.is_forced))


def is_large(path: str) -> bool:
    """Whether the Trainer's file is worth staging. We add to the small ones ourselves."""
    is_state = layouts.is_training_state(path) and not path.startswith(("scheduler", "scaler", "rng_state"))
    return is_state or layouts.is_weights(path)


def obstacle(trainer: Any, is_forced: bool) -> str | None:
    if not transformers_api.STAGING_IS_TESTED:
        return "no test covers this Transformers"
    if transformers_api.expected_layout(trainer.args) == layouts.UNKNOWN:
        return "no test covers this way of training"
    if trainer.args.push_to_hub:
        return "push_to_hub reads them during the save"
    if is_forced:
        return None
    for holder, method in transformers_api.saving_methods(trainer, models.unwrapped(trainer.model)):
        if _is_replaced(
            holder, method, "transformers", "peft", "ray_ckpt_bridge", *["trl"] * (method == "_save_checkpoint")
        ):
            return f"{type(holder).__name__}.{method} may read them"
    for callback in trainer.callback_handler.callbacks:
        is_its_own = _is_replaced(callback, "on_save", TrainerCallback.__module__, "ray_ckpt_bridge")
        if is_its_own and not transformers_api.logs_no_checkpoints(callback):
            return f"{type(callback).__name__}.on_save may read them"
    return None


def _is_replaced(holder: Any, method: str, *trusted: str) -> bool:
    homes = [base.__module__ for base in type(holder).__mro__ if method in vars(base)]
    return method in vars(holder) or any(
        not f"{home}.".startswith(tuple(f"{name}." for name in trusted)) for home in homes
    )
