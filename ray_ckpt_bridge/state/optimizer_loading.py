"""Load an optimizer's state as it was saved, whatever classes and dtypes it holds."""

import pickle
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy
import torch

from ..upstream import serialization_api, torch_api
from . import classes

_NUMBERS = [numpy.dtype(code) for code in "?bhilBHILefd"]
_NUMPY = [numpy.float64().__reduce__()[0], numpy.zeros(1).__reduce__()[0], numpy.ndarray, numpy.dtype]


def layers(optimizer: Any) -> list[Any]:
    """An optimizer or scheduler, and those that it wraps."""
    inner = getattr(optimizer, "optimizer", None)
    return [] if optimizer is None else [optimizer, *layers(inner)]


class Groups:
    """Which weights each group of an optimizer holds. Loading the optimizer's state then gives their settings."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> list[list[Any]]:
        return [list(group["params"]) for group in self._optimizer.param_groups]

    def load_state_dict(self, weights: list[list[Any]]) -> None:
        groups = self._optimizer.param_groups
        del groups[len(weights) :]
        for group, own in zip(groups, weights, strict=False):
            group["params"] = list(own)
        for own in weights[len(groups) :]:
            self._optimizer.add_param_group({"params": list(own)})


@contextmanager
def in_place(optimizer: Any) -> Iterator[None]:
    """Around a load, which would replace the groups and the state that wrappers and the user's code refer to.

    It would also cast each tensor to its weight's dtype, though Adafactor keeps fp32 for 16-bit weights.
    """
    inner = torch_api.innermost(optimizer)
    if not hasattr(inner, "register_load_state_dict_pre_hook") or "state" not in vars(inner):
        yield
        return
    given: dict[str, Any] = {}

    def note(_: Any, saved: dict[str, Any]) -> None:
        given.update(saved, live=(inner.param_groups, inner.state))

    def undo(_: Any) -> None:
        groups, state = given["live"]
        for group, loaded, saved in zip(groups, inner.param_groups, given["param_groups"], strict=True):
            _refill(group, loaded)
            for weight, index in zip(group["params"], saved["params"], strict=True):
                if isinstance(own := given["state"].get(index), dict):
                    torch_api.undo_casts(inner.state[weight], own)
        inner.param_groups, inner.state = groups, _refill(state, inner.state)

    with ExitStack() as hooks:
        with suppress(AttributeError):  # a wrapper that never called torch's constructor
            hooks.enter_context(inner.register_load_state_dict_pre_hook(note))
            hooks.enter_context(inner.register_load_state_dict_post_hook(undo, prepend=True))
        yield


def _refill(live: dict[Any, Any], loaded: dict[Any, Any]) -> dict[Any, Any]:
    items = dict(loaded)
    live.clear()
    live.update(items)
    return live


def allowing_classes(files: Iterable[Path], owners: Iterable[Any]) -> AbstractContextManager[Any]:
    """For this block only, let `weights_only` read NumPy's numbers and the classes of the owners' packages."""
    if not hasattr(torch.serialization, "get_unsafe_globals_in_checkpoint"):
        return nullcontext()
    names = {name for file in files for name in _unsafe_globals(file)}
    kinds = [base for owner in owners for each in layers(owner) for base in type(each).__mro__]
    packages = {classes.package(kind) for kind in kinds if not classes.is_framework(kind)} - sys.stdlib_module_names
    allowed: list[Any] = []
    for module, _, name in (name.rpartition(".") for name in names):
        found = getattr(sys.modules.get(module), name, None)  # a stored file must not cause an import
        if any(found is each for each in _NUMPY):
            allowed += [found, *map(type, _NUMBERS)]
        elif isinstance(found, type) and classes.package(found) in packages:
            allowed.append(found)
    already = torch.serialization.get_safe_globals()  # leaving the block would remove the user's own entries too
    return torch.serialization.safe_globals([each for each in allowed if each not in already])


def _unsafe_globals(file: Path) -> list[str]:
    try:
        return torch.serialization.get_unsafe_globals_in_checkpoint(file)
    except (ValueError, RuntimeError, pickle.UnpicklingError):  # another format, which its reader will judge
        return []


def why_unreadable(file: Path, owners: Iterable[Any] = ()) -> str | None:
    """What `torch.load(weights_only=True)` would fail on under `allowing_classes`. No tensor's bytes are read.

    Without `owners`, nothing more is allowed than torch and the user allow.
    """
    if not (hasattr(torch.serialization, "get_unsafe_globals_in_checkpoint") and zipfile.is_zipfile(file)):
        return None
    with allowing_classes([file], owners) if owners else nullcontext():
        try:
            serialization_api.load_safely(file)
        except pickle.UnpicklingError as error:
            cause = re.split(r"WeightsUnpickler error:\s*", str(error))[-1].splitlines()[0]
            return ", ".join(sorted(_unsafe_globals(file))) or cause
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:  # from a class's own code
            return f"{type(error).__name__}: {error}"
        except RuntimeError:  # the file could not be mapped, as when it is larger than the node's memory
            return ", ".join(sorted(_unsafe_globals(file))) or None
    return None
