"""Nodes as a record of plain values that `weights_only` can load, and their fingerprints."""

import pickle
import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
import xxhash

from ...upstream import fsdp_api, torch_api
from .. import classes, devices
from . import arrays, graph, paths, plain_data, tensors
from .graph import Kind, Node, below
from .paths import Path, in_state_dict

Nodes = dict[Path, Node]
Entries = dict[Path, dict[str, Any]]
_COPIED = 64 << 20  # bytes of tensors that a copy of a record holds, the smallest first


@dataclass
class Record:
    entries: Entries = field(default_factory=dict)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)  # by the key of their contents
    slices: dict[str, dict[str, Any]] = field(default_factory=dict)  # of the model's sharded weights, by name
    own: dict[str, Any] = field(default_factory=dict)  # what is no node: see `replicas` and `gradients`
    constants: dict[str, str] = field(default_factory=dict)  # digests of the tensors that are left out
    left_out: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # names, by the reason
    lost: list[str] = field(default_factory=list)  # left out although they hold tensors, as they may be caches
    refused: list[str] = field(default_factory=list)  # certainly state, which a resume could not create again

    def leave_out(self, path: Path, reason: str) -> None:
        """The name is the same for all items of a list, and for all layers of a model."""
        self.left_out[reason].add(re.sub(r"\.\d+(?=\.|$)", ".*", paths.text(path)))


def fingerprint_of(path: Path, node: Node) -> Any:
    kind, value = node.kind, node.value
    if kind == Kind.PLAIN:
        return (type(value), value) if isinstance(value, str | bytes | int) else repr(value)
    if kind == Kind.TENSOR:
        return tensors.fingerprint(tensors.values_of(value)), value.requires_grad
    if kind == Kind.WEIGHT:
        return value.requires_grad
    if kind == Kind.ARRAY:
        return arrays.fingerprint(value)
    if kind == Kind.TABLE:
        return type(value), option_of(value), node.detail.digest
    if kind == Kind.ROW:  # its table has the digest
        return kind, id(value)
    if kind == Kind.VIEW:
        return node.detail
    if kind == Kind.PICKLED:
        return kind, type(value), _digest_of_pickle(value)
    if kind == Kind.CONTAINER:
        return type(value), option_of(value), node.keys if node.keys is not None else repr(plain_data.items(value))
    if kind == Kind.OPAQUE and graph.is_a_credential(path, value):
        return kind, hash(value)
    if kind == Kind.OPAQUE and in_state_dict(path):
        return kind, type(value), _digest_of_pickle(value)
    return kind, value if kind in (Kind.ALIAS, Kind.MEMBER) else torch_api.final_class(value)


def _digest_of_pickle(value: Any) -> str | None:
    try:
        return xxhash.xxh3_128_hexdigest(pickle.dumps(value))
    except Exception:  # such as a local function or a lock, which has no state to lose
        return None


def entry_of(node: Node, fingerprint: Any, record: Record) -> dict[str, Any]:
    kind, value = node.kind, node.value
    entry: dict[str, Any] = {"kind": kind}
    if kind in (Kind.PLAIN, Kind.ALIAS):
        return entry | plain_data.entry(value)
    if kind in (Kind.ROW, Kind.VIEW):
        return entry | (node.detail or {})
    if kind == Kind.OPAQUE:
        return entry
    if kind == Kind.PICKLED:
        data = torch.frombuffer(bytearray(node.detail), dtype=torch.uint8)
        record.tensors[key := tensors.key(data)] = data
        return entry | {"key": key}
    if kind == Kind.WEIGHT:
        return entry | {"trained": value.requires_grad}
    if kind == Kind.ARRAY:
        entry |= {"dtype": value.dtype.str, "shape": value.shape if isinstance(value, numpy.ndarray) else None}
        if place := arrays.file_location(value):
            return entry | {"place": place}
        local = arrays.as_bytes(value)
        record.tensors[key := tensors.key(local)] = local
        return entry | {"key": key}
    if kind == Kind.TENSOR:
        local = tensors.values_of(value)
        on_host = local.device.type == "cpu"
        record.tensors[key := fingerprint[0] if on_host and fingerprint else tensors.key(local)] = local
        is_weight, trained = isinstance(value, torch.nn.Parameter), value.requires_grad and value.is_leaf
        shard = fsdp_api.shard_kind(value)
        entry |= {"dtype": value.dtype, "device": devices.name_of(local)} | (
            {} if shard or is_weight or type(value) is torch.Tensor else _class(value)
        )
        return entry | {"key": key, "host": on_host, "weight": is_weight, "trained": trained, "shard": shard}
    entry |= {**_class(value), "keys": node.keys}
    if kind == Kind.MEMBER:
        entry["name"] = value.name
    elif kind == Kind.STATEFUL:
        entry["host"] = not isinstance(value, torch.Generator) or value.device.type == "cpu"
    elif kind in (Kind.CONTAINER, Kind.TABLE):
        entry["items"] = plain_data.items(value) if kind == Kind.CONTAINER and node.keys is None else None
        if graph.is_keyed_by_objects(value):
            entry["pairs"] = True
        entry["option"] = option_of(value)
    return entry


def _class(value: Any) -> dict[str, str]:
    return {"class": classes.name_of(torch_api.final_class(value))}


