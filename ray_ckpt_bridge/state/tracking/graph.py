"""All objects that are reachable from some roots, as one flat dict by path, in the order of a depth-first walk."""

import enum
import re
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from ...core.secrets import credentials
from ...upstream import fsdp_api, torch_api
from .. import classes, generators, objects
from . import arrays, plain_data, tensors

Path = tuple[Any, ...]
_SCALARS = {type(None), bool, int, float, str, bytes, torch.dtype}
_MAX_CREDENTIAL = 1 << 13  # characters; longer text is data
_MAX_DEPTH = 100  # steps from a root, after which the walk gives up
# How much of one attribute each save may read before a warning names it.
BUDGET = {"values one by one": 20_000, "values of plain data": 2_000_000, "bytes of arrays": 1 << 30}


class Kind:
    """Of a node, and of a stored entry. They are plain strings, as `weights_only` would not load an enum."""

    PLAIN, TENSOR, ARRAY = "plain", "tensor", "array"
    WEIGHT = "weight"  # a parameter whose values another file holds, so only its `requires_grad` is tracked
    VIEW = "view"  # a tensor within a weight's memory
    MEMBER = "member"  # of an enum
    CONTAINER, OBJECT = "container", "object"  # with their items or attributes as children
    STATEFUL = "stateful"  # a generator or an object with `state_dict`, whose state is its one child, under the key ""
    TABLE, ROW = "table", "row"  # a long container of plain data, read as one value; and a container within one
    ALIAS = "alias"  # a later reference to an object; its value is the path of the first
    OPAQUE = "opaque"  # neither walked nor stored
    CLOCK = "clock"  # only of an entry: a timestamp


class Node(NamedTuple):
    kind: str
    value: Any
    keys: tuple[Any, ...] | None = None  # of its children, whose paths are its own and one of these
    detail: Any = None  # a table's `Table`, a view's place, an alias's object; STATEFUL if `state_dict` failed


@dataclass
class Context:
    """What the walks of one job share."""

    on_cost: Callable[[str, str], None] = lambda name, unit: None  # an attribute has passed its budget in this unit
    stateful: Mapping[Path, Any] | None = None  # the classes that a resume can load a state into, once it is set up
    constant: dict[int, Node] = field(default_factory=dict)  # the immutable tables, by id
    is_compact: bool = True  # false gives the paths of release 0.1.0's records, which have no tables or views


