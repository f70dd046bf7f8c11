"""Messages between ranks that grow with the checkpoint. All but the shortest travel through the store."""

import json
import threading
import uuid
import zlib
from collections.abc import Callable
from typing import Any

from ...core.errors import StorageError
from ...core.manifest import MAX_BYTES
from ...store.transfer.remote import Remote, in_parallel
from ..group import Group

_INLINE = 1024  # bytes, once compressed


class LargeMessages:
    def __init__(self, group: Group, folder: Remote) -> None:
        self._group, self._folder = group, folder

    def scatter(self, purpose: str, value: Any, decide: Callable[[list[Any]], list[Any]]) -> Any:
        """As `Group.scatter`. Each rank then deletes what was stored by it or for it."""

        def answer(messages: list[Any]) -> list[Any]:
            first, *others = decide([value, *self._each(self._decode, messages[1:])])
            return [[first], *self._each(self._encode, others)]

        question = self._encode(value) if self._group.rank else None
        reply = self._group.scatter(purpose, question, answer)
        opened = self._decode(reply)
        for message in (question, reply):
            if isinstance(message, str):
                self._folder.delete(message)
        return opened

    def _encode(self, value: Any) -> list[Any] | str:
        packed = zlib.compress(json.dumps(value).encode(), 1)
        if len(packed) <= _INLINE:
            return [value]
        self._folder.write(key := f".message-{uuid.uuid4().hex}", packed)
        return key

    def _decode(self, message: list[Any] | str) -> Any:
        if isinstance(message, list):
            return message[0]

        def parse(data: bytes, where: str) -> Any:
            try:
                return json.loads(zlib.decompress(data))
            except zlib.error:
                problem = f"{where} did not come back as it was written."
                raise StorageError(problem, "Check the store.", "inconsistent") from None

        self._group.keep_alive()
        if (value := self._folder.load(message, MAX_BYTES, parse)) is None:
            raise StorageError(f"{self._folder.uri(message)} is gone.", "Check for another job under this run's name.")
        return value

    def _each(self, call: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        results = list(items)

        def one(index: int) -> None:
            results[index] = call(items[index])

        in_parallel(one, range(len(items)), self._folder.backend.connections, threading.Event())
        return results
