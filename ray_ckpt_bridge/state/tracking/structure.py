"""The weights, buffers and submodules that training adds, removes, replaces or reshapes.

A framework's file would not load into the model as it is built. So their values are stored with the tracked objects,
its load leaves them out, and they come back once the model is wrapped, as they first came.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ...upstream import fsdp_api, torch_api
from . import graph, paths, tensors
from .graph import Kind
from .paths import Path
from .records import Entries, Nodes, Record, entry_of


class Structure:
    def __init__(self) -> None:
        self.changed: set[Path] = set()  # in this attempt or an earlier one
        self._deleted: set[Path] = set()
        self._forms: dict[Path, Any] = {}
        self._built_at: dict[int, Path] = {}  # by the id of each weight that the job builds
        self._built: list[Any] = []  # weak references, which take an id out again

    def begin(self, nodes: Nodes, late: set[Path]) -> None:
        """Only the first call counts. `late` were made after the point at which the framework loads the weights."""
        if not self._forms:
            self._forms = {path: _form(node.value) for path, node in _parts(nodes) if path not in late}
            weights = {path: node.value for path, node in _parts(nodes) if path not in late and _is_a_weight(node)}
            self._built_at = {id(weight): path for path, weight in weights.items()}
            self._built = [
                weakref.ref(weight, partial(_forget, self._built_at, id(weight))) for weight in weights.values()
            ]

    def with_values(self, nodes: Nodes) -> Nodes:
        """The same nodes, in which each changed weight is a tensor, whose values are read."""
        self._deleted = {path for path in self._forms if path not in nodes and path[:-1] in nodes}
        found = {path for path, node in _parts(nodes) if self._has_changed(path, node)}
        self.changed = {inner for path in found | (self.changed & nodes.keys()) for inner in graph.below(nodes, path)}
        weights = (path for path in self.changed if nodes[path].kind == Kind.WEIGHT)
        readable = [path for path in weights if tensors.local_values(nodes[path].value) is not None]
        return {**nodes, **{path: nodes[path]._replace(kind=Kind.TENSOR) for path in readable}} if readable else nodes

    def _has_changed(self, path: Path, node: graph.Node) -> bool:
        if node.kind in (Kind.OPAQUE, Kind.ALIAS) or fsdp_api.shard_kind(node.value):
            return False
        is_replaced = _is_a_weight(node) and self._built_at.get(id(node.value)) != path
        return is_replaced or self._forms.get(path, False) != _form(node.value)

    def mark(self, nodes: Nodes, record: Record) -> None:
        for path in self.changed & record.entries.keys():
            record.entries[path]["structure"] = True
            if isinstance(weight := nodes[path].value, torch.nn.Parameter):
                record.entries[path]["built_at"] = self._built_at.get(id(weight))
        for path in self._deleted:
            deleted = record.entries.setdefault(path[:-1], entry_of(nodes[path[:-1]], None, record))
            deleted["deleted"] = [*{*deleted.get("deleted", ()), path[-1]}]


def _is_a_weight(node: graph.Node) -> bool:
    return node.kind in (Kind.WEIGHT, Kind.TENSOR) and isinstance(node.value, torch.nn.Parameter)


def _forget(built_at: dict[int, Path], key: int, _: object) -> None:
    built_at.pop(key, None)


def _parts(nodes: Nodes) -> list[tuple[Path, graph.Node]]:
    """Of the models whose weights another file holds."""
    roots = {path[:1] for path, node in nodes.items() if len(path) == 1 and node.detail == Kind.WEIGHT}
    return [(path, node) for path, node in nodes.items() if path[:1] in roots and paths.is_structure(path)]


def _form(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return None if value is None else torch_api.final_class(value)
    if tensors.is_lazy(value):
        return "lazy"
    return value.shape, value.dtype if isinstance(value, torch.nn.Parameter) else None


def is_changed_by(entry: dict[str, Any]) -> bool:
    return bool(entry.get("structure")) or any(isinstance(key, tuple) for key in entry.get("deleted", ()))


@contextmanager
def left_out_of_loads(root: str, model: Any, entries: Entries) -> Iterator[None]:
    """Within it, `load_state_dict` passes over whatever changed its structure, and takes expanded buffers."""
    changed = [path for path, entry in entries.items() if entry.get("structure")]
    changed += [(*path, key) for path, entry in entries.items() for key in entry.get("deleted", ())]
    names = {".".join(key[1] for key in path[1:]) for path in changed if path[0] == root and paths.is_structure(path)}
    inner = torch_api.unwrapped(model)

    def is_changed(name: str) -> bool:
        parts = name.split(".")
        return any(".".join(parts[:end]) in names for end in range(1, len(parts) + 1))

    live = {name: each for name, each in inner.state_dict(keep_vars=True).items() if is_changed(name)} if names else {}
    own = {
        name: each.detach().clone()
        for name, each in live.items()
        if torch.is_tensor(each) and not tensors.is_lazy(each)
    }

    def edit(state: dict[str, Any], prefix: str) -> None:
        for key in [key for key in state if key.startswith(prefix) and is_changed(key.removeprefix(prefix))]:
            if key.removeprefix(prefix) not in live:
                del state[key]
        state.update({prefix + name: each for name, each in own.items()})

    with torch_api.before_loading(inner, edit), _without_expanded_buffers(inner):
        yield


@contextmanager
def _without_expanded_buffers(model: Any) -> Iterator[None]:
    """torch cannot copy into one. If training changed its values, they are tracked."""
    found = [
        (module, name, each)
        for module in model.modules()
        for name, each in module.named_buffers(recurse=False)
        if tensors.is_expanded(each)
    ]
    for module, name, each in found:
        setattr(module, name, each.contiguous())
    try:
        yield
    finally:
        for module, name, each in found:
            if tensors.copy_into(each, getattr(module, name)):
                setattr(module, name, each)