class Walk:
    def __init__(
        self,
        context: Context,
        skipped: Iterable[Any] = (),
        names: re.Pattern[str] | None = None,
        packages: Collection[str] = (),
    ) -> None:
        """`skipped` objects, and attributes with these `names`, are not walked. See `classes.is_walked`."""
        self.nodes: dict[Path, Node] = {}
        self._context, self._costs = context, Counter[tuple[Path, str]]()
        self._skipped = {id(each) for each in skipped if each is not None}
        self._names, self._packages = names, frozenset(packages)
        self._seen: dict[int, Path] = {}
        self._weights: set[int] = set()  # addresses
        self._reads_weights = True

    def add(self, path: Path, value: Any, *, is_root: bool = True) -> None:
        """A root is walked whatever package it comes from."""
        self._add(path, value, self._packages | classes.packages_of(type(value)) if is_root else self._packages)

    def add_named(self, path: Path, value: Any) -> None:
        """An object that the user names is tracked even if it would be skipped, as a loader is."""
        if objects.has_state_dict(value) and not isinstance(value, torch.nn.Module):
            self._seen[id(value)] = path
            self._add_stateful(path, value)
        else:
            self._skipped.discard(id(value))
            self.add(path, value)

    def add_model(self, path: Path, model: Any, *, weights: bool, flattened: bool) -> None:
        """Without `weights`, only `requires_grad` is read of each parameter. Views of parameters are no state."""
        self._reads_weights = weights
        self._add(path, model, self._packages, flattened)
        self._reads_weights = True
        held = (tensors.local_values(weight) for weight in model.parameters())
        self._weights = {tensors.address(local) for local in held if local is not None} - {0}

    def finish(self) -> dict[Path, Node]:
        """Finds the rows of tables and the views of weights, which the walk may have reached before their owners."""
        nodes, context = self.nodes, self._context
        found = [node for node in nodes.values() if node.kind == Kind.TABLE]
        context.constant = {id(each.value): each for each in found if _is_immutable(each)}
        if not context.is_compact:
            return nodes
        weights, rows = self._whole_weights(), [table.detail.inner_ids for table in found]
        for path, node in [*nodes.items()]:
            if path not in nodes:
                continue
            if node.kind in (Kind.CONTAINER, Kind.TABLE) and any(id(node.value) in ids for ids in rows):
                node = Node(Kind.ROW, node.value)
            elif node.kind in (Kind.TENSOR, Kind.OPAQUE) and _may_be_a_view(path, node.value):
                node = _as_view_of_weight(node, weights.get(_storage_address(node.value), {}))
            if node is not nodes[path]:
                for inner in [*below(nodes, path)][1:]:
                    del nodes[inner]
                nodes[path] = node
        for path, node in nodes.items():
            if node.kind == Kind.ALIAS and node.value not in nodes:  # it lay within a row
                nodes[path] = Node(Kind.ROW, node.detail)
        return nodes

    def _whole_weights(self) -> dict[int, dict[Path, Any]]:
        """The unsharded parameters, by the address of their storage."""
        found: dict[int, dict[Path, Any]] = {}
        for path, (kind, value, *_) in self.nodes.items():
            is_weight = kind in (Kind.TENSOR, Kind.WEIGHT) and isinstance(value, torch.nn.Parameter)
            is_whole = is_weight and not in_state_dict(path) and not fsdp_api.shard_kind(value)
            if is_whole and (address := _storage_address(value)):
                found.setdefault(address, {})[path] = value
        return found

    def _count_cost(self, path: Path, unit: str, count: int) -> None:
        before = self._costs[path[:2], unit]
        self._costs[path[:2], unit] += count
        if before <= BUDGET[unit] < before + count:
            self._context.on_cost(text(path[:2]), unit)

    def _add(self, path: Path, value: Any, packages: frozenset[str], flattened: bool = False) -> None:
        if type(value) in _SCALARS or type(value) in plain_data.TEXT_TYPES:
            self.nodes[path] = Node(Kind.OPAQUE if is_a_credential(path, value) else Kind.PLAIN, value)
            return
        if id(value) in self._seen:
            self.nodes[path] = Node(Kind.ALIAS, self._seen[id(value)], None, value)
            return
        kind = Kind.OPAQUE if id(value) in self._skipped or len(path) > _MAX_DEPTH else self._kind(value, packages)
        if flattened and kind in (Kind.TENSOR, Kind.WEIGHT) and _may_view_the_flat_shard(path, value):
            kind = Kind.OPAQUE
        if kind == Kind.STATEFUL and self._was_created_in_training(path, value):
            kind = Kind.OBJECT  # a resume must create it from its attributes
        if kind == Kind.ARRAY and not arrays.is_constant(value):
            self._count_cost(path, "bytes of arrays", value.nbytes)
        if kind not in (Kind.OPAQUE, Kind.MEMBER) and not isinstance(value, tuple | frozenset | numpy.generic):
            self._seen[id(value)] = path
        if kind == Kind.STATEFUL:
            self._add_stateful(path, value)
        elif kind == Kind.CONTAINER and (table := self._table(path, value)):
            self.nodes[path] = table
        elif kind in (Kind.CONTAINER, Kind.OBJECT) and not _is_one_value(value, self._context):
            if isinstance(value, torch.nn.Module):
                fsdp_api.reshard(value)
                flattened |= fsdp_api.is_fsdp1(value)
            children = children_of(value)
            if kind == Kind.OBJECT:
                packages |= classes.packages_of(type(value))
                children = {key: each for key, each in children.items() if not self._is_skipped_name(key)}
            if not isinstance(value, torch.nn.Module) and not any(map(is_submodule_key, path)):
                self._count_cost(path, "values one by one", len(children))
            self.nodes[path] = Node(kind, value, tuple(children))
            for key, child in children.items():
                self._add((*path, key), child, packages, flattened)
        elif kind == Kind.TENSOR and value.is_leaf and value.grad is not None:  # its optimizer has yet to step
            self.nodes[path] = Node(kind, value, ("grad",))
            self._add((*path, "grad"), value.grad, packages)
        else:
            self.nodes[path] = Node(kind, value)

    def _was_created_in_training(self, path: Path, value: Any) -> bool:
        known = self._context.stateful
        return known is not None and known.get(path) is not type(value) and not generators.is_generator(value)

    def _table(self, path: Path, value: Any) -> Node | None:
        if known := self._context.constant.get(id(value)):
            return known
        if not (self._context.is_compact and (table := plain_data.as_table(name(path), value))):
            return None
        if not _is_immutable(node := Node(Kind.TABLE, value, None, table)):
            self._count_cost(path, "values of plain data", table.size)
        return node

    def _is_skipped_name(self, key: Any) -> bool:
        return isinstance(key, str) and bool(self._names and self._names.fullmatch(key))

    def _add_stateful(self, path: Path, value: Any) -> None:
        """The object's state counts as a copy, so nothing in it is an alias of anything outside."""
        try:
            state = objects.state_of(value)
        except (RuntimeError, NotImplementedError, TypeError, AttributeError):  # not yet set up, or not on this rank
            self.nodes[path] = Node(Kind.OPAQUE, value, None, Kind.STATEFUL)
            return
        self.nodes[path] = Node(Kind.STATEFUL, value, ("",))
        inner = Walk(replace(self._context, stateful=None), packages=classes.packages_of(type(value)))
        inner.add((*path, ""), state)
        self.nodes |= inner.nodes

    def _kind(self, value: Any, packages: frozenset[str]) -> str:
        if isinstance(value, torch.Tensor):
            is_weight = isinstance(value, torch.nn.Parameter)
            if is_weight and not self._reads_weights:
                return Kind.WEIGHT
            local = tensors.local_values(value)
            return Kind.OPAQUE if local is None or tensors.address(local) in self._weights else Kind.TENSOR
        if isinstance(value, numpy.ndarray | numpy.generic):
            return Kind.OPAQUE if value.dtype.kind not in "biufcSU" or not value.dtype.itemsize else Kind.ARRAY
        if isinstance(value, enum.Enum):
            return Kind.MEMBER
        if is_keyed_by_objects(value):
            return Kind.CONTAINER
        if isinstance(value, dict | set | frozenset):
            return Kind.CONTAINER if _SCALARS.issuperset(map(type, value)) or all(map(_is_key, value)) else Kind.OPAQUE
        if isinstance(value, list | tuple | deque):
            return Kind.CONTAINER
        if isinstance(value, torch.nn.Module | MethodType | partial | SimpleNamespace | Namespace):
            return Kind.OBJECT
        if isinstance(value, type | DataLoader | Dataset | Sampler) or classes.package(type(value)) == "datasets":
            return Kind.OPAQUE
        # By its class, as a proxy may answer for any name.
        if generators.is_generator(value) or objects.has_state_dict(type(value)):
            return Kind.STATEFUL
        return Kind.OBJECT if classes.is_walked(type(value), packages) else Kind.OPAQUE


