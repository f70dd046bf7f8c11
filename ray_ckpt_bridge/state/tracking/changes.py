"""What differs from the start of training, as a record of plain values that `weights_only` can load."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
import xxhash

from .. import torch_api
from ..randomness import generators
from . import classes, graph, tensors
from .graph import ALIAS, ARRAY, CONTAINER, MEMBER, OBJECT, OPAQUE, PLAIN, STATEFUL, TENSOR, WEIGHT, Node, Path

Nodes = dict[Path, Node]
Entries = dict[Path, dict[str, Any]]


@dataclass
class Record:
    entries: Entries = field(default_factory=dict)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)  # by the key of their contents
    slices: dict[str, dict[str, Any]] = field(default_factory=dict)  # of the model's sharded weights, by name
    lost: list[str] = field(default_factory=list)  # state that a resume could not build again
    constants: dict[str, str] = field(default_factory=dict)  # digests of the tensors that are left out


class Changes:
    """Call `begin`, let the objects set themselves up, call `set_up`, and then `record` at every save."""

    def __init__(self, nodes: Nodes) -> None:
        """`nodes` are those of the job as it was built. What appears later may depend on where training stands."""
        self._built = {path: _shape(node) for path, node in nodes.items()}
        self.always: set[Path] = set()  # such as what an earlier attempt changed
        self.settings: dict[Path, Any] = {}  # the marks of the plain values that the set-up gave

    def begin(self, nodes: Nodes, wrapped: Path) -> None:
        """What is below `wrapped` has been taken apart for distribution since it was built."""
        roots = {path[0] for path in self._built} - {wrapped[0]}
        self.always |= {
            path for path, node in nodes.items() if path[0] in roots and self._built.get(path) != _shape(node)
        }
        self._marks = {path: _mark(node) for path, node in nodes.items()}
        self._writes = {path: _writes(node) for path, node in nodes.items() if node.kind == TENSOR}

    def set_up(self, nodes: Nodes) -> None:
        self._shapes = {path: _shape(node) for path, node in nodes.items()}  # what a resume will find
        for path, node in nodes.items():
            if node.kind == TENSOR and self._writes.get(path) != _writes(node):
                self.always.add(path)  # though its values may be the same: on a resume they would not be
            elif node.kind in (PLAIN, CONTAINER) and (path in self.always or self._marks.get(path) != _mark(node)):
                self.settings[path] = _mark(node)
                self.always.add(path)

    def record(self, nodes: Nodes, wanted: Callable[[Path, Node], bool], agree: Callable[..., Any]) -> Record:
        """All ranks call it. `wanted` adds what has not changed."""
        marks = {path: _mark(node) for path, node in nodes.items()}
        changed = {
            path
            for path, node in nodes.items()
            if path in self.always or marks[path] != self._marks.get(path) or wanted(path, node)
        }
        # If one shard is stored, all are, as another number of workers splits them anew.
        shards = [path for path, node in nodes.items() if node.kind == TENSOR and torch_api.shard_kind(node.value)]
        mine = [graph.text(path) for path in shards if path in changed]
        anyones = set(agree("what changed", mine, lambda each: [*set().union(*each)]))
        changed.update(path for path in shards if graph.text(path) in anyones)
        for path in [path for path, node in nodes.items() if node.kind in (STATEFUL, TENSOR) and node.keys]:
            if not changed.isdisjoint(whole := [*below(nodes, path)]):
                changed.update(whole)
        record = Record()
        record.constants = _constants({path: marks[path] for path in nodes if path not in changed}, nodes)
        changed -= self._out_of_reach(nodes, changed, record)
        for path, node in nodes.items():
            if path in changed and node.kind != OPAQUE:
                if path not in self.settings or self.settings[path] != marks[path]:
                    record.entries[path] = _entry(node, marks[path], record)
                elif not _is_text(node):  # such as a path or a login, which the next set-up will give again
                    record.entries[path] = _entry(node, marks[path], record) | {"setting": True}
        return record

    def _out_of_reach(self, nodes: Nodes, changed: Collection[Path], record: Record) -> set[Path]:
        """What holds something that a resume will neither find nor be able to make, such as a client or a hook."""

        def is_new(path: Path) -> bool:
            return len(path) > 1 and self._shapes.get(path) != _shape(nodes[path])

        def has_twin(path: Path) -> bool:
            return is_new(path) and isinstance(nodes[path].value, torch.nn.Module) and _shape(nodes[path]) in found

        found, tops, dropped = set(self._shapes.values()), set(), set()
        for path in changed:
            node = nodes[path]
            within = [path[:end] for end in range(2, len(path))]
            is_copied = node.kind == OPAQUE and any(nodes[each].kind == STATEFUL for each in within)
            if is_copied or (is_new(path) and not _can_be_made(node) and not any(map(has_twin, within))):
                while len(path) > 2 and (is_new(path[:-1]) or path[-1] == "" or nodes[path[:-1]].kind == CONTAINER):
                    if not is_copied and not is_new(path[:-1]) and isinstance(nodes[path[:-1]].value, dict):
                        break
                    path = path[:-1]
                tops.add(path)
        for top in tops:
            dropped.update(whole := [*below(nodes, top)])
            if any(nodes[path].kind in (TENSOR, ARRAY, STATEFUL) for path in whole):
                record.lost.append(graph.text(top))
        # A flag beside it may say that it exists. Transformers' models keep such flags for their hooks.
        holders = {top[:-1] for top in tops}
        return dropped | {
            path
            for path in changed
            if type(nodes[path].value) is bool
            and len(path) > 1
            and not is_new(path[:-1])
            and (path[:-1] in holders or "transformers" in _module_packages(nodes[path[:-1]].value, path[-1]))
        }


def below(nodes: Nodes, path: Path) -> Iterator[Path]:
    yield path
    for key in nodes[path].keys or ():
        yield from below(nodes, (*path, key))


def constants(nodes: Nodes, changed: Collection[Path]) -> dict[str, str]:
    """As `Record.constants`."""
    left = {path: _mark(node) for path, node in nodes.items() if node.kind == TENSOR and path not in changed}
    return _constants(left, nodes)


def _constants(marks: dict[Path, Any], nodes: Nodes) -> dict[str, str]:
    digests: dict[str, Any] = {}
    for path, mark in marks.items():
        if nodes[path].kind == TENSOR:
            digests.setdefault(graph.text(path[:2]), xxhash.xxh3_64()).update(mark[0].encode())
    return {name: digest.hexdigest() for name, digest in digests.items()}


def _is_text(node: Node) -> bool:
    if node.kind == CONTAINER and node.keys is None:
        return any(
            isinstance(each, str) for each in (node.value.values() if isinstance(node.value, dict) else node.value)
        )
    return isinstance(node.value, str | bytes)


def _module_packages(holder: Any, name: Any) -> Collection[str]:
    is_private = isinstance(holder, torch.nn.Module) and str(name).startswith("_")
    return classes.packages_of(type(holder)) if is_private else ()


def _can_be_made(node: Node) -> bool:
    if node.kind == OBJECT:
        return type(node.value).__new__ is object.__new__ or type(node.value).__name__ == "SimpleNamespace"
    return node.kind != OPAQUE and (node.kind != STATEFUL or generators.is_one(node.value))


def _shape(node: Node) -> tuple[str, type | None]:
    return node.kind, None if node.kind in (PLAIN, ALIAS) else type(node.value)


def _writes(node: Node) -> tuple[int, int, int]:
    local = torch_api.own_shard(node.value)
    return id(node.value), tensors.address(local), 0 if node.value.is_inference() else node.value._version


def _items(container: Any) -> list[Any]:
    return list(container.items() if isinstance(container, dict) else container)


def _mark(node: Node) -> Any:
    kind, value = node.kind, node.value
    if kind == PLAIN:
        return repr(value)
    if kind == TENSOR:
        return tensors.mark(torch_api.own_shard(value)), value.requires_grad
    if kind == WEIGHT:
        return value.requires_grad
    if kind == ARRAY:
        return value.dtype.str, value.shape, xxhash.xxh3_128_hexdigest(value.tobytes())
    if kind == CONTAINER:
        return type(value), xxhash.xxh3_128_hexdigest(repr(_items(value)).encode()) if node.keys is None else node.keys
    return kind, value if kind in (ALIAS, MEMBER) else type(value)


def _entry(node: Node, mark: Any, record: Record) -> dict[str, Any]:
    kind, value = node.kind, node.value
    entry: dict[str, Any] = {"kind": kind}
    if kind in (PLAIN, ALIAS):
        return entry | {"value": value}
    if kind == WEIGHT:
        return entry | {"trained": value.requires_grad}
    if kind == ARRAY:
        local = torch.from_numpy(numpy.array(value).reshape(-1).view(numpy.uint8))
        record.tensors[key := tensors.key(local)] = local
        shape = value.shape if isinstance(value, numpy.ndarray) else None
        return entry | {"key": key, "dtype": value.dtype.str, "shape": shape}
    if kind == TENSOR:
        local = torch_api.own_shard(value)
        on_host = local.device.type == "cpu"
        record.tensors[key := mark[0] if on_host else tensors.key(local)] = local
        is_weight, trained = isinstance(value, torch.nn.Parameter), value.requires_grad and value.is_leaf
        shard = torch_api.shard_kind(value)
        return entry | {"key": key, "host": on_host, "weight": is_weight, "trained": trained, "shard": shard}
    entry |= {"class": classes.name_of(type(value)), "keys": node.keys}
    if kind == MEMBER:
        entry["name"] = value.name
    elif kind == STATEFUL:
        entry["host"] = not isinstance(value, torch.Generator) or value.device.type == "cpu"
    elif kind == CONTAINER:
        factory = getattr(value, "default_factory", None)
        entry["items"] = _items(value) if node.keys is None else None
        entry["option"] = getattr(factory, "__name__", None) if factory else getattr(value, "maxlen", None)
    return entry
