"""Put a record back into the objects of a new process. Whatever exists there keeps its identity."""

import copy
import enum
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any

import numpy
import torch

from ...upstream import fsdp_api
from .. import generators, objects, optimizer_loading
from . import arrays, classes, clocks, graph, tables, values
from .changes import CLOCK, Entries, Nodes
from .graph import (
    ALIAS,
    ARRAY,
    CONTAINER,
    MEMBER,
    OBJECT,
    OPAQUE,
    PLAIN,
    ROW,
    STATEFUL,
    TABLE,
    TENSOR,
    VIEW,
    WEIGHT,
    Path,
)

_ABSENT: Any = object()
_COMMON = {classes.name_of(kind): kind for kind in (*classes.FACTORIES.values(), tuple, *generators.TYPES)}


class Unfit(Exception):
    """The job has no place for something that was saved."""


class Restorer:
    def __init__(self, nodes: Nodes, entries: Entries, read: Callable[[Path, Any], torch.Tensor], device: Any) -> None:
        """`read` gives the saved tensor of a path, and is told of the live one."""
        self._nodes, self._entries, self._read, self._device = nodes, entries, read, device
        self.done: dict[Path, Any] = {}
        self._tables: list[Any] = []  # all that were packed, once one is needed
        self._ways: dict[Path, dict[Any, None]] = defaultdict(dict)  # the keys that lead to an entry
        for path in entries:
            for end in range(len(path)):
                self._ways[path[:end]][path[end]] = None
        self.unfit: list[str] = []

    def run(self) -> None:
        for key in self._ways[()]:
            if (key,) in self._nodes:
                self._child((key,), self._nodes[(key,)].value)
            else:
                self.unfit.append(str(key))

    def _child(self, path: Path, now: Any) -> Any:
        if path in self.done:
            return self.done[path]
        try:
            done = self.done[path] = self._put(path, now)
        except Unfit:
            if now is _ABSENT and path[:-1] not in self._nodes:
                raise
            self.unfit.append(graph.text(path))
            return now
        return done

    def _put(self, path: Path, now: Any) -> Any:
        entry, node = self._entries.get(path), self._nodes.get(path)
        if entry is None:
            if path not in self._ways:
                return now
            if node is None or node.keys is None:
                raise Unfit
            return self._fill(path, now, node.keys if node.kind == CONTAINER else None)
        kind = entry["kind"]
        if kind == CLOCK:
            return clocks.anew(entry, now)
        if kind == OPAQUE:
            return None if now is _ABSENT else now
        if kind == ARRAY and "place" in entry:
            return _mapped(entry, now)
        if node and node.kind in (ALIAS, OPAQUE, ROW, VIEW) and (kind != STATEFUL or _is_shared_generator(node)):
            now = _ABSENT  # it is another's, such as a view of the weights, and must not be written to
        if kind == PLAIN:
            return values.value_of(entry, self._device)
        if kind == ALIAS:
            return self._at(entry["value"])
        if kind == VIEW:
            return _view(entry, self._at(entry["of"]))
        if kind in (ROW, TABLE):
            self._tables[:] = self._tables or tables.unpacked(self._read(path, None).numpy().tobytes())
            saved = self._tables[entry["index"]]
            return saved if kind == ROW else _refilled(_container(entry, now), saved)
        if kind == WEIGHT:
            if not isinstance(now, torch.Tensor):
                raise Unfit
            return now.requires_grad_(entry["trained"])
        if kind == TENSOR:
            now = self._tensor(entry, now, self._read(path, now))
            if (*path, "grad") in self._entries:
                now.grad = self._put((*path, "grad"), torch.empty_like(now))
            return now
        if kind == ARRAY:
            return arrays.filled(entry, now, self._read(path, None))
        if kind == MEMBER:
            return _class(entry, now, lambda found: issubclass(found, enum.Enum))[entry["name"]]
        if kind == STATEFUL:
            return self._stateful(path, entry, now)
        if kind == OBJECT:
            self.done[path] = now = now if _is_of(entry, now) else self._made(path, entry)
            for key in entry.get("deleted", ()):
                _delete(now, key)
            return self._fill(path, now, None)
        now = _container(entry, now)
        if entry["items"] is not None:
            return _refilled(now, entry["items"])
        self.done[path] = now
        return self._fill(path, now, entry["keys"])

    def _at(self, path: Path) -> Any:
        """What another path holds, even if its turn is yet to come."""
        node = self._nodes.get(path)
        now = _ABSENT if node is None else node.detail if node.kind == ALIAS else node.value
        if (found := self._child(path, now) if path in self._entries else self.done.get(path, now)) is _ABSENT:
            raise Unfit
        return found

    def _fill(self, path: Path, holder: Any, keys: Collection[Any] | None) -> Any:
        """`keys` are all of a container's. An object keeps the attributes that the record does not name."""
        now, ways = graph.children_of(holder), self._ways.get(path, {})
        if path in self._nodes and self._nodes[path].kind == TABLE:  # others may hold its rows
            now = {key: each for key, each in now.items() if self._lacks_more((*path, key))}
        new = {key: self._child((*path, key), now.get(key, _ABSENT)) for key in ways}
        if isinstance(holder, torch.optim.Optimizer):
            vars(holder).update(new)
            state = {graph.weights_of(holder)[index]: each for index, each in new.get("state", {}).items()}
            holder.state = defaultdict(dict, state)
            return holder
        if keys is None:
            for key, value in new.items():
                if value is not now.get(key, _ABSENT) and not isinstance(holder, MethodType | partial):
                    _set(holder, key, value)
            return holder
        items = {key: new.get(key, now.get(key, _ABSENT)) for key in keys}
        has_pairs = self._entries[path].get("pairs") if path in self._entries else graph.is_keyed_by_parts(holder)
        if isinstance(holder, dict) and not has_pairs:
            return _refilled(holder, [(key, value) for key, value in items.items() if value is not _ABSENT])
        if any(value is _ABSENT for value in items.values()):
            raise Unfit
        found = [*items.values()]
        return _refilled(holder, [*zip(found[::2], found[1::2], strict=True)] if has_pairs else found)

    def _tensor(self, entry: dict[str, Any], now: Any, saved: torch.Tensor) -> Any:
        if isinstance(now, torch.Tensor) and not now.is_inference() and now.is_leaf:
            local, is_weight = fsdp_api.own_shard(now), isinstance(now, torch.nn.Parameter)
            fits = (local.shape, local.dtype) == (saved.shape, saved.dtype) and 0 not in local.stride()
            if bool(entry["shard"]) == bool(fsdp_api.shard_kind(now)) and is_weight == entry["weight"]:
                if fits and (is_weight or entry["host"] == (local.device.type == "cpu")):
                    local.copy_(saved)
                    return now.requires_grad_(entry["trained"])
                if is_weight and not entry["shard"]:
                    now.requires_grad_(False).data = saved.to(now.device, copy=True)
                    return now.requires_grad_(entry["trained"])
        if entry["shard"]:
            raise Unfit
        made = saved.to("cpu" if entry["host"] else self._device, copy=True)
        return torch.nn.Parameter(made, entry["trained"]) if entry["weight"] else made.requires_grad_(entry["trained"])

    def _stateful(self, path: Path, entry: dict[str, Any], now: Any) -> Any:
        if not _is_of(entry, now):
            kind = _class(entry, now, generators.TYPES.__contains__)
            made = {numpy.random.Generator: numpy.random.default_rng}.get(kind, kind)
            now = made() if entry["host"] else made(self._device)
        inner = (*path, "")
        sharded = {key: node.value for key, node in self._nodes.items() if key[: len(inner)] == inner}
        part = {key: each for key, each in self._entries.items() if key[: len(inner)] == inner}
        copied = _Copying({}, part, self._read, self._device)
        copied.live, copied._tables, copied.done = sharded, self._tables, self.done
        state = copied._put(inner, _ABSENT)
        with optimizer_loading.keeping_dtypes(now):
            return objects.load_into(now, state)

    def _made(self, path: Path, entry: dict[str, Any]) -> Any:
        """An object that training created. No code of its class runs, except to copy a module of that class."""
        if self._lacks_more(path):
            for node in self._nodes.values():
                if isinstance(node.value, torch.nn.Module) and _is_of(entry, node.value):
                    return copy.deepcopy(node.value)
            raise Unfit
        held = frozenset().union(*(classes.packages_of(type(node.value)) for node in self._nodes.values()))

        def is_allowed(found: type) -> bool:
            return (
                found in (Namespace, SimpleNamespace) or objects.has_state_dict(found) or classes.belongs(found, held)
            )

        kind = _class(entry, None, is_allowed)
        made = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        if isinstance(made, torch.nn.Module):
            torch.nn.Module.__init__(made)
        elif isinstance(made, torch.optim.Optimizer):
            torch.optim.Optimizer.__init__(made, [{"params": []}], {})
        return made

    def _lacks_more(self, path: Path) -> bool:
        """Whether anything below was not saved."""
        entry = self._entries.get(path)
        return entry is None or any(self._lacks_more((*path, key)) for key in entry.get("keys") or ())


