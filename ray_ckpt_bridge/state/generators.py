"""Random generators of Python, NumPy and torch: finding them, and getting and setting their states."""

import json
import logging
import random
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch.utils.data import BatchSampler, Sampler, SequentialSampler

TYPES = (torch.Generator, random.Random, numpy.random.RandomState, numpy.random.Generator)
GLOBAL = {"python": random, "numpy": numpy.random, "torch": torch.default_generator}
_MAX_OBJECTS, _MAX_LENGTH = 2000, 64  # limits of the search; a longer list or dict is taken for data

States = dict[str, Any]  # by the name of each generator


def is_generator(value: Any) -> bool:
    return isinstance(value, TYPES) and not isinstance(value, random.SystemRandom)


def to_json(value: Any) -> str:
    """Encode anything that holds `States`, whose arrays become lists, or hex if they hold bytes as torch's do."""
    return json.dumps(value, default=lambda array: array.tobytes().hex() if array.dtype == "uint8" else array.tolist())


def dump_states(generators: dict[str, Any]) -> str:
    """Checkpoints hold this text and a resume compares it, so its form must stay as it is."""
    return json.dumps({name: _get_state(each) for name, each in generators.items()}, default=lambda each: each.tolist())


def load_states(generators: dict[str, Any], text: str) -> None:
    _set_states(generators, json.loads(text))


def _get_state(generator: Any) -> Any:
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def _set_states(generators: dict[str, Any], states: States) -> None:
    for name, state in states.items():
        generator = generators.get(name)
        if isinstance(generator, numpy.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, torch.Generator):
            data = list(bytes.fromhex(state)) if isinstance(state, str) else state
            generator.set_state(torch.tensor(data, dtype=torch.uint8, device="cpu"))
        elif hasattr(generator, "setstate"):
            generators[name].setstate((state[0], tuple(state[1]), state[2]))
        elif generator is not None:
            generator.set_state(state)


def _new_generator_for(state: Any) -> Any:
    if not isinstance(state, dict):
        return random.Random() if len(state) == 3 else torch.Generator()
    bits = getattr(numpy.random, state["bit_generator"])()
    return numpy.random.RandomState(bits) if "has_gauss" in state else numpy.random.Generator(bits)


def among_attributes(*holders: Any) -> dict[str, Any]:
    return {
        f"{type(holder).__name__}.{name}": value
        for holder in holders
        for name, value in getattr(holder, "__dict__", {}).items()
        if is_generator(value)
    }


def loader_and_samplers(loader: Any) -> Iterator[Any]:
    yield loader
    for attribute in ("base_dataloader", "batch_sampler", "sampler"):
        if (inner := getattr(loader, "__dict__", {}).get(attribute)) is not None:
            yield from loader_and_samplers(inner)


def counting_epochs(loader: Any) -> list[Any]:
    return [part for part in loader_and_samplers(loader) if hasattr(part, "set_epoch") and hasattr(part, "epoch")]


def of_samplers(loader: Any) -> dict[str, Any]:
    return among_attributes(*loader_and_samplers(loader))


def shuffles_by_history(loader: Any) -> bool:
    """Whether the order of an epoch may depend on the random numbers that were drawn before the epoch."""
    samplers = [each for each in loader_and_samplers(loader) if isinstance(each, Sampler) and hasattr(each, "__len__")]
    return any(
        not isinstance(each, SequentialSampler | BatchSampler) and not hasattr(each, "set_epoch") for each in samplers
    )


class HostGenerators:
    """The global generators and those that are reachable from `roots`, which are named by their paths."""

    def __init__(self, **roots: Any) -> None:
        self._roots = roots
        self.search()

    def search(self) -> None:
        """Call it again from time to time, as some generators are created on first use."""
        self._slots = {
            f"{path}/{key}": (members, key)
            for path, (_, members) in _reachable(self._roots).items()
            for key, value in list(members.items())
            if is_generator(value)
        }

    def _current(self) -> dict[str, Any]:
        found = {path: members.get(key) for path, (members, key) in self._slots.items()}
        return GLOBAL | {path: each for path, each in found.items() if is_generator(each)}

    def states(self) -> States:
        """Quick enough to call for every batch."""
        return {path: _get_state(each) for path, each in self._current().items()}

    def among(self, states: States, ids: Collection[int]) -> States:
        """Those of the generators that have one of these ids, or lie within an object that has."""
        holders, current = _reachable(self._roots), self._current()
        roots = tuple(f"{path}/" for path, (holder, _) in holders.items() if id(holder) in ids)
        return {path: each for path, each in states.items() if id(current.get(path)) in ids or path.startswith(roots)}

    def restore(self, states: States) -> None:
        """Also creates the generators that their holders have not created yet in this process."""
        holders = _reachable(self._roots)
        for path, state in states.items():
            parent, _, name = path.rpartition("/")
            holder, members = holders.get(parent, (None, {}))
            if hasattr(holder, "create_rng") and members.get("seed") is not None:
                holder.create_rng()  # Transformers' collators would replace a generator that they did not create
            if members is getattr(holder, "__dict__", None) and members.get(name) is None:
                members[name] = _new_generator_for(state)
        self.search()
        _set_states(self._current(), states)


def objects_near(roots: dict[str, Any]) -> dict[int, Any]:
    """By their ids."""
    return {id(each): each for _, members in _reachable(roots).values() for each in members.values()}


def _reachable(roots: dict[str, Any]) -> dict[str, tuple[Any, dict[Any, Any]]]:
    """The objects nearest to the roots, each with its members, by their paths."""
    found: dict[str, tuple[Any, dict[Any, Any]]] = {}
    waiting, seen = deque([(".", roots)]), set()
    while waiting and len(found) < _MAX_OBJECTS:
        path, holder = waiting.popleft()
        if id(holder) not in seen and (members := _members(holder)) is not None:
            seen.add(id(holder))
            found[path] = holder, members
            waiting += [(f"{path}/{key}", value) for key, value in list(members.items())]
    return found


def _members(holder: Any) -> dict[Any, Any] | None:
    if isinstance(holder, ModuleType | type | logging.Logger) or is_generator(holder):
        return None
    if isinstance(holder, dict | list | tuple):
        if len(holder) > _MAX_LENGTH:
            return None
        return holder if isinstance(holder, dict) else dict(enumerate(holder))
    if isinstance(holder, partial):
        return {"function": holder.func, "args": holder.args, "keywords": holder.keywords}
    if isinstance(holder, MethodType):
        return {"self": holder.__self__}
    if isinstance(holder, FunctionType):
        return _variables(holder)
    members = getattr(holder, "__dict__", None)
    return members if isinstance(members, dict) and members else None


def _variables(function: FunctionType) -> dict[str, Any]:
    """The variables of the function's closure, and the generators among the globals that it names."""
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    found: dict[str, Any] = {name: value for name, value in named.items() if is_generator(value)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet bound
            found[name] = cell.cell_contents
    return found