def is_keyed_by_objects(value: Any) -> bool:
    """Whether it is a dict by weights, modules or an enum's members. Its children are its keys and values in turn."""
    kinds = torch.nn.Parameter, torch.nn.Module, enum.Enum
    return isinstance(value, dict) and bool(value) and all(isinstance(key, kinds) for key in value)


def children_of(value: Any) -> Mapping[Any, Any]:
    if is_keyed_by_objects(value):
        return dict(enumerate(each for pair in value.items() for each in pair))
    if isinstance(value, dict):
        return dict(dict.items(value) if classes.is_framework(type(value)) else value.items())  # ZeRO-3's would gather
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, torch.nn.Module):
        return torch_api.module_members(value)
    if isinstance(value, torch.optim.Optimizer):  # its state is keyed by its weights, and a scheduler wraps `step`
        state = {index: value.state[each] for index, each in enumerate(weights_of(value)) if each in value.state}
        return {**{key: each for key, each in vars(value).items() if key != "step"}, "state": state}
    if isinstance(value, MethodType):
        return {"__self__": value.__self__}
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    slots = [each for base in type(value).__mro__ for each in vars(base).get("__slots__", ()) if each[:2] != "__"]
    return {**{each: getattr(value, each) for each in slots if hasattr(value, each)}, **getattr(value, "__dict__", {})}


