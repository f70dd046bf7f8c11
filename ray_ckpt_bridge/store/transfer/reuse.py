"""Blocks that the save before has stored, which the store can copy in place of being sent them again.

A store answers a copy with the tag of the bytes that it read, as it answers an upload. If the two tags differ, the
source has changed or tags mean nothing there, and the block is sent. For a store that repeats a tag without reading,
every `CHAIN`th save sends everything.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.errors import StorageError
from ...core.manifest import FileEntry
from ...core.plan import lasting_name
from ..backends.backend import Missing, OpenUpload, Parts, Transient

CHAIN = 20
_TRIES = 8  # failures with no success, after which the store is taken to be unable


class Stored(NamedTuple):
    place: str
    entry: FileEntry
    tags: list[str]


@dataclass
class Reuse:
    files: dict[str, Stored] = field(default_factory=dict)
    saves: int = 0
    copied: int = 0
    failed: int = 0

    def copy(
        self, parts: Parts, upload: OpenUpload, entry: FileEntry, index: int, digest: Callable[[], str]
    ) -> str | None:
        """The part's tag, if it was copied. One try: sending has the retries."""
        before = self.files.get(lasting_name(entry.path))
        if not before or before.entry.size != entry.size or (self.failed >= _TRIES and not self.copied):
            return None
        if digest() != (before.entry.blocks or ())[index]:
            return None
        start = index * entry.block_size
        try:
            tag = parts.copy_part(upload, index + 1, before.place, start, min(entry.block_size, entry.size - start))
        except Missing:
            self.files.pop(lasting_name(entry.path), None)
            return None
        except (Transient, StorageError):
            tag = ""
        if tag.strip('"') != before.tags[index].strip('"'):
            self.failed += 1
            return None
        self.copied += 1
        return before.tags[index]

    def remember(self, files: list[Stored]) -> None:
        self.saves += 1
        self.files = {lasting_name(file.entry.path): file for file in files} if self.saves % CHAIN else {}