class _Copying(Restorer):
    """Builds the argument of a `load_state_dict`, which shares nothing with the live state but what is not stored."""

    live: dict[Path, Any]

    def _put(self, path: Path, now: Any) -> Any:
        entry = self._entries.get(path, {})
        is_live = entry.get("shard") or entry.get("kind") in (CLOCK, OPAQUE)
        return super()._put(path, self.live.get(path, _ABSENT) if is_live else now)


def _is_of(entry: dict[str, Any], value: Any) -> bool:
    return classes.name_of(type(value)) == entry["class"]


def _class(entry: dict[str, Any], now: Any, is_allowed: Callable[[type], bool]) -> Any:
    found = type(now) if _is_of(entry, now) else _COMMON.get(entry["class"]) or classes.loaded(entry["class"])
    if found is None or not is_allowed(found):
        raise Unfit
    return found


def _is_shared_generator(node: graph.Node) -> bool:
    return node.kind == ALIAS and generators.is_generator(node.detail)


def _container(entry: dict[str, Any], now: Any) -> Any:
    """`now` if it is of the saved class, or else an empty container of that class."""
    if _is_of(entry, now):
        if entry.get("option_changed") and isinstance(now, deque):
            deque.__init__(now, [*now][: entry["option"]], entry["option"])
        elif entry.get("option_changed") and isinstance(now, defaultdict):
            now.default_factory = classes.FACTORIES.get(entry["option"])
        return now
    kind = _class(entry, None, lambda found: issubclass(found, dict | list | tuple | deque | set | frozenset))
    if issubclass(kind, tuple):
        return torch.Size() if kind is torch.Size else tuple.__new__(kind)
    if kind is defaultdict:
        return defaultdict(classes.FACTORIES.get(entry["option"]))
    return deque(maxlen=entry["option"]) if kind is deque else kind.__new__(kind)


