"""How two checkpoints differ, from their manifests alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...core.manifest import FileEntry, Manifest, plain
from .. import origin

Pairs = dict[str, tuple[Any, Any]]  # the first checkpoint's value and the second's; None where it has none
_FACTS = ("step", "stage", "max_steps", "world_size", "layout", "resumable", "finished", "best_step")


@dataclass(frozen=True)
class Difference:
    facts: Pairs
    model: Pairs
    arguments: Pairs
    versions: Pairs
    metrics: Pairs
    files: Pairs  # the sizes of those whose contents differ
    unknown: list[str]  # files of equal size that have no hashes to compare

    def __bool__(self) -> bool:
        return any(vars(self).values())


def between(first: Manifest, second: Manifest) -> Difference:
    ones, others = ({entry.path: entry for entry in manifest.files} for manifest in (first, second))
    same = {path: _is_same(ones.get(path), others.get(path)) for path in sorted({*ones, *others})}
    sizes = [{path: entry.size for path, entry in entries.items()} for entries in (ones, others)]
    return Difference(
        facts=_pairs(_facts(first), _facts(second)),
        **{key: _pairs(getattr(first, key), getattr(second, key)) for key in ("model", "arguments", "versions")},
        metrics=_pairs(first.metrics, second.metrics),
        files={path: (sizes[0].get(path), sizes[1].get(path)) for path in same if same[path] is False},
        unknown=[path for path in same if same[path] is None],
    )


def _facts(manifest: Manifest) -> dict[str, Any]:
    sources = {role: (origin.recorded(manifest, role) or {}).get("uri") for role in ("base", "start")}
    return {name: getattr(manifest, name) for name in _FACTS} | sources


def _pairs(first: Mapping[str, Any], second: Mapping[str, Any]) -> Pairs:
    pairs = {key: (first.get(key), second.get(key)) for key in sorted({*first, *second})}
    return {key: pair for key, pair in pairs.items() if plain(pair[0]) != plain(pair[1])}  # so NaN equals NaN


def _is_same(one: FileEntry | None, other: FileEntry | None) -> bool | None:
    if one is None or other is None or one.size != other.size:
        return False
    if one.size and (one.blocks is None or other.blocks is None or one.block_size != other.block_size):
        return None
    return not one.size or one.blocks == other.blocks
