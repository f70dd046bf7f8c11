"""What a run's bytes are spent on, from a listing of all its files."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import astuple, dataclass

from ...core import names
from ...core.errors import DamagedCheckpointError
from .. import garbage
from ..transfer.remote import Remote


@dataclass(frozen=True)
class Usage:
    checkpoints: int = 0
    kept: int = 0
    exports: int = 0
    garbage: int = 0  # what `collect_garbage` would remove
    incomplete: int = 0  # other folders with no commit: saves and copies on their way, or abandoned
    other: int = 0

    @property
    def total(self) -> int:
        return sum(astuple(self))


def measure(run: Remote, listed: Collection[str]) -> Usage:
    """`listed` is what Ray's snapshot names. The parts of open uploads are in no listing, and do not count."""
    stored, found = run.walk(""), garbage.Garbage()
    with suppress(DamagedCheckpointError):
        found = garbage.find(run)
    sizes: Counter[str] = Counter()
    leftovers = dict(found.files)
    for path, stat in stored.items():
        parts = path.split("/")
        kind, depth = (parts[0], 3) if parts[0] in (names.KEPT, names.EXPORTS) else ("checkpoints", 1)
        folder = "/".join(parts[:depth])
        if folder in found.folders or path in leftovers:
            kind = "garbage"
        elif len(parts) <= depth or not (names.is_checkpoint(parts[depth - 1]) or folder in listed):
            kind = "other"
        elif names.parse(parts[depth - 1]) and folder not in listed and f"{folder}/{names.MANIFEST}" not in stored:
            kind = "incomplete"
        sizes[kind] += stat.size
    return Usage(**sizes)
