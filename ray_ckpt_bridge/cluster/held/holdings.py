"""What one agent holds, and its answers to the job's other processes. A save has the keys that it has in the store."""

import base64
import json
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import xxhash

from ...core.errors import BridgeError
from ...core.log import logger
from ...core.manifest import MIB, FileEntry
from ...state import memory
from ...store.transfer import peers
from ...store.transfer.blocks import Block, holds, largest_first
from ...store.transfer.remote import in_parallel
from . import finishing, memory_files
from .finishing import Upload
from .holders import Label, peer_at
from .memory_files import Place

_LAST_MARGIN = 0.03  # with less of the node's memory free below Ray's threshold, training gets ours


class _Piece(NamedTuple):
    entry: FileEntry  # its path is the whole key
    file: BinaryIO
    offset: int


@dataclass
class _Save:
    label: Label
    pieces: dict[str, _Piece] = field(default_factory=dict)  # by the digest of the key
    files: list[BinaryIO] = field(default_factory=list)
    in_memory: int = 0  # bytes
    upload: Upload | None = None
    dropped: threading.Event = field(default_factory=threading.Event)


class Holdings:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._saves: dict[str, _Save] = {}
        self._dropped: deque[str] = deque(maxlen=64)  # so that files that come late are not kept
        self._lock, self._server = threading.RLock(), ExitStack()
        self._address = self._secret = ""
        self.timeout = 0.0  # the job's

    def __bool__(self) -> bool:
        return bool(self._saves)

    @property
    def is_finishing(self) -> bool:
        return any(each.upload and each.upload.is_open for each in [*self._saves.values()])

    def serve(self, host: str, secret: str) -> str:
        """Returns the address."""
        with self._lock:
            if not self._address:
                port = self._server.enter_context(peers.listening(host, secret, self._block, self._answer))
                self._address, self._secret = f"{host}:{port}", secret
        return self._address

    def add(
        self, name: str, label: Label, files: list[BinaryIO], pieces: Iterable[tuple[FileEntry, Place]]
    ) -> _Save | None:
        with self._lock:
            if name in self._dropped:
                for file in files:
                    memory_files.free(file)
                return None
            save = self._saves.setdefault(name, _Save(label))
            save.files += files
            save.in_memory += sum(os.fstat(each.fileno()).st_size for each in files if memory_files.is_in_memory(each))
            for entry, place in pieces:
                save.pieces[peers.digest(entry.path)] = _Piece(entry, files[place.descriptor], place.offset)
            return save

    def may_finish(self, name: str, upload: Upload, is_running: Callable[[], bool]) -> None:
        """Each of a checkpoint's workers on this node calls it, and says how to tell that it lives."""
        with self._lock:
            if save := self._saves.get(name):
                save.upload = save.upload or upload
                save.upload.are_running.append(is_running)

    def give_way(self) -> None:
        """Call it often."""
        large = [name for name, each in [*self._saves.items()] if each.in_memory > 32 * MIB]
        if large and not memory.room(_LAST_MARGIN):
            logger.warning("This node is short of memory, so its agent has dropped its snapshots.")
            self._drop(large)

    # What other processes ask for.

    def _block(self, digest: str, offset: int, length: int) -> peers.Range | None:
        with self._lock:
            for piece in (each.pieces[digest] for each in self._saves.values() if digest in each.pieces):
                file = open(os.dup(piece.file.fileno()), "rb", buffering=0)  # noqa: SIM115
                return peers.Range(file, piece.offset + offset, min(length, piece.entry.size - offset))
        return None

    def _answer(self, body: bytes) -> bytes:
        call, *arguments = json.loads(body)
        calls: dict[str, Any] = {"list": self._list, "entries": self._entries, "copy": self._copy, "put": self._put}
        calls |= {"drop": self._drop, "drop up to": self._drop_up_to, "expect": self._expect, "stop": self._stop}
        try:
            return json.dumps({"result": calls[call](*arguments)}).encode()
        except (BridgeError, OSError, KeyError, ValueError) as error:
            return json.dumps({"error": str(error)}).encode()

    def _list(self) -> dict[str, Any]:
        with self._lock:
            return {
                name: [
                    each.label,
                    bool(each.upload and each.upload.is_open),
                    [p.entry.path for p in each.pieces.values()],
                ]
                for name, each in self._saves.items()
            }

    def _entries(self, name: str, keys: list[str]) -> list[Any]:
        save = self._saves[name]
        return [save.label, [vars(save.pieces[peers.digest(key)].entry) for key in keys]]

    def _copy(self, name: str, address: str, keys: list[str]) -> int:
        """Take files from another agent, and verify each block against the hash from its source. Returns the bytes."""
        origin = peer_at(address, self._secret)
        label, found = origin.ask("entries", name, keys)
        entries, offsets, size = [FileEntry(**each) for each in found], {}, 0
        for entry in entries:
            offsets[entry.path], size = size, size + entry.size
        file = memory_files.create(size)
        if not (save := self.add(name, Label(*label), [], [])):
            raise BridgeError("It was dropped meanwhile.")

        def write(start: int, chunk: bytes, at: int) -> None:
            if save.dropped.is_set():
                raise BridgeError("It was dropped meanwhile.")
            os.pwrite(file.fileno(), chunk, start + at)

        def take(block: Block) -> None:
            if not any(holds(origin, block, partial(write, offsets[block.entry.path])) for _ in range(2)):
                raise BridgeError(f"{block.entry.path} did not come intact from {origin.uri()}.")

        try:
            in_parallel(take, largest_first(entries), 4, threading.Event())
        except BaseException:
            file.close()
            raise
        self.add(name, save.label, [file], [(entry, Place(0, offsets[entry.path])) for entry in entries])
        return size

    def _put(self, name: str, key: str, text: str) -> None:
        """A small file, for a save that is held."""
        label, data, file = self._saves[name].label, base64.b64decode(text), memory_files.create()
        file.write(data)
        entry = FileEntry(key, len(data), 0, len(data), [xxhash.xxh3_128_hexdigest(data)])
        self.add(name, label, [file], [(entry, Place(0, 0))])

    def _drop(self, names: list[str]) -> None:
        with self._lock:
            self._dropped += names
            dropped = [self._saves.pop(name) for name in names if name in self._saves]
        for save in dropped:
            save.dropped.set()
            if save.upload:
                save.upload.stop.set()
            for file in save.files:
                memory_files.free(file)

    def _drop_up_to(self, order: list[int], stage: int | None, keep: list[str]) -> None:
        """With a `stage`, the saves of later stages stay."""
        labels = {name: each.label for name, each in [*self._saves.items()] if name not in keep}
        older = {name: each for name, each in labels.items() if each.order <= tuple(order)}
        self._drop([name for name, each in older.items() if stage is None or each.stage <= stage])

    def _expect(self, name: str, addresses: list[str]) -> None:
        """The checkpoint is whole on these agents. If its workers die, they finish its upload."""
        if upload := self._saves[name].upload:
            agents = [peer_at(each, self._secret) for each in addresses]
            upload.start(partial(finishing.finish, name, upload, peer_at(self._address, self._secret), agents))

    def _stop(self) -> dict[str, Any]:
        """A newer attempt takes over. Returns what is held."""
        for save in [*self._saves.values()]:
            if save.upload:
                save.upload.end()
        return self._list()
