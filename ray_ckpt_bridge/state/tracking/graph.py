"""All objects that are reachable from some roots, as one flat dict by path, in the order of a depth-first walk."""

import enum
import re
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from ...core.secrets import credentials
from ...upstream import deepspeed_api, fsdp_api, torch_api
from .. import classes, generators, objects, optimizer_loading
from . import arrays, pickled, plain_data, tensors
from .paths import Path, in_state_dict, is_submodule_key, name, text

_SCALARS = {type(None), bool, int, float, str, bytes, torch.dtype}
_MAX_CREDENTIAL = 1 << 13  # characters; longer text is data
GROUPS = ".param_groups"  # ends the name of the root that stands for an optimizer's groups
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
    PICKLED = "pickled"  # of what the user names, an object that cannot be walked
    OPAQUE = "opaque"  # neither walked nor stored
    CLOCK = "clock"  # only of an entry: a timestamp


class Node(NamedTuple):
    kind: str
    value: Any
    keys: tuple[Any, ...] | None = None  # of its children, whose paths are its own and one of these
    # A table's `Table`, a view's place, an alias's object or a pickle.
    # STATEFUL if `state_dict` failed, WEIGHT for a model whose weights another file holds, and ALIAS for a reserved
    # object, which is saved by other means.
    detail: Any = None
    is_exact: bool = False  # it is stored as it is or refused, and never taken for a clock or a cache


