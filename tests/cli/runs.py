"""Runs to point the command line at, and ways to call it."""

import json
import os
import pty
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ray_ckpt_bridge import CheckpointStore
from ray_ckpt_bridge.core.names import SaveName
from ray_ckpt_bridge.store.records import claims
from ray_ckpt_bridge.store.records.heartbeat import HeartbeatWriter
from tests.store import saving

COMMAND = [sys.executable, "-m", "ray_ckpt_bridge.cli"]
ROOT = Path(__file__).parents[2]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)

    @property
    def steps(self):
        assert self.code == 0, self.err
        return [entry["step"] for entry in self.json]

    def fails(self, code, *words):
        """One message, with these words in it, and no data."""
        assert (self.code, self.out) == (code, ""), self.err
        assert self.err.startswith("error: ") and self.err.count("\n") == 1, self.err
        assert [word for word in words if word not in self.err] == [], self.err


class Run:
    def __init__(self, uri, scratch):
        self.uri, self.scratch = str(uri), scratch
        self.remote = CheckpointStore(self.uri).remote
        self.claim = None
        self.saves = 0

    def restart(self):
        self.claim = claims.take(self.remote, "aaaa")

    def _next(self):
        if self.claim is None:
            self.restart()
        self.saves += 1
        return self.saves

    def save(self, step, files=None, **fields):
        number = self._next()
        return saving.save(self.remote, self.scratch, files, claim=self.claim, number=number, step=step, **fields)

    def export(self, name, files):
        return self.save(0, files, parent_folder=f"exports/{name}/", resumable=False)

    def abandon(self, step):
        number = self._next()
        name = str(SaveName(self.claim, number, step))
        saving.upload_files(self.remote, self.claim, name, self.scratch / name, saving.trainer_files(step))
        return name

    def save_as_ray_does(self, step, name=None, **state):
        name = name or f"checkpoint_2026-01-02_03-04-{step:02d}.678901"
        files = saving.trainer_files(step) | {"trainer_state.json": json.dumps({"global_step": step, **state}).encode()}
        for path, data in files.items():
            self.remote.write(f"{name}/checkpoint/{path}", data)
        return name, files

    def tell_ray(self, *names):
        saving.tell_ray(self.remote, names)

    def flip_a_bit(self, name, path="model.safetensors"):
        data = bytearray(self.remote.read(f"{name}/checkpoint/{path}", 1 << 30))
        data[-1] ^= 1
        self.remote.write(f"{name}/checkpoint/{path}", bytes(data))

    def contents(self):
        return {path: self.remote.read(path, 1 << 30) for path in self.remote.walk("")}


def in_a_pipe(*arguments, **env):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT, env={**os.environ, **env}
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def on_a_terminal(*arguments, stdout=None):
    """`err` is what reached the terminal. Stdout goes there too, unless `stdout` is `subprocess.PIPE`."""
    ours, theirs = pty.openpty()
    env = {name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "COLUMNS")}
    command = [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(
        command, stdin=theirs, stdout=stdout or theirs, stderr=theirs, cwd=ROOT, env=env | {"TERM": "xterm-256color"}
    ) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(ours, 1 << 16):
                shown += chunk
        out = process.stdout.read().decode() if stdout else ""
    os.close(ours)
    return Outcome(process.returncode, out, shown.decode())


@contextmanager
def living(run):
    """Write a job's heartbeat in the run, and mark the job as ended afterwards."""
    writer = HeartbeatWriter(run.remote)
    try:
        yield writer
    finally:
        writer.set("ended")


def killed_at(held, proxy, *arguments):
    """Kill a command while the proxy holds one of its requests, which then never reaches the store."""
    with subprocess.Popen([*COMMAND, *map(str, arguments)], cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        try:
            held.wait()
        finally:
            process.kill()
    proxy.down()
    proxy.clear()
    proxy.up()
    proxy.log.clear()