def _refilled(container: Any, items: list[Any]) -> Any:
    if isinstance(container, tuple | frozenset):
        kind: Any = type(container)
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    container.clear()
    if isinstance(container, dict):
        for key, value in items:
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
    return container


def _mapped(entry: dict[str, Any], now: Any) -> Any:
    try:
        return arrays.mapped(entry, now)
    except (OSError, TypeError, ValueError):  # this node lacks the file, or has a shorter one
        raise Unfit from None


def _view(entry: dict[str, Any], weight: Any) -> torch.Tensor:
    if not isinstance(weight, torch.Tensor) or fsdp_api.shard_kind(weight):
        raise Unfit
    with torch.enable_grad():
        whole = weight if entry["grad"] else weight.data
        return whole.as_strided(entry["shape"], entry["stride"], whole.storage_offset() + entry["offset"])


def _set(holder: Any, key: Any, value: Any) -> None:
    if isinstance(key, tuple):  # a module's weight, buffer or child
        vars(holder)[key[0]][key[1]] = value
    else:
        object.__setattr__(holder, key, value)


def _delete(holder: Any, key: Any) -> None:
    if isinstance(key, tuple):
        vars(holder)[key[0]].pop(key[1], None)
    else:
        getattr(holder, "__dict__", {}).pop(key, None)