@dataclass
class Context:
    """What the walks of one job share."""

    on_cost: Callable[[str, str], None] = lambda name, unit: None  # an attribute has passed its budget in this unit
    stateful: Mapping[Path, Any] | None = None  # the classes that a resume can load a state into, once it is set up
    constant: dict[int, Node] = field(default_factory=dict)  # the immutable tables, by id
    is_compact: bool = True  # false gives the paths of release 0.1.0's records, which have no tables or views
    pickles: bool = False  # whether what the user names is exact, and pickled where it cannot be walked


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
        self._referable: dict[int, Path] = {}  # those of them that a `state_dict` or a pickle refers to, not copies
        self._reserved: set[int] = set()
        self._weights: set[int] = set()  # addresses
        self._reads_weights, self._is_exact, self._reads_modes = True, False, False

    def add(self, path: Path, value: Any, *, is_root: bool = True) -> None:
        """A root is walked whatever package it comes from."""
        self._add(path, value, self._packages | classes.packages_of(type(value)) if is_root else self._packages)

    def add_members(self, path: Path, value: Any, without: Collection[str], roots: Collection[str] = ()) -> None:
        """A root of a framework's class, without the framework's own attributes. Those in `roots` count as roots."""
        members = {
            key: each
            for key, each in children_of(value).items()
            if key not in without and not self._is_skipped_name(key)
        }
        self.nodes[path] = Node(Kind.OBJECT, value, tuple(members))
        if id(value) not in self._skipped:
            self._seen[id(value)] = path
        for key, each in members.items():
            self._add((*path, key), each, self._packages | classes.packages_of(type(each if key in roots else value)))

    def add_named(self, path: Path, value: Any) -> None:
        """An object that the user names is tracked even if it would be skipped, as a loader is."""
        self._is_exact = self._context.pickles
        if id(value) in self._reserved:
            self._add(path, value, self._packages)
        elif objects.has_state_dict(value) and not isinstance(value, torch.nn.Module):
            self._seen[id(value)] = self._referable[id(value)] = path
            self._add_stateful(path, value)
        else:
            self._skipped.discard(id(value))
            self.add(path, value)
        self._is_exact = False

    def reserve(self, name: str, *layers: Any) -> None:
        """For an object that gets its root later, or none, and its wrappers: all references to them are aliases."""
        for depth, each in enumerate(layers):
            if each is not None and id(each) not in self._seen:
                self._reserved.add(id(each))
                path = (f"{name}.wrapper{depth}" if depth else name,)
                self.nodes[path] = Node(Kind.OPAQUE, each, None, Kind.ALIAS)
                self._seen[id(each)] = self._referable[id(each)] = path

    def reserve_optimizer(self, name: str, optimizer: Any) -> None:
        self.reserve(name, *reversed(optimizer_loading.layers(optimizer)))

    def add_model(
        self, path: Path, model: Any, *, weights: bool = False, modes: bool = True, without: Collection[str] = ()
    ) -> None:
        """Without `weights`, no parameter's values are read. Views of parameters are no state.

        With `modes`, each submodule's `training` is read, unless the whole model is being evaluated.
        """
        inner = torch_api.unwrapped(model)
        if self._seen.get(id(inner), path) != path:
            self.nodes[path] = Node(Kind.ALIAS, self._seen[id(inner)], None, inner)
            return
        self.reserve(path[0], inner, model)
        self._reads_weights, self._reads_modes = weights, modes and inner.training
        members = {key: each for key, each in self._members(inner).items() if key not in without}
        packages = self._packages | classes.packages_of(type(inner))
        flattened = fsdp_api.is_fsdp1(model)
        self._add_children(path, Node(Kind.OBJECT, inner, None, Kind.WEIGHT), members, packages, flattened)
        self._reads_weights, self._reads_modes = True, False
        held = (tensors.local_values(weight) for weight in inner.parameters())
        self._weights |= {tensors.address(local) for local in held if local is not None} - {0}

    def add_optimizer(self, path: Path, optimizer: Any) -> None:
        """Call it last. Another file holds its state; this is its own attributes, and the weights in its groups."""
        inner = torch_api.innermost(optimizer)
        if isinstance(inner, torch.optim.Optimizer) and not deepspeed_api.flattens(optimizer):
            members = torch_api.optimizer_attributes(inner)
            self._add_children(path, Node(Kind.OBJECT, inner), members, classes.packages_of(type(inner)))
            self._add_stateful((f"{path[0]}{GROUPS}",), optimizer_loading.Groups(inner))

    def add_scheduler(self, path: Path, scheduler: Any) -> None:
        """The framework saves it. It is tracked only if that would put copies in the place of objects that it holds."""
        state = scheduler.state_dict() if objects.has_state_dict(scheduler) else {}
        if isinstance(state, dict) and any(map(objects.has_state_dict, objects.leaves(state))):
            self._add_stateful(path, scheduler)

    def finish(self) -> dict[Path, Node]:
        """Finds the rows of tables and the views of weights, which the walk may have reached before their owners."""
        nodes, context = self.nodes, self._context
        found = [node for node in nodes.values() if node.kind == Kind.TABLE]
        context.constant = {id(each.value): each for each in found if _is_immutable(each)}
        if not context.is_compact:
            return nodes
        weights, rows = cache(self._whole_weights), [table.detail.inner_ids for table in found]
        for path, node in [*nodes.items()]:
            if path not in nodes:
                continue
            if node.kind in (Kind.CONTAINER, Kind.TABLE) and any(id(node.value) in ids for ids in rows):
                node = Node(Kind.ROW, node.value)
            elif node.kind in (Kind.TENSOR, Kind.OPAQUE) and _may_be_a_view(path, node.value):
                node = _as_view_of_weight(node, weights().get(_storage_address(node.value), {}))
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
            kind = Kind.OPAQUE if is_a_credential(path, value) else Kind.PLAIN
            self.nodes[path] = Node(kind, value, None, None, self._is_exact)
            return
        if id(value) in self._seen:
            self.nodes[path] = Node(Kind.ALIAS, self._seen[id(value)], None, value)
            return
        kind = Kind.OPAQUE if id(value) in self._skipped or len(path) > _MAX_DEPTH else self._kind(value, packages)
        if flattened and kind in (Kind.TENSOR, Kind.WEIGHT) and _may_view_the_flat_shard(path, value):
            kind = Kind.OPAQUE
        if kind == Kind.STATEFUL and self._was_created_in_training(path, value):
            kind = Kind.OBJECT  # a resume must create it from its attributes
        if self._is_exact and id(value) not in self._skipped and _must_be_pickled(kind, value):
            data = pickled.dumps(value, self._referable)
            self.nodes[path] = Node(Kind.PICKLED if data else Kind.OPAQUE, value, None, data, not callable(value))
            if data and hasattr(value, "__dict__"):
                self._seen[id(value)] = path
            return
        if isinstance(value, torch.nn.Parameter) or (kind != Kind.OPAQUE and _is_stateful(value)):
            self._seen[id(value)] = self._referable[id(value)] = path
        if kind == Kind.ARRAY and not arrays.is_constant(value):
            self._count_cost(path, "bytes of arrays", value.nbytes)
        if kind not in (Kind.OPAQUE, Kind.MEMBER) and not isinstance(value, tuple | frozenset | numpy.generic):
            self._seen[id(value)] = path
        if kind == Kind.STATEFUL:
            self._add_stateful(path, value)
        elif kind == Kind.CONTAINER and (table := self._table(path, value)):
            self.nodes[path] = table
        elif kind in (Kind.CONTAINER, Kind.OBJECT) and not _is_one_value(value, self._context):
            is_exact, self._is_exact = self._is_exact, self._is_exact and not isinstance(value, torch.nn.Module)
            packages |= classes.packages_of(type(value)) if kind == Kind.OBJECT else frozenset()
            node = Node(kind, value, is_exact=self._is_exact)
            self._add_children(path, node, self._members(value), packages, flattened or fsdp_api.is_fsdp1(value))
            self._is_exact = is_exact
        elif kind == Kind.TENSOR and value.is_leaf and value.grad is not None:  # its optimizer has yet to step
            self.nodes[path] = Node(kind, value, ("grad",))
            self._add((*path, "grad"), value.grad, packages)
        else:
            self.nodes[path] = Node(kind, value, is_exact=self._is_exact and kind != Kind.OPAQUE)

    def _members(self, value: Any) -> Mapping[Any, Any]:
        if not isinstance(value, torch.nn.Module):
            return children_of(value)
        fsdp_api.reshard(value)
        return {**children_of(value), "training": value.training} if self._reads_modes else children_of(value)

    def _add_children(
        self, path: Path, node: Node, children: Mapping[Any, Any], packages: frozenset[str], flattened: bool = False
    ) -> None:
        if node.kind == Kind.OBJECT:
            children = {key: each for key, each in children.items() if not self._is_skipped_name(key)}
        if not isinstance(node.value, torch.nn.Module) and not any(map(is_submodule_key, path)):
            self._count_cost(path, "values one by one", len(children))
        self.nodes[path] = node._replace(keys=tuple(children))
        for key, child in children.items():
            self._add((*path, key), child, packages, flattened)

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
        if not isinstance(key, str):
            return False
        return bool(deepspeed_api.HOOKS.fullmatch(key) or (self._names and self._names.fullmatch(key)))

    def _add_stateful(self, path: Path, value: Any) -> None:
        """The object's state counts as a copy, except for the weights and the objects with state that it refers to."""
        try:
            state = objects.state_of(value)
        except (RuntimeError, NotImplementedError, TypeError, AttributeError):  # not yet set up, or not on this rank
            self.nodes[path] = Node(Kind.OPAQUE, value, None, Kind.STATEFUL, self._is_exact)
            return
        self.nodes[path] = Node(Kind.STATEFUL, value, ("",), None, self._is_exact)
        inner = Walk(replace(self._context, stateful=None), packages=classes.packages_of(type(value)))
        inner._seen, inner._referable, inner._is_exact = dict(self._referable), dict(self._referable), self._is_exact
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
        if _is_stateful(value):
            return Kind.STATEFUL
        return Kind.OBJECT if classes.is_walked(type(value), packages) else Kind.OPAQUE


