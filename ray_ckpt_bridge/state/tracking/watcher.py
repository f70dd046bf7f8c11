"""Samples attributes twice in each step, to learn what comparing them at a save could not tell.

A timestamp lies between the times of the two samples around its assignment. A boolean that means "the hook is
installed" changes between the same two samples as the attribute that gets the hook.
"""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import datetime
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from .. import classes
from . import clocks, graph, paths, plain_data
from .paths import Path

_MAX_HOLDERS = 64  # that are watched, those nearest to the roots first
_NUMBERS = (int, float, datetime)


class _Sample(NamedTuple):
    summary: Any  # a number or a boolean itself; of anything else, its type and whether it is empty
    timestamp: clocks.Timestamp | None = None
    is_ordinary: bool = False  # it has held a number that no clock gave
    created: frozenset[Any] = frozenset()  # for a boolean: the attributes that got an object when it changed


class AttributeWatcher:
    def __init__(self) -> None:
        self.roots: Mapping[Path, Any] = {}
        self._samples: dict[Path, dict[Any, _Sample]] = {}
        self._time: float | None = None
        self._restored: dict[Path, tuple[Any, clocks.Timestamp | None]] = {}

    def _holders(self) -> Iterator[tuple[Path, Mapping[Any, Any]]]:
        waiting, known = deque(self.roots.items()), {*map(id, self.roots.values())}
        while waiting:
            path, holder = waiting.popleft()
            if isinstance(holder, dict | list) and len(holder) > plain_data.LONG:
                continue
            yield path, (children := graph.children_of(holder))
            for key, child in children.items():
                if len(known) < _MAX_HOLDERS and _is_a_holder(child) and id(child) not in known:
                    known.add(id(child))
                    waiting.append(((*path, key), child))

    def sample(self, *, is_training: bool = True) -> None:
        """The set-up and a resume assign many attributes at once, so only `is_training` links booleans to objects."""
        since, self._time, before, self._samples = self._time, time.monotonic(), self._samples, {}
        timestamps = {
            each.summary: each.timestamp for seen in before.values() for each in seen.values() if each.timestamp
        }
        for path, children in self._holders():
            seen, summaries = before.get(path, {}), {key: _summary(each) for key, each in children.items()}
            changed = [key for key, summary in summaries.items() if key not in seen or seen[key].summary != summary]
            created = {
                key for key in changed if is_training and summaries[key][1] is True and summaries[key][0] is not bool
            }
            now = self._samples[path] = {key: seen[key] for key in summaries if key in seen}
            for key in changed:
                value, last = children[key], seen.get(key) or _Sample(None)
                now[key] = last._replace(summary=summaries[key], timestamp=None)
                if type(value) is bool:
                    now[key] = now[key]._replace(created=last.created | created)
                elif type(value) in _NUMBERS and not last.is_ordinary:
                    is_timed = since is not None and (path in before or path[:-1] in before)
                    timestamp = self._detect((*path, key), value, since if is_timed else None)
                    timestamp = timestamp or timestamps.get(summaries[key])  # as after `self.before = self.now`
                    is_ordinary = is_training and not timestamp and _is_no_placeholder(value)
                    now[key] = now[key]._replace(timestamp=timestamp, is_ordinary=is_ordinary)

    def _detect(self, path: Path, value: Any, since: float | None) -> clocks.Timestamp | None:
        restored, timestamp = self._restored.get(path, (None, None))
        if value is restored or (not timestamp and _is_no_placeholder(restored)):
            return timestamp
        return clocks.detect(paths.name(path), value, since)

    def restored(self, path: Path, value: Any, timestamp: clocks.Timestamp | None) -> None:
        """Keep the verdict of the attempt that saved this number, which had sampled it for longer."""
        self._restored[path] = value, timestamp

    def timestamp(self, path: Path, value: Any) -> clocks.Timestamp | None:
        """As a resume should restore it: a start is now, a deadline as far off as when set, a list as it is."""
        if type(value) not in _NUMBERS:
            return None
        if (seen := self._samples.get(path[:-1], {}).get(path[-1])) and seen.summary == _summary(value):
            found = seen.timestamp
        elif (found := self._detect(path, value, None)) and any(type(key) is int for key in path):
            return clocks.detect("deadline", value, since=0) or found
        return found and found._replace(ahead=max(found.ahead, 0.0))

    def may_mean_created(self, flag: Path, key: Any) -> bool:
        """Whether the boolean at `flag` may mean that its holder's attribute `key` has been created."""
        seen = self._samples.get(flag[:-1], {}).get(flag[-1])
        return seen is None or key in seen.created


def _is_no_placeholder(value: Any) -> bool:
    """Placeholders are values such as 0, -1 or infinity, which an attribute may hold until a clock is read."""
    return type(value) in (int, float) and 0 < value < 1e15


def _summary(value: Any) -> tuple[type, Any]:
    kind = type(value)
    if kind is bool or kind in _NUMBERS:
        return kind, value
    return kind, bool(value) if kind in (type(None), str, bytes, list, dict, set, tuple, deque) else True


def _is_a_holder(value: Any) -> bool:
    if type(value) in (dict, SimpleNamespace):
        return True
    return not isinstance(value, torch.nn.Module | type) and classes.is_walked(type(value), frozenset())
