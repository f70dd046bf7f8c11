"""The generators that some objects can draw from: the global ones, and those that hang on the objects."""

import logging
from collections import deque
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from . import generators

_MOST_OBJECTS, _LONGEST = 2000, 64  # a longer list or dict is data


class Draws:
    def __init__(self, **roots: Any) -> None:
        self._roots = roots
        self._slots: dict[str, tuple[dict[Any, Any], Any]] = {}
        self.find()

    def find(self) -> None:
        """Look again, as some generators are made on first use."""
        self._slots = {
            f"{path}/{key}": (members, key)
            for path, (_, members) in _walk(self._roots).items()
            for key, value in list(members.items())
            if generators.is_one(value)
        }

    def states(self) -> dict[str, Any]:
        """Quick enough for every batch."""
        own = {path: members.get(key) for path, (members, key) in self._slots.items()}
        found = generators.global_generators() | {path: each for path, each in own.items() if generators.is_one(each)}
        return {path: generators.state(each) for path, each in found.items()}

    def put_back(self, states: dict[str, Any]) -> None:
        holders = _walk(self._roots)
        for path, state in states.items():
            within, _, name = path.rpartition("/")
            holder, members = holders.get(within, (None, {}))
            if hasattr(holder, "create_rng") and members.get("seed") is not None:
                holder.create_rng()  # Transformers' collators would replace one that they did not make
            if members is getattr(holder, "__dict__", None) and members.get(name) is None:
                members[name] = generators.fit_for(state)
        self.find()
        found = generators.global_generators() | {path: members[key] for path, (members, key) in self._slots.items()}
        for path in found.keys() & states.keys():
            generators.set_state(found[path], states[path])


def _walk(roots: dict[str, Any]) -> dict[str, tuple[Any, dict[Any, Any]]]:
    """The nearest objects, each with its members, by their paths."""
    found: dict[str, tuple[Any, dict[Any, Any]]] = {}
    waiting, seen = deque([(".", roots)]), set()
    while waiting and len(found) < _MOST_OBJECTS:
        path, holder = waiting.popleft()
        if id(holder) not in seen and (members := _members(holder)) is not None:
            seen.add(id(holder))
            found[path] = holder, members
            waiting += [(f"{path}/{key}", value) for key, value in list(members.items())]
    return found


def _members(holder: Any) -> dict[Any, Any] | None:
    if isinstance(holder, ModuleType | type | logging.Logger) or generators.is_one(holder):
        return None
    if isinstance(holder, dict | list | tuple):
        if len(holder) > _LONGEST:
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
    """What it closes over, and the generators that it names in its module."""
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    found: dict[str, Any] = {name: value for name, value in named.items() if generators.is_one(value)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet bound
            found[name] = cell.cell_contents
    return found