def option_of(container: Any) -> Any:
    """The name of a defaultdict's factory, or a deque's `maxlen`."""
    if isinstance(container, defaultdict):
        return getattr(container.default_factory, "__name__", None)
    return container.maxlen if isinstance(container, deque) else None


def pack_tables(record: Record, nodes: Nodes) -> None:
    if found := [path for path, entry in record.entries.items() if entry["kind"] in (Kind.ROW, Kind.TABLE)]:
        contents = [
            nodes[path].value if nodes[path].kind == Kind.ROW else plain_data.items(nodes[path].value) for path in found
        ]
        packed = torch.frombuffer(plain_data.packed(contents), dtype=torch.uint8)
        record.tensors[key := tensors.key(packed)] = packed
        for index, path in enumerate(found):
            record.entries[path] |= {"key": key, "index": index}


def copy_of(nodes: Nodes) -> Record:
    """All that can be stored of these nodes as they are now, changed or not, but for shards and large tensors."""
    record, sizes = Record(), {path: _size(node) for path, node in nodes.items()}
    kept = {*_smallest({path: size for path, size in sizes.items() if size})}
    left = {path for path, size in sizes.items() if size and path not in kept}
    for whole in {path[: path.index("")] for path in left if in_state_dict(path)}:
        left.update(below(nodes, whole))
    for path, node in nodes.items():
        if path not in left and (node.kind != Kind.OPAQUE or in_state_dict(path)):
            record.entries[path] = entry_of(node, None, record)
    pack_tables(record, nodes)
    return frozen(record)


def part_of(entries: Entries, is_wanted: Callable[[Path], bool]) -> Entries:
    """The wanted ones, each with all of its `state_dict` or its items."""
    tops = {path[: path.index("")] if in_state_dict(path) else path for path in entries if is_wanted(path)}
    wholes = {top for top in tops if entries[top]["kind"] != Kind.OBJECT}
    return {
        path: entry
        for path, entry in entries.items()
        if path in tops or any(path[:end] in wholes for end in range(1, len(path)))
    }


def add_earlier(record: Record, earlier: Record) -> Entries:
    """The entries that take what `record` holds back to the copy `earlier`. Their tensors are added to `record`."""
    changed = {path for path, entry in record.entries.items() if entry["kind"] not in (Kind.CLOCK, Kind.OPAQUE)}
    entries = part_of(earlier.entries, changed.__contains__)
    entries |= {
        path: {**entries[path], "setting": True}
        for path in changed & entries.keys()
        if record.entries[path].get("setting")
    }
    for path in [path for path, entry in entries.items() if entry["kind"] == Kind.PICKLED and path not in changed]:
        entries[path] = {"kind": Kind.OPAQUE}  # the record leaves it out, as it holds a credential
    for path in changed:
        parent = earlier.entries.get(path[:-1])
        if parent and parent["kind"] == Kind.OBJECT and path[-1] not in parent["keys"] and not in_state_dict(path):
            deleted = entries.get(path[:-1], parent).get("deleted", [])
            entries[path[:-1]] = {**parent, "deleted": [*deleted, path[-1]]}
    record.tensors |= {entry["key"]: earlier.tensors[entry["key"]] for entry in entries.values() if "key" in entry}
    return entries


def frozen(record: Record) -> Record:
    """With copies of its smaller tensors, so that training may go on."""
    for key in _smallest({key: each.numel() * each.element_size() for key, each in record.tensors.items()}):
        record.tensors[key] = record.tensors[key].to("cpu", copy=True)
    return record


def _size(node: Node) -> float:
    if node.kind == Kind.TENSOR:
        return float("inf") if fsdp_api.shard_kind(node.value) else node.value.numel() * node.value.element_size()
    return node.value.nbytes if node.kind == Kind.ARRAY and not arrays.file_location(node.value) else 0


def _smallest(sizes: dict[Any, float]) -> list[Any]:
    order, total = sorted(sizes, key=sizes.__getitem__), 0.0
    return [key for key in order if (total := total + sizes[key]) <= _COPIED]


def differences(nodes: Nodes, entries: Entries, skipped: Collection[Path]) -> list[Path]:
    """The stored tensors and plain values that these nodes do not hold. What was cast since is not compared."""

    def differs(entry: dict[str, Any], node: Node | None) -> bool:
        if node is None or node.kind in (Kind.OPAQUE, Kind.ALIAS, Kind.VIEW, Kind.WEIGHT, Kind.ROW):
            return node is None
        if entry["kind"] == Kind.TENSOR and node.kind == Kind.TENSOR:
            return entry.get("dtype") == node.value.dtype and entry["key"] != tensors.key(tensors.values_of(node.value))
        now = entry_of(node, None, Record())
        if entry["kind"] == Kind.PLAIN:
            first, again = entry["value"], now.get("value", node)
            return first != again and (first == first or again == again) and entry.get("class") != "torch.device"
        if entry["kind"] == Kind.CONTAINER:  # its children have entries of their own
            return not isinstance(node.value, dict) and len(entry["keys"] or entry["items"] or ()) != len(node.value)
        return entry.get("key") != now.get("key") and "key" in entry

    kinds, left = (Kind.PLAIN, Kind.TENSOR, Kind.ARRAY, Kind.CONTAINER), set(skipped)
    return [
        path
        for path, entry in entries.items()
        if entry["kind"] in kinds
        and path[-1] != "training"
        and left.isdisjoint(path[:end] for end in range(1, len(path) + 1))
        and differs(entry, nodes.get(path))
    ]
