"""Restore a record into the objects of a new process. The objects that exist there keep their identity."""

import copy
import enum
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from functools import cached_property, partial
from types import MethodType, SimpleNamespace
from typing import Any

import numpy
import torch

from ...core.errors import ResumeError
from ...upstream import fsdp_api, torch_api
from .. import classes, devices, generators, objects, optimizer_loading
from . import arrays, clocks, graph, paths, pickled, plain_data, tensors
from .graph import Kind
from .paths import Path
from .records import Entries, Nodes

_ABSENT: Any = object()
_COMMON = {classes.name_of(kind): kind for kind in (*classes.FACTORIES.values(), tuple, *generators.TYPES)}


class _NoTarget(Exception):
    """The job has no object to restore a saved value into, and cannot create one."""


class Restorer:
    def __init__(
        self,
        nodes: Nodes,
        entries: Entries,
        read: Callable[[Path, Any], torch.Tensor],
        device: Any,
        *,
        may_unpickle: bool = False,
    ) -> None:
        """`read(path, live tensor)` returns the saved tensor. What was saved from an accelerator goes to `device`."""
        self._nodes, self._entries, self._read, self._device = nodes, entries, read, device
        self._may_unpickle = may_unpickle
        self.place: Callable[[str], str] = devices.placing(dict)  # from a saved device to this process's
        self.kept: Nodes = {}  # objects that were taken out of the job since, and take their places again
        self.creates_weights = False  # whether a weight that training made takes the place of the one that is there
        self.done: dict[Path, Any] = {}
        self._classes: dict[str, Any] = dict(_COMMON)  # by name, as each search reads all of the process's classes
        self._tables: list[Any] = []  # all that were packed, once one is needed
        self._keys_below: dict[Path, dict[Any, None]] = defaultdict(dict)  # the keys that lead to an entry
        for path in entries:
            for end in range(len(path)):
                self._keys_below[path[:end]][path[end]] = None
        self.unfit: list[Path] = []

    def run(self) -> None:
        for key in self._keys_below[()]:
            if (key,) in self._nodes:
                self._restore_once((key,), self._nodes[(key,)].value)
            else:
                self.unfit.append((key,))

    def _restore_once(self, path: Path, live: Any) -> Any:
        if path in self.done:
            return self.done[path]
        try:
            done = self.done[path] = self._restore(path, live)
        except _NoTarget:
            if live is _ABSENT and (path[:-1] not in self._nodes or paths.in_state_dict(path)):
                raise
            self.unfit.append(path)
            return live
        return done

    def _restore(self, path: Path, live: Any) -> Any:
        entry, node = self._entries.get(path), self._nodes.get(path)
        if entry is None:
            if path not in self._keys_below:
                return live
            if node is None or node.keys is None:
                raise _NoTarget
            return self._fill(path, live, node.keys if node.kind == Kind.CONTAINER else None)
        kind = entry["kind"]
        if live is _ABSENT and node and paths.in_state_dict(path) and _is_no_copy(entry):
            live = node.value
        if live is _ABSENT and entry.get("structure") and path in self.kept:
            live = self.kept[path].value
        if kind == Kind.CLOCK:
            return clocks.restore(entry, live)
        if kind == Kind.OPAQUE:
            return None if live is _ABSENT else live
        if kind == Kind.ARRAY and "place" in entry:
            try:
                return arrays.map_again(entry, live)
            except (OSError, TypeError, ValueError):  # this node lacks the file, or has a shorter one
                raise _NoTarget from None
        is_shared = node and not tensors.is_lazy(live) and node.kind in (Kind.ALIAS, Kind.OPAQUE, Kind.ROW, Kind.VIEW)
        if is_shared and (kind != Kind.STATEFUL or generators.is_generator(live)):
            live = _ABSENT  # so that nothing is written to it, as it may be a view of the weights
        if kind == Kind.PLAIN:
            return plain_data.value_of(entry, self.place)
        if kind == Kind.ALIAS:
            return self._value_at(entry["value"])
        if kind == Kind.VIEW:
            return _view(entry, self._value_at(entry["of"]))
        if kind in (Kind.ROW, Kind.TABLE):
            self._tables[:] = self._tables or plain_data.unpacked(self._read(path, None).numpy().tobytes())
            saved = self._tables[entry["index"]]
            return saved if kind == Kind.ROW else _refilled(self._container(entry, live), saved)
        if kind == Kind.PICKLED:
            data = self._read(path, None).numpy().tobytes()
            return pickled.into(
                live, pickled.loads(data, self._value_at, self.place, weights_only=not self._may_unpickle)
            )
        if kind == Kind.WEIGHT:
            if not isinstance(live, torch.Tensor):
                raise _NoTarget
            return live.requires_grad_(entry["trained"])
        if kind == Kind.TENSOR:
            if self.creates_weights and "built_at" in entry:
                live = self._nodes[entry["built_at"]].value if entry["built_at"] in self._nodes else _ABSENT
            live = self._tensor(path, entry, live, self._read(path, live))
            if (*path, "grad") in self._entries:
                live.grad = self._restore((*path, "grad"), torch.empty_like(live))
            return live
        if kind == Kind.ARRAY:
            return arrays.restore(entry, live, self._read(path, None))
        if kind == Kind.MEMBER:
            return self._class(entry, live, lambda found: issubclass(found, enum.Enum))[entry["name"]]
        if kind == Kind.STATEFUL:
            return self._stateful(path, entry, live)
        if kind == Kind.OBJECT:
            self.done[path] = live = live if _is_saved_class(entry, live) else self._create(path, entry)
            for key in entry.get("deleted", ()):
                if _was_pruned(live, key, entry["keys"]):
                    torch_api.prune_nothing(live, key[1])
                _delete(live, key)
            return self._fill(path, live, None)
        live = self._container(entry, live)
        if entry["items"] is not None:
            return _refilled(live, entry["items"])
        self.done[path] = live
        added = (
            [key for key in live if key not in entry["keys"] and key not in entry["deleted"]]
            if "deleted" in entry
            else []
        )
        return self._fill(path, live, [*entry["keys"], *added])

    def _value_at(self, path: Path) -> Any:
        """The restored value of another path, which is restored now if it has not been yet."""
        node = self._nodes.get(path)
        live = _ABSENT if node is None else node.detail if node.kind == Kind.ALIAS else node.value
        if (found := self._restore_once(path, live) if path in self._entries else self.done.get(path, live)) is _ABSENT:
            raise _NoTarget
        return found

    def _fill(self, path: Path, holder: Any, keys: Collection[Any] | None) -> Any:
        """`keys` are all keys of a container. An object keeps the attributes that the record does not name."""
        live, keys_below = graph.children_of(holder), self._keys_below.get(path, {})
        if path in self._nodes and self._nodes[path].kind == Kind.TABLE:  # others may hold its rows
            live = {key: each for key, each in live.items() if self._is_incomplete((*path, key))}
        new = {key: self._restore_once((*path, key), live.get(key, _ABSENT)) for key in keys_below}
        if isinstance(holder, torch.optim.Optimizer):
            vars(holder).update(new)
            if "state" not in new:
                return holder
            weights = torch_api.weights_of(holder)
            holder.state = defaultdict(dict, {weights[index]: each for index, each in new["state"].items()})
            return holder
        if keys is None:
            for key, value in new.items():
                if value is not live.get(key, _ABSENT) and not isinstance(holder, MethodType | partial):
                    _set(holder, key, value)
            return holder
        if path not in self._entries and all(value is live.get(key, _ABSENT) for key, value in new.items()):
            return holder  # it may be immutable, and all was restored in place
        items = {key: new.get(key, live.get(key, _ABSENT)) for key in keys}
        has_pairs = self._entries[path].get("pairs") if path in self._entries else graph.is_keyed_by_objects(holder)
        if isinstance(holder, dict) and not has_pairs:
            return _refilled(holder, [(key, value) for key, value in items.items() if value is not _ABSENT])
        if any(value is _ABSENT for value in items.values()):
            raise _NoTarget
        found = [*items.values()]
        return _refilled(holder, [*zip(found[::2], found[1::2], strict=True)] if has_pairs else found)

    def _tensor(self, path: Path, entry: dict[str, Any], live: Any, saved: torch.Tensor) -> Any:
        if tensors.is_lazy(live):
            live.materialize(saved.shape, dtype=saved.dtype)
        local = tensors.local_values(live) if isinstance(live, torch.Tensor) else None
        if local is not None and not live.is_inference() and live.is_leaf:
            is_weight, is_named = isinstance(live, torch.nn.Parameter), path[0].startswith("state[")
            if is_named and not entry["shard"] and entry.get("built") == saved.shape != live.shape and entry["is_same"]:
                raise ResumeError(
                    f"{paths.text(path)} was saved with the shape {[*saved.shape]}, and this job builds it as "
                    f"{[*live.shape]}. Build it as it was, or start a new run."
                )
            if bool(entry["shard"]) == bool(fsdp_api.shard_kind(live)) and is_weight == entry["weight"]:
                if (is_weight or entry["host"] == (local.device.type == "cpu")) and tensors.copy_into(local, saved):
                    return live.requires_grad_(entry["trained"])
                if (is_weight or entry.get("is_same") or len(path) == 1) and not entry["shard"] and not saved.is_sparse:
                    live.requires_grad_(False).data = saved.to(live.device, copy=True)
                    return live.requires_grad_(entry["trained"])
                if saved.is_sparse and live.is_sparse and entry.get("is_same"):
                    return live.copy_(saved)
        if entry["shard"]:
            raise _NoTarget
        device = self.place(entry.get("device", "cpu"))
        created = devices.copied_to(saved, device if entry["host"] or device != "cpu" else str(self._device))
        if entry["weight"]:
            return torch.nn.Parameter(created, entry["trained"])
        if "class" in entry:
            created = created.as_subclass(self._class(entry, live, lambda found: issubclass(found, torch.Tensor)))
        return created.requires_grad_(entry["trained"])

    def _stateful(self, path: Path, entry: dict[str, Any], live: Any) -> Any:
        if not _is_saved_class(entry, live):
            kind = self._class(entry, live, generators.TYPES.__contains__)
            created = {numpy.random.Generator: numpy.random.default_rng}.get(kind, kind)
            live = created() if entry["host"] else created(self._device)
        self.done[path] = live
        state = self._restore((*path, ""), _ABSENT)
        with optimizer_loading.in_place(live):
            objects.load_into(live, state)
        return live

    def _create(self, path: Path, entry: dict[str, Any]) -> Any:
        """Create an object that training had created. No code of its class runs, except to copy a module."""
        if self._is_incomplete(path):
            for node in self._nodes.values():
                if isinstance(node.value, torch.nn.Module) and _is_saved_class(entry, node.value):
                    return copy.deepcopy(node.value)
            raise _NoTarget

        def is_allowed(found: type) -> bool:
            is_namespace = found in (Namespace, SimpleNamespace)
            return is_namespace or objects.has_state_dict(found) or classes.is_walked(found, self._packages)

        kind = self._class(entry, None, is_allowed)
        created = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        if isinstance(created, torch.nn.Module):
            torch.nn.Module.__init__(created)
        elif isinstance(created, torch.optim.Optimizer):
            torch.optim.Optimizer.__init__(created, [{"params": []}], {})
        return created

    @cached_property
    def _packages(self) -> frozenset[str]:
        """Those of the objects that the job holds."""
        return frozenset().union(*(classes.packages_of(type(node.value)) for node in self._nodes.values()))

    def _class(self, entry: dict[str, Any], live: Any, is_allowed: Callable[[type], bool]) -> Any:
        name = entry["class"]
        if _is_saved_class(entry, live):
            found: Any = type(live)
        else:
            found = self._classes[name] = self._classes.get(name) or classes.find_loaded(name)
        if found is None or not is_allowed(found):
            raise _NoTarget
        return found

    def _container(self, entry: dict[str, Any], live: Any) -> Any:
        """`live` if it is of the saved class, or else an empty container of that class."""
        if _is_saved_class(entry, live):
            if entry.get("option_changed") and isinstance(live, deque):
                deque.__init__(live, [*live][: entry["option"]], entry["option"])
            elif entry.get("option_changed") and isinstance(live, defaultdict):
                live.default_factory = classes.FACTORIES.get(entry["option"])
            return live
        kind = self._class(entry, None, lambda found: issubclass(found, dict | list | tuple | deque | set | frozenset))
        if issubclass(kind, tuple):
            return torch.Size() if kind is torch.Size else tuple.__new__(kind)
        if kind is defaultdict:
            return defaultdict(classes.FACTORIES.get(entry["option"]))
        return deque(maxlen=entry["option"]) if kind is deque else kind.__new__(kind)

    def _is_incomplete(self, path: Path) -> bool:
        """Whether the path, or anything below it, was not saved."""
        entry = self._entries.get(path)
        return entry is None or any(self._is_incomplete((*path, key)) for key in entry.get("keys") or ())


def _is_no_copy(entry: dict[str, Any]) -> bool:
    """Of an item in a `state_dict`: whether `load_state_dict` gets the live one, with the saved state put into it."""
    kinds = (Kind.CLOCK, Kind.OPAQUE, Kind.STATEFUL, Kind.OBJECT, Kind.PICKLED)
    return entry["kind"] in kinds or bool(entry.get("shard") or entry.get("weight"))


def _was_pruned(module: Any, key: Any, saved_keys: Collection[Any]) -> bool:
    is_a_weight = isinstance(key, tuple) and key[0] == "_parameters" and key in graph.children_of(module)
    return is_a_weight and {("_parameters", f"{key[1]}_orig"), ("_buffers", f"{key[1]}_mask")} <= {*saved_keys}


def _is_saved_class(entry: dict[str, Any], value: Any) -> bool:
    return classes.name_of(torch_api.final_class(value)) == entry["class"]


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


def _view(entry: dict[str, Any], weight: Any) -> torch.Tensor:
    if not isinstance(weight, torch.Tensor) or fsdp_api.shard_kind(weight):
        raise _NoTarget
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
