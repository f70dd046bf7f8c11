"""The workers' side: hand a save to the agents, have it copied to other nodes, and release it."""

import base64
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core import manifest as manifests
from ..core import names, pairing
from ..core.errors import BridgeError
from ..core.manifest import FileEntry, Manifest
from ..store.backends.backend import join
from ..store.transfer.peers import Peer
from ..store.transfer.remote import Remote
from .agent.client import Agent
from .held import holders, memory_files
from .held.holders import Held, Label

_AGENT = "agent "  # in the job's notes, before a node's ID
Node = Sequence[str]  # its ID, its zone and its agent's address


class Holding:
    """Any thread may call it. Each rank calls `hand_over` and `put`, and rank 0 the rest."""

    def __init__(self, agent: Agent, timeout: float) -> None:
        assert agent.site
        self._agent, self.site, self._timeout = agent, agent.site, timeout
        self.draining = frozenset[str]()
        self._addresses: dict[str, str] = {}  # by node, of all agents that may hold something
        self._zones: dict[str, str] = {}  # of the nodes that have workers
        self._copying = threading.Lock()

    def hand_over(
        self, name: str, label: Label, folder: str, files: Sequence[tuple[FileEntry, Path]], run: Remote | None = None
    ) -> Node:
        """`folder` is the files' within the run. A checkpoint's stay on their disk, and are meant for `run`."""
        with ExitStack() as stack:
            paths = {entry.path: file for entry, file in files}
            opened, places = memory_files.open_all(paths, stack, copies=not label.is_checkpoint)
            pieces = [(replace(entry, path=join(folder, entry.path)), places[entry.path]) for entry, _ in files]
            return self.site.node_id, self.site.zone, self._agent.hold(name, label, opened, pieces, self._timeout, run)

    def put(self, addresses: Collection[str], name: str, file: str, data: bytes) -> int:
        """Add a small file to a save. Returns how many of these agents have taken it."""
        text = base64.b64encode(data).decode()
        return len(holders.ask_all(self._at(addresses), "put", name, join(name, file), text))

    def use(self, nodes: Sequence[Node]) -> None:
        """These have the workers, and take copies."""
        self._zones = {node: zone for node, zone, _ in nodes}
        if new := {node: address for node, _, address in nodes if self._addresses.get(node) != address}:
            self.site.notes({_AGENT + node: address for node, address in new.items()})
            self._addresses = self._addresses | new

    def publish(self, name: str, manifest: Manifest, nodes: Sequence[Node], *, is_checkpoint: bool) -> None:
        """Once every rank has handed its files over. The save exists from here on."""
        self.use(nodes)
        addresses = [*dict.fromkeys(address for *_, address in nodes)]
        if not self.put(addresses[:1], name, names.MANIFEST, manifests.dumps(manifest)):
            raise BridgeError("The agent on rank 0's node did not take the manifest.")
        if is_checkpoint:
            holders.ask_all(self._at(addresses), "expect", name, addresses)

    def holders_by_node(self) -> dict[str, list[str]]:
        """For each node with workers, the addresses of its agent and of the one that keeps its second copy."""
        partners = pairing.pair(self._zones, self.draining)
        return {node: [self._addresses[each] for each in (node, partners.get(node)) if each] for node in self._zones}

    def spread(self, name: str, copies: int, keep_alive: Callable[[], None]) -> int:
        """Copy each file that fewer than `copies` nodes hold, apart from draining ones. Returns the bytes."""
        with self._copying:
            listings = holders.ask_all(self._all(), "list")
            partners = {
                each[0]: each[1] for each in self.holders_by_node().values() if each[1:] and each[1] in listings
            }
            draining = {self._addresses.get(node) for node in self.draining}
            held = holders.merged(listings).get(name)
            routes: dict[tuple[str, str], list[str]] = defaultdict(list)
            for key, addresses in held.holders.items() if held else ():
                choices = (partners.get(addresses[0]), *partners.values())
                to = next((each for each in choices if each and each not in addresses), None)
                if to and len({*addresses} - draining) < copies:
                    routes[addresses[0], to].append(key)
            return holders.copy(name, routes, self.site.secret(), self._timeout, keep_alive)

    def take_over(self) -> tuple[dict[str, Held], dict[str, Any]]:
        """What earlier attempts have left, once no agent uploads any of it; and the job's notes."""
        notes = self.site.notes({})
        known = {key.removeprefix(_AGENT): each for key, each in notes.items() if key.startswith(_AGENT) and each}
        listings = holders.ask_all(self._at(known.values()), "stop")
        self._addresses = {node: address for node, address in known.items() if address in listings}
        if gone := known.keys() - self._addresses.keys():
            self.site.notes({_AGENT + node: None for node in gone})
        return holders.merged(listings), notes

    def drop(self, name: str) -> None:
        holders.ask_all(self._all(), "drop", [name])

    def drop_up_to(self, label: Label, *, keep: Collection[str | None] = (), stage: int | None = None) -> None:
        """With a `stage`, the saves of later stages stay. An agent that then holds nothing and has no worker exits."""
        answers = holders.ask_all(self._all(), "drop up to", label.order, stage, [*keep])
        self._addresses = {n: each for n, each in self._addresses.items() if n in self._zones or each in answers}

    def _all(self) -> list[Peer]:
        return self._at(self._addresses.values())

    def _at(self, addresses: Collection[str]) -> list[Peer]:
        return [holders.peer_at(each, self.site.secret()) for each in addresses]
