"""When attributes change, seen twice in each step. That tells what a look at each save could not.

A reading of a clock lies between the two looks around its assignment. A boolean that means "the hook is installed"
changes between the same two looks as the attribute that takes the hook.
"""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import datetime
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from . import classes, clocks, graph, tables
from .graph import Path

_HOLDERS = 64  # that are watched, those nearest to the roots first
_NUMBERS = (int, float, datetime)


class _Seen(NamedTuple):
    sign: Any  # a number or a boolean itself; of anything else, its type and whether it is empty
    reading: clocks.Reading | None = None
    is_ordinary: bool = False  # it has held a number that no clock gave
    made: frozenset[Any] = frozenset()  # for a boolean: the attributes that got an object when it changed


class AttributeWatcher:
    def __init__(self) -> None:
        self.roots: Mapping[Path, Any] = {}
        self._seen: dict[Path, dict[Any, _Seen]] = {}
        self._time: float | None = None
        self._restored: dict[Path, tuple[Any, clocks.Reading | None]] = {}

    def _holders(self) -> Iterator[tuple[Path, Mapping[Any, Any]]]:
        waiting, known = deque(self.roots.items()), {*map(id, self.roots.values())}
        while waiting:
            path, holder = waiting.popleft()
            if isinstance(holder, dict | list) and len(holder) > tables.LONG:
                continue
            yield path, (children := graph.children_of(holder))
            for key, child in children.items():
                if len(known) < _HOLDERS and _is_a_holder(child) and id(child) not in known:
                    known.add(id(child))
                    waiting.append(((*path, key), child))

    def sample(self, *, is_training: bool = True) -> None:
        """What the set-up and a resume assign all at once says nothing of what belongs together."""
        since, self._time, before, self._seen = self._time, time.monotonic(), self._seen, {}
        readings = {each.sign: each.reading for seen in before.values() for each in seen.values() if each.reading}
        for path, children in self._holders():
            seen, signs = before.get(path, {}), {key: _sign(each) for key, each in children.items()}
            changed = [key for key, sign in signs.items() if key not in seen or seen[key].sign != sign]
            made = {key for key in changed if is_training and signs[key][1] is True and signs[key][0] is not bool}
            now = self._seen[path] = {key: seen[key] for key in signs if key in seen}
            for key in changed:
                value, last = children[key], seen.get(key) or _Seen(None)
                now[key] = last._replace(sign=signs[key], reading=None)
                if type(value) is bool:
                    now[key] = now[key]._replace(made=last.made | made)
                elif type(value) in _NUMBERS and not last.is_ordinary:
                    is_timed = since is not None and (path in before or path[:-1] in before)
                    reading = self._read((*path, key), value, since if is_timed else None)
                    reading = reading or readings.get(signs[key])  # as after `self.before = self.now`
                    is_ordinary = is_training and not reading and _is_no_placeholder(value)
                    now[key] = now[key]._replace(reading=reading, is_ordinary=is_ordinary)

    def _read(self, path: Path, value: Any, since: float | None) -> clocks.Reading | None:
        restored, reading = self._restored.get(path, (None, None))
        if value is restored or (not reading and _is_no_placeholder(restored)):
            return reading
        return clocks.read(graph.name(path), value, since)

    def restored(self, path: Path, value: Any, reading: clocks.Reading | None) -> None:
        """The attempt that saved a number has seen more of it than this one."""
        self._restored[path] = value, reading

    def reading(self, path: Path, value: Any) -> clocks.Reading | None:
        """As a resume should give it: a start is now, a deadline as far off as it was when set, a list as it is."""
        if type(value) not in _NUMBERS:
            return None
        if (seen := self._seen.get(path[:-1], {}).get(path[-1])) and seen.sign == _sign(value):
            found = seen.reading
        elif (found := self._read(path, value, None)) and any(type(key) is int for key in path):
            return clocks.read("deadline", value, since=0) or found
        return found and found._replace(ahead=max(found.ahead, 0.0))

    def may_stand_for(self, flag: Path, key: Any) -> bool:
        """Whether this boolean may mean that its holder's attribute `key` exists."""
        seen = self._seen.get(flag[:-1], {}).get(flag[-1])
        return seen is None or key in seen.made


def _is_no_placeholder(value: Any) -> bool:
    """Such as 0, -1 or infinity, which an attribute may hold until a clock is read."""
    return type(value) in (int, float) and 0 < value < 1e15


def _sign(value: Any) -> tuple[type, Any]:
    kind = type(value)
    if kind is bool or kind in _NUMBERS:
        return kind, value
    return kind, bool(value) if kind in (type(None), str, bytes, list, dict, set, tuple, deque) else True


def _is_a_holder(value: Any) -> bool:
    if type(value) in (dict, SimpleNamespace):
        return True
    return not isinstance(value, torch.nn.Module | type) and classes.belongs(type(value), frozenset())