def weights_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def below(nodes: Mapping[Path, Node], path: Path) -> Iterator[Path]:
    """The path itself, and those of all its descendants."""
    yield path
    for key in nodes[path].keys or ():
        yield from below(nodes, (*path, key))


def in_state_dict(path: Path) -> bool:
    return "" in path


def name(path: Path) -> str:
    """Of the attribute or the key; for an item of a list, that of the list."""
    return next((key for key in reversed(path) if isinstance(key, str) and key), "")


def is_a_credential(path: Path, value: Any) -> bool:
    return isinstance(value, str | bytes) and len(value) < _MAX_CREDENTIAL and _holds_a_credential(name(path), value)


@lru_cache(4096)
def _holds_a_credential(name: str, text: str | bytes) -> bool:
    return bool(credentials.found_in({name: text}))


def text(path: Path) -> str:
    return ".".join(str(key[-1] if isinstance(key, tuple) and key else key) for key in path if key != "")


def _is_key(key: Any) -> bool:
    return type(key) in _SCALARS or (type(key) is tuple and all(map(_is_key, key)))


def _may_view_the_flat_shard(path: Path, tensor: Any) -> bool:
    """Under FSDP1, any other tensor but a buffer may."""
    is_buffer = isinstance(path[-1], tuple) and path[-1][0] == "_buffers"
    return not (is_buffer or fsdp_api.is_flat_shard(tensor))


def _is_one_value(value: Any, context: Context) -> bool:
    if isinstance(value, set | frozenset):
        return True
    if context.is_compact or not isinstance(value, dict | list | tuple | deque) or len(value) <= plain_data.LONG:
        return False
    return _SCALARS.issuperset(map(type, value.values() if isinstance(value, dict) else value))


def _is_immutable(table: Node) -> bool:
    return isinstance(table.value, tuple | frozenset) and not table.detail.inner_ids


def is_submodule_key(key: Any) -> bool:
    return isinstance(key, tuple) and key[:1] == ("_modules",)


def _storage_address(tensor: Any) -> int:
    local = tensors.local_values(tensor)
    return 0 if local is None else tensors.address(local)


def _may_be_a_view(path: Path, value: Any) -> bool:
    """The tensors of a `state_dict` are restored as values, never as views."""
    return type(value) is torch.Tensor and not in_state_dict(path) and not (value.requires_grad and value.is_leaf)


def _as_view_of_weight(node: Node, weights: dict[Path, Any]) -> Node:
    """`weights` share the node's storage. The node stays as it is unless it lies within one of them."""
    view = node.value

    def span(tensor: torch.Tensor) -> int:
        return sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))

    for path, weight in weights.items():
        if view.dtype != weight.data.dtype:
            return Node(Kind.OPAQUE, view)
        offset = view.storage_offset() - weight.data.storage_offset()
        if view.numel() and 0 <= offset <= span(weight.data) - span(view):
            place = {"of": path, "shape": tuple(view.shape), "stride": view.stride(), "offset": offset}
            return Node(Kind.VIEW, view, None, place | {"grad": view.requires_grad})
    return node
