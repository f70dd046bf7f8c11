"""Load an optimizer's state as it was saved, whatever classes and dtypes it holds."""

import pickle
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy
import torch

from ..upstream import serialization_api, torch_api
from . import classes

_NUMBERS = [numpy.dtype(code) for code in "?bhilBHILefd"]
_TORCH_LOAD = torch.optim.Optimizer.load_state_dict
_NUMPY = [numpy.float64().__reduce__()[0], numpy.zeros(1).__reduce__()[0], numpy.ndarray, numpy.dtype]


def layers(optimizer: Any) -> list[Any]:
    """An optimizer or scheduler, and those that it wraps."""
    inner = getattr(optimizer, "optimizer", None)
    return [] if optimizer is None else [optimizer, *layers(inner)]


def group_sizes(optimizer: Any) -> list[int] | None:
    """torch's `load_state_dict` requires these to be as saved. None for an optimizer that overrides that method."""
    if getattr(type(inner := torch_api.innermost(optimizer)), "load_state_dict", None) is not _TORCH_LOAD:
        return None
    return [len(group["params"]) for group in inner.param_groups]


@contextmanager
def keeping_dtypes(optimizer: Any) -> Iterator[None]:
    """`load_state_dict` casts each tensor to its weight's dtype, though Adafactor keeps fp32 for 16-bit weights."""
    inner = torch_api.innermost(optimizer)
    if not hasattr(inner, "register_load_state_dict_pre_hook"):
        yield
        return
    given: dict[str, Any] = {}

    def undo(loaded: Any) -> None:
        for group, saved in zip(loaded.param_groups, given["param_groups"], strict=True):
            for weight, index in zip(group["params"], saved["params"], strict=True):
                if isinstance(state := given["state"].get(index), dict):
                    torch_api.undo_casts(loaded.state[weight], state)

    with (
        inner.register_load_state_dict_pre_hook(lambda _, state: given.update(state)),
        inner.register_load_state_dict_post_hook(undo, prepend=True),
    ):
        yield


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
