"""What Lightning's own callbacks get wrong in a resume. tests/lightning/test_callbacks.py resumes each of them."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from .lightning_api import pl


def _of_kind(trainer: Any, kind: type) -> list[Any]:
    return [each for each in trainer.callbacks if isinstance(each, kind)]


def unsaved_objects(trainer: Any) -> dict[str, Any]:
    """Those whose `state_dict` is empty."""
    found = _of_kind(trainer, pl.callbacks.SpikeDetection)
    return {f"SpikeDetection {index}": each.running_mean for index, each in enumerate(found)}


def loading(trainer: Any) -> ExitStack:
    """`SpikeDetection` loads into an attribute that it lacks."""
    undo = ExitStack()
    for each in _of_kind(trainer, pl.callbacks.SpikeDetection):
        if not hasattr(each, "running"):
            each.running = each.running_mean
            undo.callback(partial(delattr, each, "running"))
    return undo


def _tickets(trainer: Any) -> Iterator[tuple[Any, Any]]:
    """The first values that `ModelPruning` resets the weights to, each with its weight."""
    for callback in _of_kind(trainer, pl.callbacks.ModelPruning):
        for layer in (callback._original_layers or {}).values():
            for index, name in layer["names"]:
                module = callback._parameters_to_prune[index][0]
                yield getattr(layer["data"], name), getattr(module, f"{name}_orig", getattr(module, name))


def shared_tickets(trainer: Any) -> list[bool]:
    """On one device a reset shares their memory, so that training changes the first values too."""
    return [first.data_ptr() == weight.data_ptr() for first, weight in _tickets(trainer)]


def share_tickets(trainer: Any, saved: list[bool]) -> None:
    for (first, weight), is_shared in zip(_tickets(trainer), saved, strict=False):
        if is_shared:
            first.data = weight.data
