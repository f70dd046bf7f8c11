"""The objects that the user names in `state`: which can be named, and the state of one that has `state_dict`."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, Dataset

from ..core.errors import ConfigurationError
from ..upstream import dataloader_api, deepspeed_api, torch_api
from . import classes, generators

Keys = tuple[Any, ...]  # a name in `state`, and then the keys, indexes or attributes that lead into that object
_PLAIN = (str, bytes, int, float, complex, type(None))


def has_state_dict(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def checked(state: Any, *, takes_loaders: bool = False) -> dict[str, Any]:
    """The argument `state`."""
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise ConfigurationError(f"state={state!r:.100} is not a dict of names. Pass one, such as {{'ema': ema}}.")
    for name, value in state.items():
        if not (_is_restored_in_place(value) or (takes_loaders and is_loader(value))):
            remedy = "Put plain values in a dict, and give any other class state_dict and load_state_dict."
            raise ConfigurationError(
                f"state[{name!r}] is a {type(value).__name__}, which cannot be restored in place. "
                + ("The loader that is trained on needs no name." if is_loader(value) else remedy)
            )
    return dict(state)


def _is_restored_in_place(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(isinstance(each, _PLAIN) or _is_restored_in_place(each) for each in value) and any(
            map(_is_restored_in_place, value)
        )
    is_holder = isinstance(value, torch.Tensor | numpy.ndarray | set) or _members(value) is not None
    return is_holder or has_state_dict(value) or generators.is_generator(value)


def is_loader(value: Any) -> bool:
    is_a_librarys = classes.package(type(value)) in ("deepspeed", "ray") and isinstance(value, Iterable)
    return isinstance(value, DataLoader) or is_a_librarys


def refuse_what_deepspeed_trains(found: Mapping[Keys, Any], remedy: str) -> None:
    taken = deepspeed_api.trained_through_copies() if found else set()
    for keys, value in found.items():
        is_taken = any(id(each) in taken or deepspeed_api.is_partitioned(each) for each in trained_parts(value))
        if is_taken or deepspeed_api.is_engine_or_optimizer(value):
            raise ConfigurationError(
                f"{expression(keys)} belongs to a DeepSpeed engine, which trains copies that its state_dict does not "
                f"hold. {remedy}"
            )


def within(state: Mapping[str, Any]) -> dict[Keys, Any]:
    """The named objects, and those in their containers and plain objects at any depth. Each comes once."""
    waiting: list[tuple[Keys, Any]] = [((name,), state[name]) for name in sorted(state)]
    found, seen = {}, set()
    for keys, value in waiting:
        if id(value) not in seen:
            seen.add(id(value))
            if (members := _members(value)) is None:
                found[keys] = value
            else:
                waiting += [((*keys, key), each) for key, each in members if not isinstance(each, _PLAIN)]
    return found


def numbers_within(holder: Any, depth: int = 3) -> Iterator[tuple[Any, int]]:
    """The whole numbers in it and in its containers, each with its key. Long containers are passed over."""
    for key, each in islice(_members(holder) or _state_of_a_counter(holder), 64):
        if type(each) is int:
            yield key, each
        elif depth:
            yield from numbers_within(each, depth - 1)


def _state_of_a_counter(value: Any) -> Iterator[tuple[Any, Any]]:
    is_the_users = classes.is_walked(type(value), frozenset()) and not isinstance(value, torch.nn.Module | Dataset)
    return iter(getattr(value, "__dict__", {}).items() if is_the_users else ())


def leaves(state: dict[Any, Any]) -> Iterable[Any]:
    return within({"": state}).values()


def _members(value: Any) -> Iterator[tuple[Any, Any]] | None:
    if has_state_dict(value) or callable(value) or isinstance(value, DataLoader | Dataset):
        return None
    if isinstance(value, dict):
        return iter(value.items())
    if isinstance(value, list | tuple) or type(value).__name__ == "deque":
        return enumerate(value)
    is_plain = classes.is_walked(type(value), frozenset()) or type(value).__name__ in ("Namespace", "SimpleNamespace")
    return iter(vars(value).items()) if is_plain and hasattr(value, "__dict__") else None


def expression(keys: Keys) -> str:
    return "state" + "".join(f"[{key!r}]" for key in keys)


def trained_parts(value: Any) -> Iterable[Any]:
    """A module's weights, the optimizer within a wrapper, or else the object itself."""
    if isinstance(value, torch.nn.Module):
        return value.parameters()
    return [torch_api.innermost(value) if has_state_dict(value) and hasattr(value, "param_groups") else value]


def state_of(value: Any) -> Any:
    """Of a generator, or of an object with `state_dict`."""
    if isinstance(value, DataLoader):
        position = value.state_dict()  # first, as it may start an iterator
        epochs = [sampler.epoch for sampler in generators.counting_epochs(value)]
        states = generators.dump_states(generators.of_samplers(value))
        return {"position": position, "epochs": epochs, "generators": states}
    return value.state_dict() if has_state_dict(value) else generators.dump_states({"": value})


def load_into(value: Any, state: Any) -> None:
    if isinstance(value, DataLoader):
        for sampler, epoch in zip(generators.counting_epochs(value), state["epochs"], strict=False):
            sampler.set_epoch(epoch)
        dataloader_api.resume_loader(value, state["position"], list(generators.loader_and_samplers(value)))
        generators.load_states(generators.of_samplers(value), state["generators"])
    elif has_state_dict(value):
        value.load_state_dict(state)
    else:
        generators.load_states({"": value}, state)
