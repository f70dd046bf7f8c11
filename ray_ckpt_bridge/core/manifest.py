"""The manifest: the one object whose presence commits a checkpoint. docs/format.md describes it."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from datetime import datetime
from enum import Enum
from functools import cache
from itertools import pairwise
from types import UnionType
from typing import Any, ClassVar, get_args, get_origin

from . import names
from .errors import DamagedCheckpointError, UnsupportedFormatError

FORMAT = 1
MAX_BYTES = 64 << 20
MIB = 1 << 20
_SPARE_VALUES = 1_000_000  # for all that is not a file: metrics, configurations, state
_NOT_FINITE = ("nan", "inf", "-inf")


def block_size_for(size: int) -> int:
    """The size of a file's hash blocks, which are also its upload parts.

    Small blocks keep every connection busy until the end. They grow to keep manifests short, and then to
    stay under S3's 10,000 parts.
    """
    wanted = max(min(size / 256, 64 * MIB), size / 10_000)
    return max(5, math.ceil(wanted / MIB)) * MIB


@dataclass(frozen=True)
class FileEntry:
    path: str
    size: int
    rank: int
    block_size: int
    blocks: list[str] | None  # xxh3-128 of each block; None if none were recorded

    LAST_REQUIRED: ClassVar = "blocks"

    def ranges(self) -> list[tuple[int, int]]:
        """Offset and length of each block."""
        return [(at, min(self.block_size, self.size - at)) for at in range(0, self.size, self.block_size)]


@dataclass(frozen=True)
class Manifest:
    step: int
    files: list[FileEntry] = field(default_factory=list)
    folder: str = names.DEFAULT_FOLDER
    time: str = "1970-01-01T00:00:00+00:00"
    attempt: int = 0
    stage: int = 0
    parent: str | None = None
    world_size: int = 1
    layout: str = "unknown"
    resumable: bool = False
    finished: bool = False
    max_steps: int = 0
    best_step: int | None = None
    best_name: str | None = None
    best_metric: float | None = None
    ranking: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    metric_steps: dict[str, int] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    model: dict[str, str] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)
    configs: dict[str, str] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)

    # Format 1's fields end here. One that is added below needs a default, which older manifests then take.
    LAST_REQUIRED: ClassVar = "state"

    origin: dict[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.files)

    @property
    def created(self) -> datetime:
        return datetime.fromisoformat(self.time)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "files": [vars(entry) for entry in self.files]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Manifest":
        """For trusted input. Whatever comes from storage goes through `loads`."""
        return cls(**{**data, "files": [FileEntry(**entry) for entry in data["files"]]})


def plain(value: Any) -> Any:
    """Turn metrics and arguments into strict JSON values; NaN and infinities become strings."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, Enum):
        return plain(value.value)
    return value if value is None or isinstance(value, str | int) else str(value)


def _checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def dumps(manifest: Manifest) -> bytes:
    body = {"format": FORMAT, **plain(_stored(manifest) | {"files": []})}
    body["files"] = [_stored(entry) for entry in manifest.files]  # already plain, and nearly all of it
    return json.dumps({**body, "checksum": _checksum(body)}, allow_nan=False).encode()


def _stored(item: Any) -> dict[str, Any]:
    """A field that came after format 1's is written only if it differs from its default."""
    later = _later_fields(item.__class__)
    return {name: value for name, value in vars(item).items() if name not in later or value != later[name]}


@cache
def _later_fields(kind: Any) -> dict[str, Any]:
    """The fields that came after format 1's, with their defaults."""
    every: tuple[Field[Any], ...] = fields(kind)
    later = every[[each.name for each in every].index(kind.LAST_REQUIRED) + 1 :]
    return {each.name: each.default if each.default_factory is MISSING else each.default_factory() for each in later}


def loads(data: bytes, where: str) -> Manifest:
    """Parse and check a stored manifest. `where` names it in errors."""
    try:
        return _parse(data, where)
    except (ValueError, RecursionError) as problem:
        raise DamagedCheckpointError(
            f"The manifest {where} is unusable: {problem}. Use another checkpoint; `ray-ckpt ls` shows them."
        ) from None


