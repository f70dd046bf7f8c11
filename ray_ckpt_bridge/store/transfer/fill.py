"""The part of a download that moves bytes: blocks into files that exist already. Any process on the node can do it."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ...core.errors import BridgeError
from ...core.log import logger
from .blocks import Block, LocalFolder, Source, holds, move
from .peers import Offers, Peer
from .remote import Progress, in_parallel

Spans = dict[str, list[range]]  # the wanted byte ranges, for files that are not wanted whole


class Route(NamedTuple):
    """How a block comes to this node. Whenever that fails, it comes from the store."""

    peer: Peer | None = None
    waits: bool = False  # for the peer to fetch it first
    is_passed_on: bool = False


@dataclass(frozen=True)
class Fill:
    folder: Path
    blocks: Sequence[Block]
    spans: Spans
    begun: set[str]  # the files that may hold some of their blocks already
    caches: Mapping[str, Sequence[Path]]  # by path, the other folders that may
    routes: Mapping[tuple[str, int], Route] = field(default_factory=dict)  # by path and block number
    offers: Offers | None = None

    def split(self, count: int) -> list["Fill"]:
        return [replace(self, blocks=self.blocks[first::count]) for first in range(count)]

    def resumed(self) -> "Fill":
        """After a try that was cut short."""
        return replace(self, begun={block.entry.path for block in self.blocks})

    def __call__(self, source: Source, progress: Progress, stop: threading.Event) -> int:
        """Returns the bytes that crossed the network."""
        # Two writers to a file spin in the kernel.
        locks = {block.entry.path: threading.Lock() for block in self.blocks}
        fetched: list[int] = []
        errors: list[Exception] = []

        def fill(block: Block) -> None:
            try:
                used = self._fill(block, source, locks[block.entry.path], progress, stop)
            except Exception as error:
                errors.append(error)
                if self.offers:
                    self.offers.end()
                raise
            fetched.append(0 if isinstance(used, LocalFolder) else block.length)
            progress(block.length)

        def fill_all(waits: bool) -> None:
            blocks = (block for block in self.blocks if self._route(block).waits == waits)
            in_parallel(fill, blocks, Peer.connections if waits else source.connections, stop)

        try:  # in threads of their own, blocks that wait for a peer never hold up those that a peer waits for
            in_parallel(fill_all, [False, True], 2, stop)
        except BridgeError as error:
            first = errors[0] if errors else error  # the others only say that the transfer was given up
            raise first from first.__cause__
        return sum(fetched)

    def _route(self, block: Block) -> Route:
        return self.routes.get((block.entry.path, block.number), Route())

    def _fill(
        self, block: Block, source: Source, lock: threading.Lock, progress: Progress, stop: threading.Event
    ) -> Source:
        path, route, own = block.entry.path, self._route(block), LocalFolder(self.folder)
        spans = self.spans.get(path, [range(block.entry.size)])
        spans = [span for span in spans if span.start < block.offset + block.length and block.offset < span.stop]
        offers, offered = self.offers if route.is_passed_on else None, self.folder / path
        used: Source = own
        if path not in self.begun or not holds(own, block):
            with ExitStack() as files:
                file, whole = files.enter_context(open(self.folder / path, "r+b")), None
                if offers and not (spans[0].start <= block.offset and block.offset + block.length <= spans[0].stop):
                    (offered := offers.spare_file(path, block.offset)).unlink(missing_ok=True)
                    whole = files.enter_context(open(offered, "wb"))

                def write(chunk: bytes, at: int) -> None:
                    with lock:
                        for span in spans:
                            if part := memoryview(chunk)[max(0, span.start - at) : max(0, span.stop - at)]:
                                file.seek(max(at, span.start))
                                file.write(part)
                    if whole:
                        whole.seek(at)
                        whole.write(chunk)
                    progress(0)

                peer = route.peer if route.peer and not route.peer.has_failed else None
                used = move(block, source, write, stop, map(LocalFolder, self.caches[path]), peer)
            if peer and used is source and not peer.has_failed:
                peer.has_failed = True
                logger.warning(
                    f"A block of {path} did not come intact and in time from {peer.uri()}, so the store gives that "
                    "node's blocks. If this recurs, check that node, and that the nodes can reach each other's ports."
                )
        if offers:
            offers.add(path, block.offset, offered)
        return used
