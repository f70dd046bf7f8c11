"""An HTTP proxy on loopback that breaks chosen requests and logs all of them.

with FaultProxy(s3.port) as proxy:
    uri = s3.uri(prefix, proxy.port)
    proxy.inject("503", "PUT", "model.safetensors", times=3)
    held = proxy.hold("PUT", "manifest.json")
    ...
    held.wait()
    held.release()
"""

import http.client
import socket
import socketserver
import struct
import threading
from contextlib import closing, suppress
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote

FAULTS = {
    "reset": "reset the connection halfway through the request's body, or else through the reply's",
    "stall": "never answer, and never pass the request on",
    "403": "answer AccessDenied",
    "400": "answer InvalidRequest",
    "501": "answer NotImplemented",
    "expired": "answer ExpiredToken",
    "500": "answer InternalError",
    "503": "answer SlowDown",
    "lost_reply": "pass the request on, then reset the connection instead of answering",
    "short": "announce the whole reply, send half of it, and close",
    "empty": "announce the whole reply, send none of its body, and close",
    "flip": "flip one bit of the reply's body",
    "corrupt": "flip one bit of the request's body",
    "hold": "pass the request on only after `release()`",
}
_ERRORS = {
    "expired": "ExpiredToken",
    "400": "InvalidRequest",
    "403": "AccessDenied",
    "500": "InternalError",
    "501": "NotImplemented",
    "503": "SlowDown",
}


@dataclass
class Request:
    method: str
    path: str  # decoded: /bucket/key
    query: dict
    headers: dict  # by lower-case name, without the credentials
    bytes_in: int = 0  # of the request's body
    bytes_out: int = 0  # of the reply's body
    status: int | None = None  # the store's answer, or the injected one
    fault: str | None = None


def _matcher(method, path, when):
    def matches(request):
        return (
            method in (None, request.method)
            and (path is None or (path(request.path) if callable(path) else path in request.path))
            and (when is None or when(request))
        )

    return matches


def _flipped(body):
    middle = len(body) // 2
    return body and body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :]


class Rule:
    def __init__(self, fault, matches, times, skip):
        self.fault, self._matches, self._times, self._skip = fault, matches, times, skip
        self.hits = 0
        self._hit, self._released = threading.Event(), threading.Event()

    def wait(self, timeout=120):
        """Block until a request has met this rule."""
        if not self._hit.wait(timeout):
            raise TimeoutError(f"No request met the {self.fault} rule in {timeout} s")

    def release(self):
        """End the rule. Held requests go on to the store, and stalled ones are dropped."""
        self._released.set()

    def _takes(self, request):
        if self._released.is_set() or self.hits == self._times or not self._matches(request):
            return False
        self._skip -= 1
        self.hits += self._skip < 0
        return self._skip < 0


class FaultProxy:
    def __init__(self, upstream_port):
        self.upstream_port = upstream_port
        self.log = []
        self._rules, self._clients = [], set()
        self._lock = threading.Lock()
        self._is_down = False

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Connection)
        self._server.proxy = self
        self.port = self._server.server_address[1]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.down()
        self.clear()
        self._server.shutdown()
        self._server.server_close()

    def inject(self, fault, method=None, path=None, *, when=None, times=1, skip=0):
        """Break `times` matching requests (None: all), after letting `skip` of them pass.

        `path` is a part of the decoded path or a predicate on it; `when` is a predicate on the `Request`.
        """
        assert fault in FAULTS, f"{fault!r} is not one of {list(FAULTS)}"
        rule = Rule(fault, _matcher(method, path, when), times, skip)
        with self._lock:
            self._rules.append(rule)
        return rule

    def hold(self, method=None, path=None, *, when=None, times=None, skip=0):
        return self.inject("hold", method, path, when=when, times=times, skip=skip)

    def clear(self):
        """Release every rule."""
        with self._lock:
            rules, self._rules = self._rules, []
        for rule in rules:
            rule.release()

    def down(self):
        """Cut every connection, and each new one, until `up()`. What is held now never reaches the store."""
        with self._lock:
            self._is_down = True
            clients, self._clients = self._clients, set()
        for client in clients:
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def up(self):
        self._is_down = False

    def requests(self, method=None, path=None, *, when=None):
        return list(filter(_matcher(method, path, when), list(self.log)))


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256


