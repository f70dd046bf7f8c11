"""When to ask the Trainer for a save, beyond its own schedule, and when one of its saves must wait a moment."""

from typing import Any

from . import transformers_api


class Schedule:
    """Every rank holds the same state here, so every rank asks for the same saves."""

    def __init__(self, *, prepared: bool) -> None:
        self._prepared = prepared
        self._owed = False
        self._ended_at: int | None = None  # the step of a save that knew that training was over

    def step_ended(self, args: Any, state: Any, control: Any, *, wanted: bool) -> None:
        self._owed |= wanted
        if not is_between_epochs(state) and not is_over(state, control):
            control.should_save |= self._owed
        elif self._prepared and control.should_save and transformers_api.eval_strategy(args) == "epoch":
            # A resume from here would start the next epoch, and miss the evaluation that ends this one.
            self._owed, control.should_save = True, False

    def epoch_ended(self, args: Any, state: Any, control: Any) -> None:
        control.should_save |= self._owed
        self.mark_the_end(args, state, control)

    def mark_the_end(self, args: Any, state: Any, control: Any) -> None:
        """Have the last step saved, so that a resubmitted job finds that there is nothing left to do."""
        scheduled = transformers_api.save_strategy(args) in ("steps", "epoch")
        if self._prepared and scheduled and is_over(state, control) and self._ended_at != state.global_step:
            control.should_save = True

    def saved(self, state: Any, control: Any) -> None:
        self._owed = False
        self._ended_at = state.global_step if is_over(state, control) else None


def is_over(state: Any, control: Any) -> bool:
    return bool(control.should_training_stop) or state.global_step >= state.max_steps


def is_between_epochs(state: Any) -> bool:
    return float(state.epoch or 0).is_integer()
