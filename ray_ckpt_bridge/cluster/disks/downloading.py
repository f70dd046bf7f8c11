"""Download files of one checkpoint to all disks at once. What several of them need leaves the store once."""

import shutil
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ...core import layouts, sharing
from ...core.errors import DamagedCheckpointError
from ...core.mesh import Mesh, mesh_of
from ...state import stored_shards
from ...store.catalog import StoredCheckpoint
from ...store.checkpoints import CheckpointStore
from ...store.transfer.blocks import Block, LocalFolder, holds, largest_first
from ...store.transfer.download import PARTIAL, has_size, wanted_blocks
from ...store.transfer.fill import Fill, Route, Spans
from ...store.transfer.local_disk import disk_errors
from ...store.transfer.peers import Offers, Peer
from ...store.transfer.remote import Progress, Remote, in_parallel
from ..agent import client
from ..group import Group
from .disk import ranks_beside

T = TypeVar("T")


def on_every_disk(group: Group, leaders: list[int], work: Callable[[], T]) -> T | None:
    """Let each disk's leader work. Damage that any one meets is raised on all, and leaves the group usable."""
    result = problem = None
    with group.together():
        try:
            result = work() if leaders[group.rank] == group.rank else None
        except DamagedCheckpointError as error:
            problem = f"{error} [{group.origin}]"
    if problem := group.agree("fetch a checkpoint", problem, lambda problems: next(filter(None, problems), None)):
        raise DamagedCheckpointError(problem)
    return result


@dataclass
class Download:
    """All ranks call each method. Only the disks' leaders know the checkpoint's files, and only they do any work."""

    group: Group
    leaders: list[int]
    agent: client.Agent
    store: CheckpointStore
    found: StoredCheckpoint
    overwrite: bool = True

    @property
    def _leads(self) -> bool:
        return self.leaders[self.group.rank] == self.group.rank

    def for_ranks(self, reader: str, mesh: Mesh | None, paths: list[str], to: Path, hints: Sequence[Path]) -> int:
        """What each disk's ranks, in a job of the layout `reader`, will read of these files. Returns the bytes."""
        group, saved, ranks = self.group, self.found.contents, ranks_beside(self.group.rank, self.leaders)
        mine, fetched, spans = layouts.for_ranks(paths, reader, ranks), 0, {}
        if reader != layouts.UNKNOWN and layouts.must_be_converted(saved, group.size):
            mine = layouts.for_conversion(paths, ranks, saved.world_size, group.size)
        with ExitStack() as stack:
            if len(ranks) < group.size and layouts.has_shard_indexes(saved.layout):
                scratch, indexes = (
                    self._scratch(stack, to, "indexes"),
                    layouts.shard_indexes(mine, reader) if mesh else [],
                )
                fetched, hints = self.files(indexes, scratch, [to]), [scratch, *hints]
                with group.together():
                    spans = stored_shards.spans(scratch, indexes, mesh_of(saved), ranks, mesh) if mesh else {}
            mine = [path for path in mine if spans.get(path) != []]
            fetched += self.files(mine, to, hints, spans)
        with group.together(), disk_errors(to, 1 << 12, "restore a checkpoint"):
            for path in layouts.placeholders(set(paths).difference(mine)):
                (to / path).parent.mkdir(parents=True, exist_ok=True)
                (to / path).touch()
        return fetched

    def files(self, paths: Collection[str], to: Path, hints: Sequence[Path], spans: Spans | None = None) -> int:
        """Each leader names its own. Returns the bytes that reached this rank over the network."""
        offers, paths, spans = None, {*paths}, spans or {}
        routes: dict[tuple[str, int], Route] = {}

        def mover(fill: Fill, source: Remote, progress: Progress) -> int:
            return self.agent.fill(replace(fill, routes=routes, offers=offers), source, progress)

        def fetch() -> int:
            try:
                options: dict[str, Any] = {"hints": hints, "spans": spans, "progress": self.group.keep_alive}
                return self.store.fetch(self.found, paths, to, overwrite=self.overwrite, mover=mover, **options)
            finally:
                if offers:
                    offers.end()

        with ExitStack() as stack:  # each node serves the others until all have ended
            if self.agent.site and len(set(self.leaders)) > 1:
                with self.group.together():
                    offers, routes, hints = self._plan(stack, paths, to, hints, spans)
            return on_every_disk(self.group, self.leaders, fetch) or 0

    def _scratch(self, stack: ExitStack, to: Path, name: str) -> Path:
        """An empty folder for as long as the stack. One that a killed attempt left is replaced."""
        folder = to / f"{PARTIAL}-{name}"
        if self._leads:
            with self.group.together(), disk_errors(to, 1 << 12, "restore a checkpoint"):
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(parents=True)
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def _plan(
        self, stack: ExitStack, paths: Collection[str], to: Path, hints: Sequence[Path], spans: Spans
    ) -> tuple[Offers | None, dict[tuple[str, int], Route], Sequence[Path]]:
        """This node's offers, the routes of the blocks that it needs, and the hints that are worth reading."""
        assert self.agent.site
        saved, offers, needed, secret, question = self.found.contents, None, [], "", None
        blocks = [*largest_first(entry for entry in saved.files if entry.blocks)]
        if blocks and saved.size >= client.LARGE and (secret := self.agent.site.secret()):
            offers = Offers(self._scratch(stack, to, "offers"))
            if address := stack.enter_context(self.agent.offering(offers.folder, secret)):
                with disk_errors(to, 1 << 12, "restore a checkpoint"):
                    held = _offer_what_is_here(offers, blocks, [to, to / PARTIAL, *hints], self.group.keep_alive)
                entries = [entry for entry in saved.files if entry.blocks and entry.path in paths]
                wanted = {_key(block) for block in wanted_blocks(entries, spans)} - held.keys()
                letters = dict.fromkeys(wanted, sharing.NEEDED) | dict.fromkeys(held, sharing.HELD)
                question = [address, "".join(letters.get(_key(block), sharing.NEITHER) for block in blocks)]
                needed, hints = [key for key in map(_key, blocks) if key in wanted], [*{*held.values()} & {*hints}]

        def answer(questions: list[Any]) -> list[Any]:
            nodes = {rank: each for rank, each in enumerate(questions) if each}
            steps = sharing.plan([block.length for block in blocks], {rank: each[1] for rank, each in nodes.items()})
            addresses = [[rank, *each[0]] for rank, each in nodes.items()]
            return [[addresses, steps[rank]] if rank in nodes else [[], []] for rank in range(len(questions))]

        addresses, steps = self.group.scatter("plan a download", question, answer)
        peers = {rank: Peer(host, port, secret) for rank, host, port in addresses}
        routes = {key: Route(peers.get(giver), *rest) for key, (giver, *rest) in zip(needed, steps, strict=True)}
        return offers, routes, hints


def _key(block: Block) -> tuple[str, int]:
    return block.entry.path, block.number


def _offer_what_is_here(
    offers: Offers, blocks: list[Block], folders: list[Path], progress: Progress
) -> dict[tuple[str, int], Path]:
    """The folder of each block that this disk holds, also of those that its own ranks no longer read."""
    held = {}

    def look(block: Block) -> None:
        path = block.entry.path
        for folder in folders:
            if has_size(folder / path, block.entry.size) and holds(LocalFolder(folder), block):
                offers.add(path, block.offset, folder / path)
                held[_key(block)] = folder
                break
        progress(0)

    in_parallel(look, blocks, LocalFolder.connections, threading.Event())
    return held
