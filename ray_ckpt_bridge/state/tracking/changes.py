"""What differs from the start of training."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from itertools import compress
from pathlib import PurePath
from typing import Any

import torch
import xxhash

from ...upstream import fsdp_api, torch_api
from .. import classes, generators, objects
from . import arrays, clocks, graph, paths, pickled, tensors
from .graph import Kind, Node, below
from .paths import Path, in_state_dict
from .records import Entries, Nodes, Record, entry_of, fingerprint_of, option_of, pack_tables
from .structure import Structure
from .watcher import AttributeWatcher

# Why something that changed is left out.
CLOCKS, CREDENTIALS, TEXT = "clock readings", "credentials", "text that the set-up gives"
OBJECTS, FLAGS = "objects that cannot be saved", "booleans that may mean that such an object exists"
_HOOK_FLAG = re.compile(r"_\w*hooks?_\w+")  # flags that Transformers sets on a model, with no hook handle beside them


class ChangeTracker:
    """Call `begin`, let the objects set themselves up, call `set_up`, and then `record` at every save."""

    def __init__(self, nodes: Nodes, context: graph.Context) -> None:
        """`nodes` are those of the job as it was built. Later ones may depend on the step that training starts at."""
        self._built_types, self._context = {path: _type_of(node) for path, node in nodes.items()}, context
        self.always: set[Path] = set()  # stored by every save, such as what an earlier attempt changed
        self.settings: dict[Path, Any] = {}  # the fingerprints of the plain values that the set-up assigned
        self.watcher, self.structure = AttributeWatcher(), Structure()
        self._created: set[Path] = set()  # by an earlier attempt's training, so that a resume will not find them

    def begin(self, nodes: Nodes, wrapped: Collection[str] = ()) -> None:
        """The roots `wrapped` were wrapped for distribution since they were built, which counts as no change."""
        roots = {path[0] for path in self._built_types}.difference(wrapped)
        self.structure.begin(nodes, {path for path in nodes if path[0] in roots and path not in self._built_types})
        self.always |= {
            path for path, node in nodes.items() if path[0] in roots and self._built_types.get(path) != _type_of(node)
        }
        self._fingerprints = {path: fingerprint_of(path, node) for path, node in nodes.items()}
        self._versions = {path: _version(node) for path, node in _of_kind(nodes, Kind.TENSOR)}
        holders = _of_kind(nodes, Kind.OBJECT, Kind.CONTAINER)
        is_watched = (len(path) == 1 and not isinstance(node.value, torch.optim.Optimizer) for path, node in holders)
        self.watcher.roots = {path: node.value for path, node in compress(holders, is_watched)}
        self.watcher.sample(is_training=False)

    def set_up(self, nodes: Nodes) -> None:
        self._set_up_types = {path: _type_of(node) for path, node in nodes.items()}  # what a resume will find
        self._shapes = {path: (id(node.value), node.value.shape) for path, node in _of_kind(nodes, Kind.TENSOR)}
        self._keys = {path: node.keys for path, node in _of_kind(nodes, Kind.CONTAINER) if isinstance(node.value, dict)}
        self._context.stateful = {
            path: kind for path, (node, kind) in self._set_up_types.items() if node == Kind.STATEFUL
        }
        self._options = {path: option_of(node.value) for path, node in _of_kind(nodes, Kind.CONTAINER, Kind.TABLE)}
        self._opaque_fingerprints = {
            path: fingerprint_of(path, node)
            for path, node in _of_kind(nodes, Kind.OPAQUE, Kind.PICKLED)
            if in_state_dict(path) or node.is_exact
        }
        for path, node in nodes.items():
            if node.kind == Kind.OPAQUE:
                if isinstance(node.value, dict | set) and not in_state_dict(path):
                    self.always.add(path)  # its keys are objects, so it is not walked, and the log must name it
            elif node.kind == Kind.TENSOR and self._versions.get(path) != _version(node):
                self.always.add(path)  # even with the same values: on a resume, the set-up would write others
            elif path in self.always or self._fingerprints.get(path) != fingerprint_of(path, node):
                self.always.add(path)  # even if training changes it back: on a resume, the set-up runs again
                if _is_a_value(node) and not node.is_exact:
                    self.settings[path] = fingerprint_of(path, node)
        self.watcher.sample(is_training=False)

    def restored(self, entries: Entries, done: dict[Path, Any]) -> None:
        """`done` holds the values that a resume has restored from these entries."""
        self.always |= entries.keys()
        self._created |= {path for path, entry in entries.items() if entry.get("created")}
        for path in entries.keys() & done.keys():
            if (entry := entries[path])["kind"] == Kind.CLOCK:
                self.watcher.restored(path, done[path], clocks.Timestamp(entry["clock"], entry["ahead"]))
            elif type(done[path]) in (int, float):
                self.watcher.restored(path, done[path], None)
        self.watcher.sample(is_training=False)

    def record(self, nodes: Nodes, wanted: Callable[[Path, Node], bool], agree: Callable[..., Any]) -> Record:
        """All ranks call it. `wanted` selects nodes to store although they have not changed."""
        self.watcher.sample()
        nodes = self.structure.with_values(nodes)
        fingerprints = {path: fingerprint_of(path, node) for path, node in nodes.items()}
        changed = {
            path
            for path, node in nodes.items()
            if path in self.always or fingerprints[path] != self._fingerprints.get(path) or wanted(path, node)
        }
        new: set[Path] = set()  # what a resume will not find
        for path, node in nodes.items():
            is_found = self._set_up_types.get(path) == _type_of(node) and path not in self._created
            if len(path) > 1 and (path[:-1] in new or not is_found):
                new.add(path)
        changed |= new | self.structure.changed
        for path, node in _of_kind(nodes, Kind.ALIAS):
            if wanted(path, node) and len(node.value) > 1 and nodes[node.value].kind not in (Kind.WEIGHT, Kind.OPAQUE):
                changed.update(() if isinstance(node.detail, torch.nn.Module) else below(nodes, node.value))
        # If one shard is stored, all are, as another number of workers splits them anew.
        shards = [path for path, node in _of_kind(nodes, Kind.TENSOR) if fsdp_api.shard_kind(node.value)]
        mine = [paths.text(path) for path in shards if path in changed]
        on_any_rank = set(agree("what changed", mine, lambda each: [*set().union(*each)]))
        changed.update(path for path in shards if paths.text(path) in on_any_rank)
        _add_dependents(changed, nodes)
        record = Record()
        record.constants = _constants({path: fingerprints[path] for path in nodes if path not in changed}, nodes)
        changed -= (dropped := self._unrestorable(nodes, fingerprints, changed, new, record))
        for path, node in nodes.items():
            if path in changed and (entry := self._entry(path, node, fingerprints[path], record)):
                record.entries[path] = entry
                if "option" in entry and entry["option"] != self._options.get(path, entry["option"]):
                    entry["option_changed"] = True  # otherwise the option that the resumed job builds it with applies
                entry |= self._origin(path, node, is_new=path in new)
        self._note_deletions(nodes, dropped, record)
        self.structure.mark(nodes, record)
        pack_tables(record, nodes)
        return record

    def _origin(self, path: Path, node: Node, *, is_new: bool) -> dict[str, Any]:
        """What a resume must know in order to tell what training did from what the new job builds otherwise."""
        if is_new or in_state_dict(path):
            return {"created": True} if is_new and path[:-1] in self._set_up_types else {}
        if node.kind == Kind.TENSOR and path in self._shapes:
            built, shape = self._shapes[path]
            return {"built": tuple(shape), "is_same": built == id(node.value)}
        if (
            node.keys is not None
            and (keys := self._keys.get(path)) is not None
            and not graph.is_keyed_by_objects(node.value)
        ):
            return {"deleted": [key for key in keys if key not in node.value]}
        return {}

    def _note_deletions(self, nodes: Nodes, dropped: set[Path], record: Record) -> None:
        """Of attributes. None is deleted beside a dropped one, as the code that creates that again may need it."""
        incomplete = {path[:-1] for path in dropped}
        for path in self._set_up_types:
            parent, key = path[:-1], path[-1]
            if path in nodes or parent not in nodes or parent in incomplete or in_state_dict(path):
                continue
            if (_tracks_deletion(nodes[parent]) or _is_a_modules_table(nodes[parent], key)) and _type_of(
                nodes[parent]
            ) == self._set_up_types[parent]:
                entry = record.entries.setdefault(parent, entry_of(nodes[parent], None, record))
                entry.setdefault("deleted", []).append(key)

    def _entry(self, path: Path, node: Node, fingerprint: Any, record: Record) -> dict[str, Any] | None:
        if node.is_exact and node.kind in (Kind.OPAQUE, Kind.PICKLED):
            is_text, is_as_set_up = (
                isinstance(node.value, str | bytes),
                self._opaque_fingerprints.get(path) == fingerprint,
            )
            if node.kind == Kind.OPAQUE and not is_text:
                record.refused.append(paths.text(path))
            elif not is_as_set_up:  # whatever its name, as no resumed job could bring it
                return entry_of(Node(Kind.PLAIN, node.value) if is_text else node, fingerprint, record)
            elif is_text or pickled.holds_a_credential(node.value):
                record.leave_out(path, CREDENTIALS)
                return {"kind": Kind.OPAQUE} if in_state_dict(path) else None
        if node.kind == Kind.OPAQUE:
            if graph.is_a_credential(path, node.value):
                record.leave_out(path, CREDENTIALS)
            elif not (isinstance(node.value, torch.Tensor) or in_state_dict(path) or node.detail == Kind.ALIAS):
                record.leave_out(path, OBJECTS)
            return {"kind": Kind.OPAQUE} if in_state_dict(path) else None
        if node.kind == Kind.PLAIN and not node.is_exact and (timestamp := self.watcher.timestamp(path, node.value)):
            record.leave_out(path, CLOCKS)
            return {"kind": Kind.CLOCK, **clocks.entry(timestamp, node.value)}
        if path not in self.settings or self.settings[path] != fingerprint or in_state_dict(path):
            return entry_of(node, fingerprint, record)
        if node.kind == Kind.ARRAY:  # the next set-up will map it again
            return None
        if _is_text(node):  # such as a path or a login
            record.leave_out(path, TEXT)
            return None
        return entry_of(node, fingerprint, record) | {"setting": True}

    def _unrestorable(
        self, nodes: Nodes, fingerprints: dict[Path, Any], changed: set[Path], new: set[Path], record: Record
    ) -> set[Path]:
        """The paths to drop, as they hold an object that a resume can neither find nor create, such as a hook.

        Booleans that may mean "already created" are dropped with the object, so that the job's code creates it again.
        """

        def is_in_a_copied_module(path: Path) -> bool:
            """A resume creates a new module as a copy of any existing one of its class."""
            holders = [nodes[path[:end]] for end in range(2, len(path)) if path[:end] in new]
            return any(isinstance(each.value, torch.nn.Module) and _type_of(each) in found for each in holders)

        def can_be_created(path: Path) -> bool:
            value, holder = nodes[path].value, nodes[path[:-1]]
            if isinstance(value, defaultdict) and path[:-1] in new and _has_own_state(holder.value):
                return value.default_factory in classes.FACTORIES.values() or holder.kind == Kind.STATEFUL
            return _can_be_created(nodes[path])

        found, tops, dropped = set(self._set_up_types.values()), set(), set()
        for path in changed:
            node = nodes[path]
            if node.kind == Kind.OPAQUE and node.is_exact:
                continue
            if node.kind == Kind.OPAQUE and in_state_dict(path):  # `load_state_dict` gets the set-up's value
                if self._opaque_fingerprints.get(path) == fingerprints[path] or graph.is_a_credential(path, node.value):
                    continue
            elif path not in new or can_be_created(path) or is_in_a_copied_module(path):
                continue
            if in_state_dict(path) and nodes[path[: path.index("")]].kind == Kind.STATEFUL:
                record.refused.append(paths.text(path))
                continue
            # Drop the whole holder: a list cannot have a gap, and a new object would lack this attribute for good.
            while len(path) > 2 and (path[:-1] in new or isinstance(nodes[path[:-1]].value, list | tuple | deque)):
                path = path[:-1]
            tops.add(path)
        for top in tops:
            dropped.update(whole := [*below(nodes, top)])
            held = [nodes[path] for path in whole]
            if nodes[top[:-1]].is_exact or any(
                node.kind == Kind.OBJECT and _has_own_state(node.value) for node in held
            ):
                record.refused.append(paths.text(top))
            elif any(node.kind in (Kind.TENSOR, Kind.ARRAY, Kind.STATEFUL) for node in held):
                record.lost.append(paths.text(top))
            elif not isinstance(nodes[top].value, torch.Tensor):
                record.leave_out(top, CREDENTIALS if graph.is_a_credential(top, held[0].value) else OBJECTS)
            for flag in ((*top[:-1], key) for key in nodes[top[:-1]].keys or ()):
                if flag in changed and type(nodes[flag].value) is bool and self.watcher.may_mean_created(flag, top[-1]):
                    dropped.add(flag)
                    record.leave_out(flag, FLAGS)
        return dropped | {path for path in changed if _is_a_flag_of_transformers(nodes, path)}


def _of_kind(nodes: Nodes, *kinds: str) -> list[tuple[Path, Node]]:
    return [(path, node) for path, node in nodes.items() if node.kind in kinds]


def _add_dependents(changed: set[Path], nodes: Nodes) -> None:
    """A `state_dict` is stored whole, a tensor with its gradient, a table with its rows, and each with its aliases."""
    wholes = [[*below(nodes, path)] for path, node in _of_kind(nodes, Kind.STATEFUL, Kind.TENSOR) if node.keys]
    count = None
    while count != len(changed):
        count = len(changed)
        for whole in wholes:
            if not changed.isdisjoint(whole):
                changed.update(whole)
        changed |= _sharing_rows(nodes, changed)
        changed |= {path for path, node in _of_kind(nodes, Kind.ALIAS) if node.value in changed}


def _sharing_rows(nodes: Nodes, some: set[Path]) -> set[Path]:
    """The tables and rows among `some`, and those that have a container in common with them."""
    data = dict(_of_kind(nodes, Kind.ROW, Kind.TABLE))
    found = data.keys() & some
    for table in (path for path, node in data.items() if found and node.kind == Kind.TABLE and node.detail.inner_ids):
        parts = data[table].detail.inner_ids
        group = {
            path
            for path, node in data.items()
            if (id(node.value) in parts if node.kind == Kind.ROW else not parts.isdisjoint(node.detail.inner_ids))
        }
        found |= group if group & found else set()
    return found


def constants(nodes: Nodes, changed: Collection[Path]) -> dict[str, str]:
    """As `Record.constants`."""
    left = {path: fingerprint_of(path, node) for path, node in _of_kind(nodes, Kind.TENSOR) if path not in changed}
    return _constants(left, nodes)


def _constants(fingerprints: dict[Path, Any], nodes: Nodes) -> dict[str, str]:
    digests: dict[str, Any] = {}
    for path, fingerprint in fingerprints.items():
        if nodes[path].kind == Kind.TENSOR:
            digests.setdefault(paths.text(path[:2]), xxhash.xxh3_64()).update(fingerprint[0].encode())
    return {name: digest.hexdigest() for name, digest in digests.items()}


def _tracks_deletion(holder: Node) -> bool:
    """Not a module's plain attributes, which sharding and hooks delete and add as they work."""
    return holder.kind == Kind.OBJECT and not isinstance(holder.value, torch.nn.Module)