def _parse(data: bytes, where: str) -> Manifest:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES // MIB} MiB")
    if _is_too_dense(data):
        raise ValueError("it holds more values than a manifest of its size can")
    try:
        body = json.loads(data)
    except ValueError as problem:
        raise ValueError(f"it is not JSON ({problem})") from None
    if not isinstance(body, dict) or not _rule(int)(body.get("format")) or body["format"] < 1:
        raise ValueError("it has no format number")
    checksum = body.pop("checksum", None)
    # One flipped bit turns a 1 into a 3, and that is damage, not a newer format.
    intact_as_ours = checksum == _checksum({**body, "format": FORMAT})
    if body["format"] > FORMAT and not intact_as_ours:
        raise UnsupportedFormatError(
            f"The manifest {where} has format {body['format']}, and this release reads up to {FORMAT}. "
            "Upgrade ray-ckpt-bridge."
        )

    best: Any = body.get("best_metric")
    is_number = best in _NOT_FINITE or (type(best) is int and abs(best) < 1 << 63)
    values = _checked(Manifest, {**body, "best_metric": float(best)} if is_number else body)
    values["files"] = [FileEntry(**_checked(FileEntry, entry)) for entry in values["files"]]
    values["metrics"] = {
        key: float(value) if value in _NOT_FINITE else value for key, value in values["metrics"].items()
    }
    manifest = Manifest(**values)
    _check_paths(manifest)
    for entry in manifest.files:
        _check_blocks(entry)
    if manifest.created.tzinfo is None:
        raise ValueError("its time has no zone")
    if not intact_as_ours or body["format"] != FORMAT:
        raise ValueError("its checksum does not match its contents")
    return manifest


def _is_too_dense(data: bytes) -> bool:
    """The cost of parsing grows with the number of values. The limits allow a manifest of nothing but empty files."""
    containers = data.count(b"[") + data.count(b"{")
    return containers > _SPARE_VALUES // 4 + len(data) // 32 or data.count(b",") > _SPARE_VALUES + len(data) // 12


def _checked(kind: type, body: dict[str, Any]) -> dict[str, Any]:
    """The fields of a dataclass out of a JSON object. Other keys are left for later releases to use."""
    rules, later = _field_rules(kind), _later_fields(kind)
    for name, fits in rules.items():
        if not (fits(body[name]) if name in body else name in later):
            raise ValueError(f"the field {name!r} is missing or has the wrong type")
    return {name: body[name] for name in rules if name in body}


@cache
def _field_rules(kind: type) -> dict[str, Callable[[Any], bool]]:
    return {wanted.name: _rule(wanted.type) for wanted in fields(kind)}


def _rule(kind: Any) -> Callable[[Any], bool]:
    origin, inner = get_origin(kind), [_rule(each) for each in get_args(kind)]
    if origin is UnionType:
        return lambda value: any(fits(value) for fits in inner)
    if kind == list[str]:  # hashes, which are most of a manifest
        return lambda value: isinstance(value, list) and set(map(type, value)) <= {str}
    if origin is list:
        return lambda value: isinstance(value, list) and all(map(inner[0], value))
    if origin is dict:
        return lambda value: isinstance(value, dict) and all(map(inner[1], value.values()))
    if kind is int:
        return lambda value: type(value) is int and 0 <= value < 1 << 63
    return lambda value: kind is Any or type(value) is (dict if is_dataclass(kind) else kind)


def _check_paths(manifest: Manifest) -> None:
    paths = [entry.path for entry in manifest.files]
    others = [manifest.folder or None, manifest.parent, manifest.best_name, *manifest.configs]
    for path in paths + [path for path in others if path is not None]:
        if not names.is_safe_path(path):
            raise ValueError(f"it names the path {path!r:.200}, which is outside its folder")
    # In this order, whatever lies below a path comes right after it.
    if any(below.startswith(path) for path, below in pairwise(sorted(f"{path}/" for path in paths))):
        raise ValueError("it names one path twice")


def _check_blocks(entry: FileEntry) -> None:
    if (
        entry.blocks is None
        or entry.block_size == 0
        or len(entry.blocks) != -(-entry.size // entry.block_size)
        or not set(map(len, entry.blocks)) <= {32}
        or "".join(entry.blocks).encode(errors="replace").translate(None, b"0123456789abcdef")
    ):
        raise ValueError(f"the hashes of {entry.path!r} do not cover its size")
