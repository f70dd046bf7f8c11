"""A worker's way to its node's agent. Whatever the agent cannot do, the worker does."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from ray import cloudpickle

from ...core.errors import BridgeError
from ...core.log import logger
from ...core.manifest import MIB
from ...store.transfer.fill import Fill
from ...store.transfer.remote import Progress, Remote, in_parallel
from ..held.holders import Label
from . import calls

T = TypeVar("T")
Transfer = Callable[[Remote, Progress, threading.Event], T]  # the event stops it

LARGE = 32 * MIB  # fewer bytes are moved in less time than the agent takes to load its libraries
PER_PROCESS = 1024 * MIB  # of a download. With TLS, one interpreter's lock bounds its speed.
PROCESSES = min(8, os.cpu_count() or 1)
_START = 15.0  # seconds that an agent may take to start
_SILENCE = 30.0  # seconds without a word from the agent, after which it is killed


class Site(NamedTuple):
    """What the agent of this node needs from the host."""

    host: str  # the node's IP address
    address: str  # of the agent's socket, for this node and this `fit()`
    is_first: bool  # whether this is the node's lowest rank
    secret: Callable[[], str]  # the same on all nodes; empty if it cannot be had
    start: Callable[[], None]  # an agent, without waiting for it
    node_id: str  # as a notice names it
    zone: str  # empty if it is not known
    notes: Callable[[dict[str, Any]], dict[str, Any]]  # updates and returns what outlasts the attempts of this `fit()`


class _Unable(Exception):
    pass


class Agent:
    """Any thread may call it. With no `site`, there is no agent."""

    def __init__(self, site: Site | None) -> None:
        self.site, self._due = site, time.monotonic() + _START
        self._has_warned = False
        self.copy_environment()
        if site:
            try:
                self._connect(wait=False).close()  # from now on, the agent stays for this worker
            except OSError:
                if site.is_first:
                    self._start()

    def copy_environment(self) -> None:
        """For later calls. Only the training thread may read it, as Accelerate empties it there for moments."""
        self._environment = dict(os.environ)

    def run(self, work: Transfer[T], size: int, remote: Remote, progress: Progress, stop: threading.Event) -> T:
        """Do a transfer of `size` bytes. It may be begun twice."""
        if self.site and size >= LARGE:
            with self._or_else():
                return self._transfer(work, remote, progress, stop)
        return work(remote, progress, stop)

    def fill(self, fill: Fill, remote: Remote, progress: Progress) -> int:
        """As `run`, for a download. A large one is divided among the agent and its helpers."""
        size = sum(block.length for block in fill.blocks)
        if self.site and size >= LARGE:
            parts, stop, fetched = fill.split(max(1, min(PROCESSES, size // PER_PROCESS))), threading.Event(), []

            def run(part: Fill) -> None:
                fetched.append(self._transfer(part, remote, progress, stop, in_a_helper=part is not parts[0]))

            with self._or_else():
                in_parallel(run, parts, len(parts), stop)
                return sum(fetched)
            fill = fill.resumed()
        return fill(remote, progress, threading.Event())

    @contextmanager
    def offering(self, folder: Path, secret: str) -> Iterator[tuple[str, int] | None]:
        """Within it, the agent serves a folder of `Offers` to other nodes. Gives its address, if it does."""
        assert self.site
        with ExitStack() as stack:
            address = None
            with self._or_else():
                connection = stack.enter_context(self._connect())
                stack.callback(_cancel, connection)
                connection.send(("offer", self.site.host, folder, secret))
                address = self.site.host, _receive(connection)[1]
            yield address

    def hold(
        self, name: str, label: Label, files: list[BinaryIO], pieces: list[Any], timeout: float, run: Remote | None
    ) -> str:
        """The agent keeps these open files as a part of a save. Returns the address at which it serves them."""
        assert self.site
        if secret := self.site.secret():
            with self._or_else(), self._connect() as connection:
                store = run and (self._environment, os.getcwd(), _packed(run.backend))
                connection.send(("hold", (self.site.host, secret), name, label, len(files), pieces, timeout, store))
                for file in files:
                    send_handle(connection, file.fileno(), self._process)
                return _receive(connection)[1]
        raise BridgeError("This node's agent did not take the files.")

    def _start(self) -> None:
        assert self.site
        with suppress(Exception):  # the first transfer says that there is none
            self.site.start()

    def _connect(self, *, wait: bool = True) -> Connection:
        assert self.site
        while True:
            with socket.socket(socket.AF_UNIX) as link:
                try:
                    link.settimeout(_SILENCE)
                    link.connect(self.site.address)
                    link.settimeout(None)
                    self._process = calls.other_end(link)
                    return Connection(link.detach())
                except ConnectionRefusedError:
                    if not wait or time.monotonic() > self._due:
                        raise
            time.sleep(0.05)

    @contextmanager
    def _or_else(self) -> Iterator[None]:
        """If the agent fails, the code after the block runs. A new agent is started for later transfers."""
        try:
            yield
        except (_Unable, EOFError, OSError) as error:
            if not self._has_warned:
                self._has_warned = True
                why = str(error) if isinstance(error, _Unable) else type(error).__name__
                logger.warning(f"This node's agent failed ({why}), so this worker moves the files by itself.")
            self._due = 0
            if not isinstance(error, _Unable):
                self._start()

    def _transfer(
        self, work: Transfer[T], remote: Remote, progress: Progress, stop: threading.Event, *, in_a_helper: bool = False
    ) -> T:
        packed = _packed((work, remote.backend, remote.retry.timeout))
        with self._connect() as connection:
            if in_a_helper:
                connection.send(("helper",))
            connection.send(("transfer", self._environment, os.getcwd(), packed))
            process = self._process
            try:
                process = _receive(connection)[1]
                while not stop.is_set():
                    kind, value = _receive(connection)
                    if kind == "done":
                        return value
                    if kind != "progress":
                        raise value if kind == "failed" else _Unable(value)
                    if value[0] is not None:
                        progress(value[0])
                    for _ in range(value[1]):
                        remote.retry.on_retry()
                raise BridgeError("The transfer was given up.")
            except TimeoutError:
                os.kill(process, signal.SIGKILL)
                raise
            finally:
                _wait_for_its_end(connection)


def _packed(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise _Unable(f"{type(error).__name__} in sending it the filesystem") from None


def _receive(connection: Connection) -> Any:
    if not connection.poll(_SILENCE):
        raise TimeoutError
    return connection.recv()


def _cancel(connection: Connection) -> None:
    """Closing is not enough: a forked child may share the connection."""
    with suppress(OSError):
        connection.send_bytes(b"")


def _wait_for_its_end(connection: Connection) -> None:
    """Until the call writes no more, as the caller may write the same files next."""
    _cancel(connection)
    with suppress(EOFError, OSError):
        while connection.poll(_SILENCE):
            connection.recv_bytes()
