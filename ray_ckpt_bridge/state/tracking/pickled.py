"""Objects that can only be pickled, such as those of an installed package. Only what the user names is."""

import copyreg
import io
import pickle
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from ...core.secrets.pickled_secrets import copy_without_secrets
from ...upstream import serialization_api
from ...upstream.patching import patched

_resolver = SimpleNamespace(find=None)


def reference(path: tuple[Any, ...]) -> Any:
    """Stored pickles name this function."""
    return _resolver.find(path)


def dumps(value: Any, paths: Mapping[int, tuple[Any, ...]]) -> bytes | None:
    """An object within it that is saved elsewhere is stored as its path, which `paths` gives by its id."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, each: Any) -> Any:
            return (reference, (paths[id(each)],)) if id(each) in paths else NotImplemented

    try:
        torch.save(value, file := io.BytesIO(), SimpleNamespace(Pickler=Pickler, __name__="pickle"))
    except Exception:  # whatever its class raises
        return None
    return file.getvalue()


def holds_a_credential(value: Any) -> bool:
    return copy_without_secrets(value) is not value


def loads(
    data: bytes, find: Callable[[tuple[Any, ...]], Any], place: Callable[[str], str], *, weights_only: bool
) -> Any:
    allowing = torch.serialization.safe_globals([reference]) if weights_only else nullcontext()
    with allowing, patched(_resolver, find=find), serialization_api.loading_onto(place):
        return torch.load(io.BytesIO(data), weights_only=weights_only)


def into(live: Any, loaded: Any) -> Any:
    """`live` with the state of `loaded`, if pickle builds such an object from its attributes alone."""
    if type(live) is not type(loaded) or not hasattr(loaded, "__dict__") or callable(loaded):
        return loaded
    reduced = loaded.__reduce_ex__(2)
    if reduced[:2] != (copyreg.__newobj__, (type(live),)) or any(reduced[3:]):  # type: ignore[attr-defined]
        return loaded
    if hasattr(live, "__setstate__"):
        live.__setstate__(reduced[2])
    elif isinstance(reduced[2], dict):
        vars(live).update(reduced[2])
    else:
        return loaded
    return live


def has_its_own_way(kind: type) -> bool:
    """Whether the class says how it is pickled, which may leave out what cannot be."""
    methods = ("__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
    return any(getattr(kind, name, None) is not getattr(object, name, None) for name in methods)
