"""Refuse state that pickles, but that a resume could not load. No tensor is read or copied."""

import io
import pickle
from collections import OrderedDict
from typing import Any

import torch

from ..core.errors import ConfigurationError
from ..upstream import serialization_api


class _Pickler(pickle.Pickler):
    tensors: list[torch.Tensor]

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        self.tensors.append(value)
        return len(self.tensors) - 1


class _Unpickler(pickle.Unpickler):
    tensors: list[torch.Tensor]

    def persistent_load(self, index: int) -> torch.Tensor:
        return self.tensors[index]


def require(state: Any, what: str) -> None:
    """Runs the `__setstate__` of the state's classes, as a resume would."""
    data, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(data, protocol=5, buffer_callback=buffers.append)
    pickler.tensors = []
    try:
        pickler.dump(state)
    except Exception:  # the save itself reports this error, unless it leaves that object out
        return
    unpickler = _Unpickler(io.BytesIO(data.getvalue()), buffers=buffers)
    unpickler.tensors = pickler.tensors
    try:
        unpickler.load()
    except Exception as error:
        raise ConfigurationError(
            f"This step was not stored, as a resume could not load {what} ({type(error).__name__}: {error}). Keep that "
            "object out of the state, or give its class a __reduce__ that builds it again."
        ) from error


def require_weights_only(state: Any, what: str) -> None:
    torch.save(_without_tensors(state), file := io.BytesIO())
    try:
        torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ConfigurationError(
            f"This step was not stored, as weights_only=True could not load {what}: "
            f"{serialization_api.why_refused(error)}. Allow its classes with torch.serialization.add_safe_globals, or "
            "leave weights_only out."
        ) from error


def _without_tensors(value: Any) -> Any:
    if type(value) in (dict, OrderedDict):
        return {key: _without_tensors(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return [*map(_without_tensors, value)]
    return None if isinstance(value, torch.Tensor) else value
