"""Blocks that have not changed since the previous save are copied server-side instead of uploaded again.

A store answers a copy, as it answers an upload, with the ETag of the bytes that it read. If the two ETags differ, the
stored block has changed or this store's ETags are not hashes, and the block is uploaded. A store might also repeat an
ETag without reading the bytes, so every `CHAIN`th save uploads everything.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.errors import StorageError
from ...core.manifest import FileEntry
from ...core.plan import lasting_name
from ..backends.backend import Missing, OpenUpload, Parts, Transient
from .blocks import Block

CHAIN = 20
_TRIES = 8  # after this many failed copies and no successful one, stop asking the store


class StoredFile(NamedTuple):
    key: str  # with the bucket
    entry: FileEntry
    tags: list[str]


@dataclass
class Reuse:
    files: dict[str, StoredFile] = field(default_factory=dict)  # of the previous save
    latest: dict[str, StoredFile] = field(default_factory=dict)  # of this one, so far
    saves: int = 0
    copied: int = 0
    failed: int = 0

    def copy(self, parts: Parts, upload: OpenUpload, block: Block, digest: Callable[[], str]) -> str | None:
        """The part's ETag, if it was copied. There are no retries: after any failure the block is uploaded."""
        name = lasting_name(block.entry.path)
        before = self.files.get(name)
        if not before or before.entry.size != block.entry.size or (self.failed >= _TRIES and not self.copied):
            return None
        if digest() != (before.entry.blocks or ())[block.number]:
            return None
        try:
            tag = parts.copy_part(upload, block.number + 1, before.key, block.offset, block.length)
        except Missing:
            self.files.pop(name, None)
            return None
        except (Transient, StorageError):
            tag = ""
        if tag.strip('"') != before.tags[block.number].strip('"'):
            self.failed += 1
            return None
        self.copied += 1
        return before.tags[block.number]

    def remember(self, files: list[StoredFile]) -> None:
        self.latest.update({lasting_name(file.entry.path): file for file in files})

    def merge(self, other: "Reuse") -> None:
        """With what a copy of it has learnt in another process."""
        self.remember([*other.latest.values()])
        self.copied, self.failed = max(self.copied, other.copied), max(self.failed, other.failed)

    def end_save(self) -> None:
        self.saves += 1
        self.files, self.latest = self.latest if self.saves % CHAIN else {}, {}
