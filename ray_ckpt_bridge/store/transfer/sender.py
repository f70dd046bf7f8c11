"""One rank's uploads. Large ones run in a subprocess, so that they do not compete with training for the GIL.

This file is also that subprocess's program.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ...core.errors import BridgeError
from ...core.log import logger
from ...core.manifest import MIB, FileEntry
from ..backends.s3 import S3Backend, S3Connection
from .remote import Progress, Remote
from .retry import Retrier
from .reuse import Reuse
from .upload import upload

LARGE = 32 * MIB  # a smaller save is uploaded in less time than the subprocess takes to start


class Sender:
    def __init__(self, *, in_subprocess: bool) -> None:
        self._in_subprocess, self._reuse = in_subprocess, Reuse()
        self._process: subprocess.Popen[bytes] | None = None

    def send(
        self, remote: Remote, source: Path, sizes: Mapping[str, int], rank: int, progress: Progress
    ) -> list[FileEntry]:
        if self._in_subprocess and isinstance(remote.backend, S3Backend) and sum(sizes.values()) >= LARGE:
            try:
                return self._send_in_subprocess(remote, remote.backend, (source, dict(sizes), rank), progress)
            except (EOFError, OSError, pickle.PicklingError, TypeError, AttributeError) as error:
                if self._in_subprocess:
                    logger.warning(
                        f"The upload process failed ({type(error).__name__}), so this worker uploads by itself."
                    )
                    self.close()
                else:
                    raise BridgeError("The upload was given up.") from None
            except BaseException:
                self.close()
                raise
        return upload(remote, source, sizes, rank, progress, self._reuse)

    def _send_in_subprocess(
        self, remote: Remote, backend: S3Backend, files: Any, progress: Progress
    ) -> list[FileEntry]:
        """Settings and credentials go through the socket, and never into a command line or a file."""
        if self._process is None:
            ours, theirs = socket.socketpair()
            with theirs:
                self._socket = Connection(ours.detach())
                env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"}
                self._process = subprocess.Popen(
                    [sys.executable, "-m", __name__, str(os.getpid())], stdin=theirs.fileno(), env=env
                )
        store = backend.connection.settings, backend.connection.socket_timeout
        self._socket.send((dict(os.environ), store, backend.root, remote.retry.timeout, files, self._reuse))
        while True:
            kind, value = self._socket.recv()
            if kind == "moved":
                progress(value)
            elif kind == "retry":
                remote.retry.on_retry()
            elif kind == "failed":
                raise value
            else:
                entries, self._reuse = value
                return entries

    def close(self) -> None:
        process, self._process, self._in_subprocess = self._process, None, False
        if process:
            process.terminate()  # on which it aborts its open uploads
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()
            process.wait()


class _Subprocess:
    def __init__(self) -> None:
        self._socket, self._lock = Connection(0), threading.Lock()
        self._connection: S3Connection | None = None
        self._moved, self._reported_at = 0, 0.0

    def _reply(self, kind: str, value: Any = None) -> None:
        with self._lock:
            self._socket.send((kind, value))

    def _progress(self, size: int) -> None:
        self._moved += size
        if (now := time.monotonic()) - self._reported_at > 0.25:
            moved, self._moved, self._reported_at = self._moved, 0, now
            self._reply("moved", moved)

    def serve(self) -> None:
        while True:
            environment, store, root, timeout, (source, sizes, rank), reuse = self._socket.recv()
            os.environ.update(environment)
            if not self._connection or (self._connection.settings, self._connection.socket_timeout) != store:
                self._connection = S3Connection(*store)
                self._connection.worked.set()  # the worker has already used these settings
            remote = Remote(S3Backend(self._connection, root), Retrier(timeout, lambda: self._reply("retry")))
            try:
                self._reply("done", (upload(remote, source, sizes, rank, self._progress, reuse), reuse))
            except BridgeError as error:
                self._reply("failed", error)


def _exit_with(parent: int) -> None:
    """Polls, because the socket stays open after the worker's death: its DataLoader workers hold it too."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=[int(sys.argv[1])], daemon=True).start()
    with suppress(EOFError, ConnectionError):
        _Subprocess().serve()
