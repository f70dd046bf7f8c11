"""Who may read a checkpoint's folder as soon as the Trainer has saved. For them, it must be written at once."""

from typing import Any

from transformers import TrainerCallback

from ..core import layouts
from ..engine.options import ASK_FOR_SNAPSHOTS
from ..state import models
from . import transformers_api


def is_large(path: str) -> bool:
    """Whether the Trainer's file is worth staging. We add to the small ones ourselves."""
    is_state = layouts.is_training_state(path) and not path.startswith(("scheduler", "scaler", "rng_state"))
    return is_state or layouts.is_weights(path)


def obstacle(trainer: Any, is_forced: bool) -> str | None:
    if untested := _untested(trainer):
        return untested
    if trainer.args.push_to_hub:
        return "push_to_hub reads them during the save"
    readers = (each for each in _with_on_save(trainer) if not transformers_api.logs_no_checkpoints(each))
    reader = _own_method(trainer) or next((f"{type(each).__name__}.on_save" for each in readers), None)
    return f"{reader} may read them" if reader and not is_forced else None


def snapshot_obstacle(trainer: Any, is_asked: bool, is_forced: bool) -> str | None:
    """A snapshot calls the Trainer's saving methods, and no `on_save`."""
    if getattr(trainer.args, "save_only_model", False):
        return "save_only_model=True stores too little to resume from"
    if (method := _own_method(trainer)) and not (is_asked and is_forced):
        return f'each would call {method}. To allow that, pass staged="always" and a duration as snapshot_every'
    for each in () if is_asked else _with_on_save(trainer):
        if not type(each).__module__.startswith("transformers."):
            return f"they would lack what {type(each).__name__}.on_save may add. {ASK_FOR_SNAPSHOTS}"
    return _untested(trainer)


def _untested(trainer: Any) -> str | None:
    if not transformers_api.STAGING_IS_TESTED:
        return "no test covers this Transformers"
    if transformers_api.expected_layout(trainer.args) == layouts.UNKNOWN:
        return "no test covers this way of training"
    return None


def _own_method(trainer: Any) -> str | None:
    for holder, method in transformers_api.saving_methods(trainer, models.unwrapped(trainer.model)):
        if _is_replaced(
            holder, method, "transformers", "peft", "ray_ckpt_bridge", *["trl"] * (method == "_save_checkpoint")
        ):
            return f"{type(holder).__name__}.{method}"
    return None


def _with_on_save(trainer: Any) -> list[Any]:
    callbacks = trainer.callback_handler.callbacks
    return [each for each in callbacks if _is_replaced(each, "on_save", TrainerCallback.__module__, "ray_ckpt_bridge")]


def _is_replaced(holder: Any, method: str, *trusted: str) -> bool:
    homes = [base.__module__ for base in type(holder).__mro__ if method in vars(base)]
    return method in vars(holder) or any(
        not f"{home}.".startswith(tuple(f"{name}." for name in trusted)) for home in homes
    )
