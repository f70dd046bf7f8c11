"""Blocks that pass between a job's nodes, over HTTP. A request carries an HMAC by the job's secret, never the secret.

Nothing that a peer sends is trusted: the block mover verifies it against the save's manifest.
"""

import hashlib
import hmac
import http.client
import json
import os
import re
import socket
import socketserver
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ...core.errors import BridgeError
from ..backends.backend import CHUNK, Transient
from .retry import Retrier

PATIENCE = 15.0  # seconds that a peer has for a block, and one more for each `_SLOWEST` bytes of it
_SLOWEST = 2_000_000
_CONNECT = 3.0
_ENDED = "ended"


def digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def _name(key: str, offset: int) -> str:
    return f"{digest(key)}-{offset}"


def _signature(secret: str, request: str) -> str:
    return hmac.new(secret.encode(), request.encode(), "sha256").hexdigest()


@dataclass(frozen=True)
class Offers:
    """The verified blocks that a node has for others: for each, a hard link to a file that holds it in its place."""

    folder: Path

    def add(self, key: str, offset: int, file: Path) -> bool:
        with suppress(OSError):
            os.link(file, self.folder / _name(key, offset))
            return True
        return False

    def spare_file(self, key: str, offset: int) -> Path:
        """For a block that this node keeps only a part of."""
        return self.folder / f"{_name(key, offset)}.whole"

    def end(self) -> None:
        """No more will come, so nobody need wait."""
        with suppress(OSError):
            (self.folder / _ENDED).touch()


class Range(NamedTuple):
    file: BinaryIO  # which is closed once it is sent
    offset: int
    length: int


@contextmanager
def serving(host: str, offers: Path, secret: str) -> Iterator[int]:
    """Gives the port. A request for a block that is yet to come waits for it."""
    closed = threading.Event()

    def block(key: str, offset: int, length: int) -> Range | None:
        file = offers / f"{key}-{offset}"
        while not (file.exists() or (offers / _ENDED).exists() or closed.wait(0.02)):
            pass
        return Range(open(file, "rb"), offset, length) if file.exists() else None

    with listening(host, secret, block) as port:
        try:
            yield port
        finally:
            closed.set()


@contextmanager
def listening(
    host: str,
    secret: str,
    block: Callable[[str, int, int], Range | None],
    answer: Callable[[bytes], bytes] | None = None,
) -> Iterator[int]:
    """Gives the port. `block` gets a key's `digest`, an offset and a length, and `answer` what `Peer.ask` sends."""

    class Handler(BaseHTTPRequestHandler):
        timeout = PATIENCE

        def _signed(self, pattern: str) -> re.Match[str] | None:
            given, right = self.headers.get("Authorization", ""), _signature(secret, self.path)
            return re.fullmatch(pattern, self.path) if hmac.compare_digest(given.encode(), right.encode()) else None

        def do_GET(self) -> None:
            if not (asked := self._signed(r"/([0-9a-f]+)-(\d+)/(\d+)")):
                return self.send_error(403)
            if not (found := block(asked[1], int(asked[2]), int(asked[3]))):
                return self.send_error(404)
            with found.file:
                self.send_response(200)
                self.end_headers()
                self.connection.sendfile(*found)

        def do_POST(self) -> None:
            asked = self._signed(r"/([0-9a-f]+)/(\d+)")
            if not (
                answer and asked and hashlib.sha256(body := self.rfile.read(int(asked[2]))).hexdigest() == asked[1]
            ):
                return self.send_error(403)
            reply = answer(body)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *arguments: object) -> None:
            pass

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        daemon_threads, request_queue_size = True, 1024

        def handle_error(self, *arguments: object) -> None:
            """The other node has gone, or goes to the store."""

    with Server((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@contextmanager
def _cut_off_after(seconds: float, link: socket.socket) -> Iterator[None]:
    """A socket's own timeout would let a peer send a byte now and then for ever."""

    def cut() -> None:
        with suppress(OSError):
            twin.shutdown(socket.SHUT_RDWR)

    with link.dup() as twin:  # the HTTP client closes its own as soon as it has a reply
        link.settimeout(None)
        timer = threading.Timer(seconds, cut)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


@dataclass
class Peer:
    """Another node as a `Source`."""

    host: str
    port: int
    secret: str = field(repr=False)
    has_failed = False

    connections, retry = 8, Retrier(0)

    def uri(self, key: str = "") -> str:
        return f"the node {self.host}"

    def chunks(self, key: str, offset: int, length: int) -> Generator[bytes, None, None]:
        request, patience = f"/{_name(key, offset)}/{length}", PATIENCE + length / _SLOWEST
        try:
            with closing(http.client.HTTPConnection(self.host, self.port, _CONNECT)) as connection:
                connection.request("GET", request, headers={"Authorization": _signature(self.secret, request)})
                with _cut_off_after(patience, connection.sock), connection.getresponse() as reply:
                    while reply.status == 200 and (chunk := reply.read(CHUNK)):
                        yield chunk
        except (OSError, http.client.HTTPException) as error:
            raise Transient(type(error).__name__) from None

    def ask(self, *call: Any, patience: float = PATIENCE) -> Any:
        """JSON goes both ways. The answer has a `result` or an `error`."""
        body = json.dumps(call).encode()
        request = f"/{hashlib.sha256(body).hexdigest()}/{len(body)}"
        try:
            with closing(http.client.HTTPConnection(self.host, self.port, _CONNECT)) as connection:
                connection.request("POST", request, body, {"Authorization": _signature(self.secret, request)})
                with _cut_off_after(patience, connection.sock), connection.getresponse() as reply:
                    answer = json.loads(reply.read())
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise BridgeError(f"The agent on {self.uri()} did not answer ({type(error).__name__}).") from None
        if "error" in answer:
            raise BridgeError(f"On {self.uri()}: {answer['error']}")
        return answer["result"]