def _is_a_modules_table(holder: Node, key: Any) -> bool:
    return isinstance(holder.value, torch.nn.Module) and isinstance(key, tuple)


def _is_a_value(node: Node) -> bool:
    if node.kind == Kind.ARRAY:
        return arrays.is_constant(node.value)
    return node.kind in (Kind.PLAIN, Kind.CONTAINER, Kind.TABLE)


def _is_text(node: Node) -> bool:
    if node.kind in (Kind.CONTAINER, Kind.TABLE) and node.keys is None:
        return {*map(type, node.value.values() if isinstance(node.value, dict) else node.value)} == {str}
    return isinstance(node.value, str | bytes | PurePath | torch.device)


def _is_a_flag_of_transformers(nodes: Nodes, path: Path) -> bool:
    if type(nodes[path].value) is not bool or not _HOOK_FLAG.fullmatch(str(path[-1])):
        return False
    holder = nodes[path[:-1]].value
    return isinstance(holder, torch.nn.Module) and "transformers" in classes.packages_of(type(holder))


def _has_own_state(value: Any) -> bool:
    return objects.has_state_dict(type(value)) and not isinstance(value, torch.nn.Module)


def _can_be_created(node: Node) -> bool:
    if node.kind == Kind.OBJECT:
        return type(node.value).__new__ is object.__new__ or type(node.value).__name__ == "SimpleNamespace"
    if node.kind == Kind.TENSOR:
        return not fsdp_api.shard_kind(node.value)
    return node.kind != Kind.OPAQUE and (node.kind != Kind.STATEFUL or generators.is_generator(node.value))


def _type_of(node: Node) -> tuple[str, type | None]:
    if node.kind == Kind.OPAQUE and node.detail == Kind.STATEFUL:  # its `state_dict` does not work yet
        return Kind.STATEFUL, type(node.value)
    if isinstance(node.value, torch.nn.Parameter) and node.kind in (Kind.WEIGHT, Kind.TENSOR):
        return Kind.TENSOR, torch.nn.Parameter
    return node.kind, None if node.kind in (Kind.PLAIN, Kind.ALIAS) else torch_api.final_class(node.value)


def _version(node: Node) -> tuple[int, int, int]:
    local = tensors.values_of(node.value)
    return id(node.value), tensors.address(local), 0 if node.value.is_inference() else node.value._version
