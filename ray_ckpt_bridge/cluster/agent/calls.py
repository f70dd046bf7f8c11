"""The agent's side of a worker's call, over a Unix socket that only this user's processes may use.

A worker connects for each call, and closing the connection cancels it. Settings, credentials and the job's secret go
through that socket, and never into a command line, a file or Ray's tables. This file is also a helper's program.
"""

import os
import pickle
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any, Literal

from ...core.errors import BridgeError
from ...store.transfer.peers import serving
from ...store.transfer.remote import Remote
from ...store.transfer.retry import Retrier
from ..held.finishing import Upload
from ..held.holders import Label
from ..held.holdings import Holdings

BEAT = 0.25  # seconds between two reports of a call's progress
RESTART = 60.0  # seconds for which an agent with no worker waits for the job to place its next ones
Workers = Literal["here", "elsewhere", "starting", "ended"]  # the job's, as seen from one node

_holdings = Holdings()


def other_end(connection: socket.socket) -> int:
    """The ID of the process there. Both ends unpickle what they get, so another user's is refused."""
    process, user, _ = struct.unpack("3I", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.geteuid() or not process:
        raise PermissionError("The process at the other end is another user's, or in another container.")
    return process


def is_running(process: int) -> bool:
    """A dead worker's connections stay open while its loader's processes live, so only this tells."""
    try:
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False


def listen(address: str, first: int, find_workers: Callable[[], Workers]) -> None:
    """Serve calls while the node has workers, or holds what the job needs. A second agent for an address returns."""
    workers = {first}

    def accept() -> None:
        while listener.fileno() >= 0:
            with suppress(OSError), listener.accept()[0] as caller:
                workers.add(worker := other_end(caller))
                threading.Thread(target=serve, args=[Connection(caller.detach()), worker], daemon=True).start()

    with suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(128)
        threading.Thread(target=accept, daemon=True).start()
        needed = time.monotonic()
        while True:
            time.sleep(0.5)
            _holdings.give_way()
            workers.difference_update([worker for worker in [*workers] if not is_running(worker)])
            where = "here" if workers else find_workers()  # the job is asked only once no known worker lives
            if where == "here" or _holdings.is_finishing or (where == "starting" and _holdings):
                needed = time.monotonic()
            # The next attempt has what is held here dropped, once it has a newer save.
            patience = {"starting": RESTART, "elsewhere": _holdings.timeout if _holdings else 0}.get(where, 0)
            if time.monotonic() - needed > patience and where != "here" and not _holdings.is_finishing:
                return


def serve(connection: Connection, worker: int) -> None:
    with connection, suppress(EOFError, ConnectionError):
        while not connection.poll(BEAT):
            if not is_running(worker):
                return
        kind, *arguments = connection.recv()
        if is_running(worker):
            _CALLS[kind](connection, worker, *arguments)


def _is_cancelled(connection: Connection, worker: int, wait: float = 0) -> bool:
    return connection.poll(wait) or not is_running(worker)


def _transfer(connection: Connection, worker: int, environment: dict[str, str], folder: str, packed: bytes) -> None:
    """Run a `Transfer`, and report its progress until it ends."""
    moved: list[int] = []
    retries: list[None] = []
    stop = threading.Event()

    def run() -> Any:
        _take_over(environment, folder)
        work, backend, timeout = pickle.loads(packed)
        return work(Remote(backend, Retrier(timeout, lambda: retries.append(None))), moved.append, stop)

    def report() -> None:
        sizes, tries = moved[:], len(retries)
        del moved[: len(sizes)], retries[:tries]
        connection.send(("progress", (sum(sizes) if sizes else None, tries)))

    connection.send(("began", os.getpid()))
    with futures.ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(run)
        try:
            while not futures.wait([outcome], BEAT).done:
                if _is_cancelled(connection, worker):
                    return
                report()
        finally:
            stop.set()
    report()
    if (error := outcome.exception()) is None:
        connection.send(("done", outcome.result()))
    else:  # any other error may be this process's own, and the worker tries for itself
        connection.send(("failed", error) if isinstance(error, BridgeError) else ("unable", type(error).__name__))


def _take_over(environment: dict[str, str], folder: str) -> None:
    """The worker's variables and working directory, in which it found its credentials."""
    os.chdir(folder)
    for name in [name for name in os.environ if name.startswith("AWS_") and name not in environment]:
        os.environ.pop(name, None)
    os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})


def _hand_to_a_helper(connection: Connection, worker: int) -> None:
    """The next call on this connection runs in a process of its own, and so on another core."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with subprocess.Popen([sys.executable, "-m", __name__, str(worker)], stdin=connection.fileno(), env=env):
        connection.close()


def _offer(connection: Connection, worker: int, host: str, folder: Path, secret: str) -> None:
    with serving(host, folder, secret) as port:
        connection.send(("done", port))
        while not _is_cancelled(connection, worker, BEAT):
            pass


def _hold(
    connection: Connection,
    worker: int,
    server: tuple[str, str],
    name: str,
    label: Label,
    count: int,
    pieces: list[Any],
    timeout: float,
    store: tuple[dict[str, str], str, bytes] | None,
) -> None:
    """Take over `count` open files. With the way to its `store`, the agent can finish this save's upload."""

    def open_run() -> Remote:
        assert store
        _take_over(*store[:2])
        return Remote(pickle.loads(store[2]), Retrier(timeout))

    address, _holdings.timeout = _holdings.serve(*server), timeout
    files = [open(recv_handle(connection), "rb", buffering=0) for _ in range(count)]  # noqa: SIM115
    _holdings.add(name, label, [*files], pieces)
    if store:
        _holdings.may_finish(name, Upload(open_run, timeout), partial(is_running, worker))
    connection.send(("done", address))


_CALLS: dict[str, Callable[..., None]] = {
    "transfer": _transfer,
    "helper": _hand_to_a_helper,
    "offer": _offer,
    "hold": _hold,
}

if __name__ == "__main__":
    serve(Connection(0), int(sys.argv[1]))
