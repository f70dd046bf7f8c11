"""Everything that can be reached from some named objects, as one flat table in the order of a depth-first walk."""

import enum
import re
import time
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from .. import objects, torch_api
from ..randomness import generators
from . import classes, tensors

Path = tuple[Any, ...]
PLAIN, TENSOR, WEIGHT, ARRAY, MEMBER = "plain", "tensor", "weight", "array", "member"
CONTAINER, OBJECT, STATEFUL, ALIAS, OPAQUE = "container", "object", "stateful", "alias", "opaque"
_SCALARS = {type(None), bool, int, float, str, bytes, torch.dtype}
_LONG = 64  # items, above which a container of scalars is one value
_DEEP = 100  # steps from a root, after which the walk gives up
_SECRET = re.compile(r"token|secret|passw|credential|auth|cookie|key$", re.IGNORECASE)
_TIMER = re.compile(r"time|clock|start|beg[ai]n|since|^_*(t\d?|tic|last|prev)$", re.IGNORECASE)
_IMPORTED = time.time(), time.monotonic()


class Node(NamedTuple):
    kind: str
    value: Any
    keys: tuple[Any, ...] | None = None  # of its children, whose paths are its own and one of these


class Walk:
    def __init__(
        self, skipped: Iterable[Any] = (), names: re.Pattern[str] | None = None, packages: Collection[str] = ()
    ) -> None:
        """`skipped` objects, and attributes with these `names`, are left alone. See `classes.belongs` for the rest."""
        self.nodes: dict[Path, Node] = {}
        self._skipped = {id(each) for each in skipped if each is not None}
        self._names, self._packages = names, frozenset(packages)
        self._seen: dict[int, Path] = {}
        self._weights: set[int] = set()  # addresses
        self._reads_weights = True

    def add(self, path: Path, value: Any, *, is_root: bool = True) -> None:
        """A root is looked into whatever package it comes from."""
        self._add(path, value, self._packages | classes.packages_of(type(value)) if is_root else self._packages)

    def add_named(self, path: Path, value: Any) -> None:
        """What the user names is taken even if it would be left alone, as a loader is."""
        if objects.has_state_dict(value) and not isinstance(value, torch.nn.Module):
            self._seen[id(value)] = path
            self._add_stateful(path, value)
        else:
            self._skipped.discard(id(value))
            self.add(path, value)

    def add_model(self, path: Path, model: Any, *, weights: bool, flattened: bool) -> None:
        """Without `weights`, only whether each is trained is looked at. Other views of them are no state."""
        self._reads_weights = weights
        self._add(path, model, self._packages, flattened)
        self._reads_weights = True
        held = (tensors.held(weight) for weight in model.parameters())
        self._weights = {tensors.address(local) for local in held if local is not None} - {0}

    def _add(self, path: Path, value: Any, packages: frozenset[str], flattened: bool = False) -> None:
        if type(value) in _SCALARS:
            self.nodes[path] = Node(
                OPAQUE if _is_a_timer(path[-1], value) or _is_secret(path[-1], value) else PLAIN, value
            )
            return
        if id(value) in self._seen:
            self.nodes[path] = Node(ALIAS, self._seen[id(value)])
            return
        kind = OPAQUE if id(value) in self._skipped or len(path) > _DEEP else self._kind(value, packages)
        if kind in (TENSOR, WEIGHT) and flattened and not torch_api.is_flat_shard(value) and _is_weight(path[-1]):
            kind = OPAQUE
        if kind not in (OPAQUE, MEMBER) and not isinstance(value, tuple | frozenset | numpy.generic):
            self._seen[id(value)] = path
        if kind == STATEFUL:
            self._add_stateful(path, value)
        elif kind in (CONTAINER, OBJECT) and not _is_one_value(value):
            if isinstance(value, torch.nn.Module):
                torch_api.reshard(value)
                flattened |= torch_api.is_fsdp1(value)
            children = children_of(value)
            if kind == OBJECT:
                packages |= classes.packages_of(type(value))
                children = {key: each for key, each in children.items() if not self._is_left_alone(key)}
            self.nodes[path] = Node(kind, value, tuple(children))
            for key, child in children.items():
                self._add((*path, key), child, packages, flattened)
        elif kind == TENSOR and value.is_leaf and value.grad is not None:  # its optimizer has yet to step
            self.nodes[path] = Node(kind, value, ("grad",))
            self._add((*path, "grad"), value.grad, packages)
        else:
            self.nodes[path] = Node(kind, value)

    def _is_left_alone(self, key: Any) -> bool:
        return isinstance(key, str) and bool(self._names and self._names.fullmatch(key))

    def _add_stateful(self, path: Path, value: Any) -> None:
        """Its state is a copy that stands alone, so nothing in it is an alias of what is outside."""
        try:
            state = objects.state_of(value)
        except (RuntimeError, NotImplementedError, TypeError, AttributeError):  # not yet set up, or not on this rank
            self.nodes[path] = Node(OPAQUE, value)
            return
        self.nodes[path] = Node(STATEFUL, value, ("",))
        inner = Walk(packages=classes.packages_of(type(value)))
        inner.add((*path, ""), state)
        self.nodes |= inner.nodes

    def _kind(self, value: Any, packages: frozenset[str]) -> str:
        if isinstance(value, torch.Tensor):
            is_weight = isinstance(value, torch.nn.Parameter)
            if is_weight and not self._reads_weights:
                return WEIGHT
            local = tensors.held(value)
            return OPAQUE if local is None or tensors.address(local) in self._weights else TENSOR
        if isinstance(value, numpy.ndarray | numpy.generic):
            return OPAQUE if value.dtype.kind not in "biufc" else ARRAY
        if isinstance(value, enum.Enum):
            return MEMBER
        if isinstance(value, dict | set | frozenset):
            return CONTAINER if all(map(_is_key, value)) else OPAQUE
        if isinstance(value, list | tuple | deque):
            return CONTAINER
        if isinstance(value, torch.nn.Module | MethodType | partial | SimpleNamespace):
            return OBJECT
        if isinstance(value, type | DataLoader | Dataset | Sampler) or classes.package(type(value)) == "datasets":
            return OPAQUE
        # By its class, as a proxy may answer for any name.
        if generators.is_one(value) or objects.has_state_dict(type(value)):
            return STATEFUL
        return OBJECT if classes.belongs(type(value), packages) else OPAQUE


