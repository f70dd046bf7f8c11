"""Carry other callbacks' state, such as early stopping's patience, across a resume."""

from collections import defaultdict
from typing import Any

from transformers import EarlyStoppingCallback

from ...core.manifest import Manifest
from ...engine.parts import Part, Start, with_state


class Patience(Part):
    """Older releases of the Trainer save no callback's state, so early stopping's goes into the manifest."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def _callbacks(self) -> list[Any]:
        return [each for each in self._trainer.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback)]

    def describe(self, draft: Manifest, name: str) -> Manifest:
        return with_state(draft, {"patience": [each.early_stopping_patience_counter for each in self._callbacks()]})

    def load(self, start: Start) -> None:
        for callback, counter in zip(self._callbacks(), start.manifest.state.get("patience", []), strict=False):
            callback.early_stopping_patience_counter = counter


def restore_in_place(callbacks: list[Any], saved: dict[str, Any]) -> None:
    """Unlike the Trainer's own option, this keeps the user's instances and their order."""
    for name, instances in _stateful(callbacks).items():
        states = saved.get(name, [])
        # With several of one class, the Trainer appends their states to a list at every save.
        latest = states[-len(instances) :] if isinstance(states, list) else [states]
        for callback, state in zip(instances, latest, strict=False):
            arguments = state.get("args", {})
            if arguments != callback.state().get("args", {}) and not isinstance(callback, EarlyStoppingCallback):
                vars(callback).update(vars(type(callback)(**arguments)))
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def admit_newcomers(callbacks: list[Any], saved: dict[str, Any]) -> None:
    """The Trainer's next save fails on a stateful callback that the checkpoint did not know."""
    for name, instances in _stateful(callbacks).items():
        saved.setdefault(name, instances[0].state() if len(instances) == 1 else [])


def _stateful(callbacks: list[Any]) -> dict[str, list[Any]]:
    found = defaultdict(list)
    for callback in callbacks:
        if any(base.__name__ == "ExportableState" for base in type(callback).__mro__):
            found[type(callback).__name__].append(callback)
    return found
