"""The agents as other processes see them: who holds which key, and all that they hold as a read-only store."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...core import manifest as manifests
from ...core import names
from ...core.errors import BridgeError, DamagedCheckpointError
from ...core.manifest import FileEntry, Manifest
from ...core.units import some
from ...store.backends.backend import Backend, Body, Missing, Stat, Transient, join
from ...store.transfer.peers import Peer
from ...store.transfer.remote import Progress, Remote, in_parallel
from ...store.transfer.retry import Retrier
from ...store.transfer.upload import copy_files

Holders = dict[str, list[str]]  # the agents' addresses, by key
_AT_ONCE = 64


class Label(NamedTuple):
    """What the agents know of a save beside its files."""

    attempt: int
    stage: int
    number: int
    after: str | None  # the first name of the run's newest checkpoint when it was taken
    is_checkpoint: bool

    @property
    def order(self) -> tuple[int, int, int]:
        return self.attempt, self.stage, self.number


class Held(NamedTuple):
    label: Label
    holders: Holders


def peer_at(address: str, secret: str) -> Peer:
    host, _, port = address.rpartition(":")
    return Peer(host, int(port), secret)


def address_of(agent: Peer) -> str:
    return f"{agent.host}:{agent.port}"


def ask_all(agents: Iterable[Peer], *call: Any) -> dict[str, Any]:
    """The answers by address, without those of agents that gave none."""
    answers = {}

    def ask(agent: Peer) -> None:
        with suppress(BridgeError):
            answers[address_of(agent)] = agent.ask(*call)

    in_parallel(ask, agents, _AT_ONCE, threading.Event())
    return answers


def merged(listings: Mapping[str, Any]) -> dict[str, Held]:
    """The agents' listings as saves by name, newest first."""
    found: dict[str, Held] = {}
    for address, listing in sorted(listings.items()):
        for name, (label, _, keys) in listing.items():
            holders = found.setdefault(name, Held(Label(*label), {})).holders
            for key in keys:
                holders.setdefault(key, []).append(address)
    return dict(sorted(found.items(), key=lambda item: item[1].label.order, reverse=True))


def copy(
    name: str, routes: Mapping[tuple[str, str], list[str]], secret: str, timeout: float, keep_alive: Callable[[], None]
) -> int:
    """Have the keys of each pair of addresses copied from the first to the second. Returns the bytes."""
    pool = futures.ThreadPoolExecutor(max(1, len(routes)), thread_name_prefix="ray-ckpt-copy")
    try:
        copies = [
            pool.submit(peer_at(to, secret).ask, "copy", name, origin, keys, patience=timeout)
            for (origin, to), keys in routes.items()
        ]
        while futures.wait(copies, 0.1).not_done:
            keep_alive()
        return sum(each.result() for each in copies)
    finally:
        pool.shutdown(wait=False)


def open_held(saves: Mapping[str, Holders], secret: str, near: str = "") -> Remote:
    """As a run's folder. The agent on the host `near` is asked first."""
    keys = {key: addresses for holders in saves.values() for key, addresses in holders.items()}
    agents = {address: peer_at(address, secret) for addresses in keys.values() for address in addresses}
    holders = {
        key: sorted(map(agents.__getitem__, addresses), key=lambda agent: agent.host != near)
        for key, addresses in keys.items()
    }
    return Remote(_HeldBackend(holders), Retrier(0))


def whole_manifest(held: Remote, name: str) -> Manifest:
    """Raises unless some agent holds each of its files."""
    manifest = held.load(join(name, names.MANIFEST), manifests.MAX_BYTES, manifests.loads)
    if manifest is None:
        raise DamagedCheckpointError("no node holds its manifest")
    keys = held.walk(join(name, manifest.folder))
    if missing := [entry.path for entry in manifest.files if entry.path not in keys]:
        raise DamagedCheckpointError(f"no node holds {some(missing, 3)}")
    return manifest


def send(held: Backend, files: list[FileEntry], to: Remote, progress: Progress, stop: threading.Event) -> None:
    """A transfer for an agent: from a folder on the nodes to the store."""
    copy_files(Remote(held, Retrier(0)), to, files, progress, stop)


@dataclass(frozen=True)
class _HeldBackend:
    """A range that is asked for again comes from the next holder, as the reader has found it wrong."""

    holders: Mapping[str, list[Peer]]
    root: str = ""
    asked: dict[tuple[str, int], list[Peer]] = field(default_factory=dict)

    parts, connections = None, Peer.connections

    def uri(self, key: str = "") -> str:
        return f"nodes://{join(self.root, key)}"

    def at(self, path: str) -> "_HeldBackend":
        return replace(self, root=path)

    def walk(self, folder: str) -> dict[str, Stat]:
        """With no sizes."""
        prefix = join(self.root, folder) and f"{join(self.root, folder)}/"
        return {key.removeprefix(prefix): Stat(0, None) for key in self.holders if key.startswith(prefix)}

    def children(self, folder: str) -> list[str]:
        return sorted({path.partition("/")[0] for path in self.walk(folder)})

    @contextmanager
    def get(self, key: str, start: int = 0, length: int | None = None) -> Iterator[Iterator[bytes]]:
        if not (holders := self.holders.get(key := join(self.root, key))):
            raise Missing(key)
        asked = self.asked.setdefault((key, start), [])
        asked.append(agent := min(holders, key=lambda each: (asked.count(each), each.has_failed)))

        def chunks() -> Any:
            try:
                yield from agent.chunks(key, start, length or manifests.MAX_BYTES)
            except Transient:
                agent.has_failed = True

        with closing(chunks()) as found:
            yield found

    def put(self, key: str, body: Body | bytes) -> None:
        raise NotImplementedError

    def delete(self, key: str) -> None:
        raise NotImplementedError

    def delete_folder(self, folder: str) -> None:
        raise NotImplementedError