class _Connection(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        proxy = self.server.proxy
        with proxy._lock:
            if proxy._is_down:
                return self._reset()
            proxy._clients.add(self.connection)
        try:
            with suppress(OSError, http.client.HTTPException):
                while self._serve(proxy):
                    pass
        finally:
            with proxy._lock:
                proxy._clients.discard(self.connection)

    def _serve(self, proxy):
        """One request. Returns whether the connection stays open."""
        line = self.rfile.readline().decode("latin-1").split()
        if len(line) != 3:
            return False
        method, target, _ = line
        headers = http.client.parse_headers(self.rfile)
        path, _, query = target.partition("?")
        public = {name.lower(): value for name, value in headers.items()}
        for secret in ("authorization", "x-amz-security-token"):
            public.pop(secret, None)
        request = Request(method, unquote(path), dict(parse_qsl(query, keep_blank_values=True)), public)
        with proxy._lock:
            rule = next((rule for rule in proxy._rules if rule._takes(request)), None)
            fault = request.fault = rule.fault if rule else None
            proxy.log.append(request)

        if headers.get("Expect", "").lower() == "100-continue":
            del headers["Expect"]
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        length = int(headers.get("Content-Length", 0))
        chunked = "chunked" in headers.get("Transfer-Encoding", "")
        if fault == "reset" and (length or chunked):
            request.bytes_in = len(self.rfile.read(length // 2 or 1))
            rule._hit.set()
            return self._reset()
        body = self._read_chunked() if chunked else self._read(length)
        request.bytes_in = len(body)
        if fault == "corrupt":
            body = _flipped(body)

        if fault in ("hold", "stall"):
            rule._hit.set()
            rule._released.wait()
            if fault == "stall" or self.connection not in proxy._clients:
                return self._reset()
        if fault in _ERRORS:
            error = f"<Error><Code>{_ERRORS[fault]}</Code><Message>injected</Message></Error>".encode()
            status, reply_headers, reply = (
                400 if fault == "expired" else int(fault),
                [("Content-Type", "application/xml")],
                error,
            )
        else:
            status, reply_headers, reply = self._forward(proxy.upstream_port, method, target, headers, body)
        request.status = status
        if rule:
            rule._hit.set()
        return self._reset() if fault == "lost_reply" else self._answer(request, reply_headers, reply)

    def _read(self, length):
        data = self.rfile.read(length)
        if len(data) < length:
            raise ConnectionError("the client went away")
        return data

    def _read_chunked(self):
        """The body with its framing and trailers, as it came."""
        pieces = []
        while True:
            pieces.append(self.rfile.readline())
            if not pieces[-1].endswith(b"\n"):
                raise ConnectionError("the client went away")
            if not (size := int(pieces[-1].partition(b";")[0], 16)):
                break
            pieces.append(self._read(size + 2))
        while pieces[-1].strip():
            pieces.append(self.rfile.readline())
        return b"".join(pieces)

    @staticmethod
    def _forward(port, method, target, headers, body):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as upstream:
            upstream.putrequest(method, target, skip_host=True, skip_accept_encoding=True)  # Host is signed
            for name, value in headers.items():
                upstream.putheader(name, value)
            with suppress(ConnectionError):  # a store may refuse a request before it has read the body
                upstream.endheaders(body)
            reply = upstream.getresponse()
            return reply.status, reply.getheaders(), reply.read()

    def _answer(self, request, headers, body):
        is_head = request.method == "HEAD"
        dropped = ("connection", "transfer-encoding", *(() if is_head else ("content-length",)))
        lines = [f"HTTP/1.1 {request.status} {http.client.responses.get(request.status, 'Unknown')}"]
        lines += [f"{name}: {value}" for name, value in headers if name.lower() not in dropped]
        if is_head:
            body = b""
        else:
            lines.append(f"Content-Length: {len(body)}")
        if request.fault == "flip":
            body = _flipped(body)
        if request.fault in ("short", "reset"):
            body = body[: len(body) // 2]
        if request.fault == "empty":
            body = b""
        request.bytes_out = len(body)
        self.wfile.write("\r\n".join([*lines, "", ""]).encode("latin-1") + body)
        return self._reset() if request.fault == "reset" else request.fault not in ("short", "empty")

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.rfile.close()
        self.connection.close()
        return False
