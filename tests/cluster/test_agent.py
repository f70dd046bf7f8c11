"""A worker's calls to an agent, which is a process without Ray here."""

import os
import random
import signal
import socket
import subprocess
import sys
import threading
import uuid
from functools import partial

import pytest

from harness.agents import local_agent, process_of
from harness.cluster import ROOT
from harness.proxy import FaultProxy
from harness.s3 import wait_until
from ray_ckpt_bridge import CheckpointStore, DamagedCheckpointError, StorageError
from ray_ckpt_bridge.cluster.agent import calls, client
from ray_ckpt_bridge.store.transfer import blocks
from ray_ckpt_bridge.store.transfer.download import download
from ray_ckpt_bridge.store.transfer.reuse import Reuse
from ray_ckpt_bridge.store.transfer.upload import upload_reusing

DATA = random.Random(0).randbytes(11 << 20)


@pytest.fixture
def proxy(s3):
    with FaultProxy(s3.port) as started:
        yield started


@pytest.fixture
def remote(s3, proxy):
    return CheckpointStore(s3.uri(s3.new_prefix(), proxy.port)).remote


@pytest.fixture
def agent(monkeypatch):
    monkeypatch.setattr(client, "LARGE", 1)
    yield (agent := local_agent(uuid.uuid4().hex))
    for process in agent.started:
        process.kill()
        process.wait()


def send(agent, remote, folder, progress=lambda size: None):
    (folder / "weights").write_bytes(DATA)
    work = partial(upload_reusing, folder, {"weights": len(DATA)}, 0, Reuse())
    return agent.run(work, len(DATA), remote, progress, threading.Event())[0]


def test_the_agent_sends_retries_and_reports_errors(agent, remote, proxy, tmp_path, caplog):
    retries, moved = [], []
    remote.retry.on_retry = lambda: retries.append(1)
    proxy.inject("503", "POST")
    entries = send(agent, remote, tmp_path, moved.append)
    assert remote.backend.connection._client is None, "the worker made a request"
    assert (len(retries), sum(moved), blocks.check(remote, entries)) == (1, len(DATA), [])

    proxy.inject("403", "POST")
    with pytest.raises(StorageError) as refusal:
        send(agent, remote, tmp_path)
    assert refusal.value.code == "access-denied"
    assert "agent failed" not in caplog.text


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_the_worker_takes_over_from_an_agent_that_dies_or_hangs(
    agent, remote, proxy, tmp_path, caplog, fate, monkeypatch
):
    def once_held():
        held.wait()
        first.send_signal(fate)
        held.release()

    held, first = proxy.hold("PUT", "weights"), process_of(agent)
    monkeypatch.setattr(client, "_SILENCE", 3)
    threading.Thread(target=once_held).start()
    assert blocks.check(remote, send(agent, remote, tmp_path)) == []
    assert "moves the files by itself" in caplog.text
    assert (agent.started[0].wait(10), len(agent.started)) == (-signal.SIGKILL, 2)


def test_the_worker_does_the_work_if_no_agent_starts(remote, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(client, "LARGE", 1)
    monkeypatch.setattr(client, "_START", 0)
    agent = client.Agent(client.Site("127.0.0.1", f"\0{uuid.uuid4().hex}", True, str, lambda: 1 / 0, "", "", dict))
    assert blocks.check(remote, send(agent, remote, tmp_path)) == []
    with agent.offering(tmp_path, "secret") as address:
        assert address is None
    assert caplog.text.count("moves the files by itself") == 1


@pytest.mark.slow
def test_a_large_download_is_divided_among_processes_that_end_with_it(
    agent, remote, proxy, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(client, "PER_PROCESS", 5 << 20)
    monkeypatch.setattr(client, "PROCESSES", 2)
    entries, helpers = send(agent, remote, tmp_path), []
    held = proxy.hold("GET", when=lambda request: request.headers["range"].startswith(f"bytes={5 << 20}-"))
    threading.Thread(target=lambda: (held.wait(), helpers.extend(process_of(agent).children()), held.release())).start()
    assert download(remote, entries, tmp_path / "to", overwrite=True, mover=agent.fill) == len(DATA)
    assert ((tmp_path / "to/weights").read_bytes() == DATA, len(helpers)) == (True, 1)

    remote.write("weights", DATA[: 6 << 20] + bytes(5 << 20))
    with pytest.raises(DamagedCheckpointError):
        download(remote, entries, tmp_path / "again", overwrite=True, mover=agent.fill)
    wait_until(lambda: not process_of(agent).children(), "the helpers to end", 30)
    assert "agent failed" not in caplog.text


WORKER = """
import os, sys, time
from pathlib import Path
from harness.agents import local_agent
from ray_ckpt_bridge import CheckpointStore
from ray_ckpt_bridge.cluster.agent import client
from ray_ckpt_bridge.store.transfer.upload import upload_reusing
from functools import partial
from threading import Event

def fork(size):  # as for a loader's worker, which holds the socket open
    if not os.fork():
        sys.stdin.read()
        os._exit(0)
    print(flush=True)
    time.sleep(60)

work = partial(upload_reusing, Path.cwd(), {"weights": 11 << 20}, 0, None)
local_agent(sys.argv[1]).run(work, client.LARGE, CheckpointStore(sys.argv[2]).remote, fork, Event())
"""


@pytest.mark.slow
def test_a_dead_workers_upload_is_aborted(agent, s3, proxy, tmp_path):
    (tmp_path / "weights").write_bytes(DATA)
    process_of(agent)
    proxy.inject("503", "PUT", times=None)
    command = [sys.executable, "-c", WORKER, agent.site.address.rpartition("-")[2], s3.uri(s3.new_prefix(), proxy.port)]
    pipes, env = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, cwd=tmp_path, env=env, **pipes) as worker:
        worker.stdout.readline()
        worker.kill()
        assert wait_until(lambda: proxy.requests("DELETE", "weights"), "the abort", 30)


def test_another_users_process_is_refused(monkeypatch):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert calls.other_end(ours) == os.getpid()
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(PermissionError):
            calls.other_end(ours)


@pytest.mark.parametrize(("answers", "asked"), [(["here", "starting", "elsewhere"], 3), (["starting"] * 9, 2)])
def test_an_agent_with_no_worker_stays_only_while_the_job_may_place_one(answers, asked, monkeypatch):
    monkeypatch.setattr(calls, "RESTART", 0.99 if asked == 2 else 60)
    (dead := subprocess.Popen(["true"])).wait()
    left = [*answers]
    calls.listen(f"\0{uuid.uuid4().hex}", dead.pid, lambda: left.pop(0))
    assert 0 < len(answers) - len(left) <= asked and "elsewhere" not in left