def children_of(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        return dict(dict.items(value) if classes.is_framework(type(value)) else value.items())  # ZeRO-3's would gather
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, torch.nn.Module):
        return torch_api.members(value)
    if isinstance(value, MethodType):
        return {"__self__": value.__self__}
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
    return {**{name: getattr(value, name) for name in slots if hasattr(value, name)}, **getattr(value, "__dict__", {})}


def text(path: Path) -> str:
    return ".".join(str(key[-1] if isinstance(key, tuple) and key else key) for key in path if key != "")


def _is_key(key: Any) -> bool:
    return type(key) in _SCALARS or (type(key) is tuple and all(map(_is_key, key)))


def _is_weight(key: Any) -> bool:
    """Under FSDP1, any tensor but a buffer may be a view of the flat shard."""
    return not (isinstance(key, tuple) and key[0] == "_buffers")


def _is_one_value(value: Any) -> bool:
    if isinstance(value, set | frozenset):
        return True
    if not isinstance(value, dict | list | tuple | deque) or len(value) <= _LONG:
        return False
    return _SCALARS.issuperset(map(type, value.values() if isinstance(value, dict) else value))


def _is_secret(name: Any, value: Any) -> bool:
    return isinstance(value, str | bytes) and bool(_SECRET.search(str(name)))


def _is_a_timer(name: Any, value: Any) -> bool:
    """A reading of a clock means nothing in another process. A monotonic one is told from a number by its name."""
    if type(value) is not float:
        return False
    return _IMPORTED[0] - 3600 <= value <= time.time() + 30 * 86400 or (
        _IMPORTED[1] <= value <= time.monotonic() and bool(_TIMER.search(str(name)))
    )
