"""A run's size by category, from a listing of all its files."""

import posixpath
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
    incomplete: int = 0  # other folders with no commit: saves and copies that are in progress or abandoned
    other: int = 0

    @property
    def total(self) -> int:
        return sum(astuple(self))


def measure(run: Remote, listed: Collection[str]) -> Usage:
    """`listed` is the names in Ray's list. The parts of open uploads are in no listing, and do not count."""
    stored, found = run.walk(""), garbage.Garbage()
    with suppress(DamagedCheckpointError):
        found = garbage.find(run)
    sizes: Counter[str] = Counter()
    leftovers = dict(found.files)
    for path, stat in stored.items():
        folder, top = names.folder_holding(path), path.partition("/")[0]
        kind, name = top if top in names.SUBFOLDERS else "checkpoints", posixpath.basename(folder)
        if folder in found.folders or path in leftovers:
            kind = "garbage"
        elif path == folder or not (names.is_checkpoint(name) or folder in listed):
            kind = "other"
        elif names.parse(name) and folder not in listed and f"{folder}/{names.MANIFEST}" not in stored:
            kind = "incomplete"
        sizes[kind] += stat.size
    return Usage(**sizes)