def _is_stateful(value: Any) -> bool:
    """By its class, as a proxy may answer for any name."""
    return generators.is_generator(value) or objects.has_state_dict(type(value))


def _must_be_pickled(kind: str, value: Any) -> bool:
    if kind == Kind.OBJECT:
        is_usual = isinstance(value, torch.nn.Module | SimpleNamespace | MethodType) or _is_stateful(value)
        return not is_usual and pickled.has_its_own_way(type(value))
    is_a_weight = isinstance(value, torch.Tensor) and (
        tensors.local_values(value) is not None or tensors.is_lazy(value)
    )
    return kind == Kind.OPAQUE and not is_a_weight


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
        weights = enumerate(torch_api.weights_of(value))
        state = {index: value.state[each] for index, each in weights if each in value.state}
        return {**{key: each for key, each in vars(value).items() if key != "step"}, "state": state}
    if isinstance(value, MethodType):
        return {"__self__": value.__self__}
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    slots = [each for base in type(value).__mro__ for each in vars(base).get("__slots__", ()) if each[:2] != "__"]
    return {**{each: getattr(value, each) for each in slots if hasattr(value, each)}, **getattr(value, "__dict__", {})}


def below(nodes: Mapping[Path, Node], path: Path) -> Iterator[Path]:
    """The path itself, and those of all its descendants."""
    yield path
    for key in nodes[path].keys or ():
        yield from below(nodes, (*path, key))


def is_a_credential(path: Path, value: Any) -> bool:
    return isinstance(value, str | bytes) and len(value) < _MAX_CREDENTIAL and _holds_a_credential(name(path), value)


@lru_cache(4096)
def _holds_a_credential(name: str, text: str | bytes) -> bool:
    return bool(credentials.found_in({name: text}))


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
