"""Uploads save after save: blocks that the store copies, and the process that sends the rest."""

import random
import subprocess
import sys
import threading

import psutil
import pytest

from harness.cluster import ROOT
from harness.s3 import BUCKET, wait_until
from ray_ckpt_bridge import StorageError
from ray_ckpt_bridge.store.transfer import blocks, reuse, sender
from ray_ckpt_bridge.store.transfer.sender import Sender

BLOCK = 5 << 20
DATA = random.Random(0).randbytes(3 * BLOCK + 100)


class Saves:
    def __init__(self, run, proxy, folder, apart):
        self.run, self.proxy, self.folder, self.sender, self.count = run, proxy, folder, Sender(in_subprocess=apart), 0

    def save(self, progress=lambda size: None):
        """Change the second block, upload, verify, and return how many whole blocks were sent."""
        self.count += 1
        path = f"global_step{self.count}/weights"
        (self.folder / path).parent.mkdir()
        (self.folder / path).write_bytes(DATA[:BLOCK] + bytes([self.count]) + DATA[BLOCK + 1 :])
        self.proxy.log.clear()
        entries = self.sender.send(self.run, self.folder, {path: len(DATA)}, 0, progress)
        assert blocks.check(self.run, entries) == []
        return sum(request.bytes_in == BLOCK for request in self.proxy.log)


@pytest.fixture
def saves(proxied, proxy, tmp_path):
    return Saves(proxied, proxy, tmp_path, apart=False)


@pytest.fixture
def apart(proxied, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(sender, "LARGE", BLOCK)
    saves = Saves(proxied, proxy, tmp_path, apart=True)
    yield saves
    saves.sender.close()


def uploaders(parent=None):
    children = psutil.Process(parent).children()
    return [child for child in children if child.status() != "zombie" and sender.__name__ in child.cmdline()]


def test_only_changed_blocks_are_sent_and_now_and_then_all(saves, monkeypatch):
    monkeypatch.setattr(reuse, "CHAIN", 3)
    assert [saves.save() for _ in range(5)] == [3, 1, 1, 3, 1]


def test_a_source_that_is_gone_or_cut_short_is_sent_again(saves):
    saves.save()
    saves.run.delete_folder("global_step1")
    assert saves.save() == 3
    saves.run.write("global_step2/weights", b"short")
    assert saves.save() == 3


def test_damage_does_not_spread(saves, s3):
    saves.save()
    key = f"{saves.run.backend.root.removeprefix(f'{BUCKET}/')}/global_step1/weights"
    s3.write(key, b"!" + s3.read(key)[1:])
    assert saves.save() == 2


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["403", "500"])
def test_a_store_that_cannot_copy_is_sent_everything_and_soon_not_asked(saves, proxy, fault):
    refusals = proxy.inject(fault, "PUT", when=lambda request: "x-amz-copy-source" in request.headers, times=None)
    assert [saves.save() for _ in range(4)] == [3] * 4
    asked = refusals.hits
    assert (saves.save(), refusals.hits) == (3, asked)


def test_a_process_of_its_own_sends_retries_and_reports_errors(apart, proxy):
    retries, moved = [], []
    apart.run.retry.on_retry = lambda: retries.append(1)
    proxy.inject("503", "POST")
    assert [apart.save(moved.append), apart.save()] == [3, 1]
    assert retries and moved and len(uploaders()) == 1

    proxy.inject("403", "POST")
    with pytest.raises(StorageError) as refusal:
        apart.save()
    assert refusal.value.code == "access-denied"
    assert uploaders() == []


def test_the_worker_takes_over_from_a_process_that_was_killed(apart, proxy, caplog):
    held = proxy.hold("PUT", "weights")
    killer = threading.Thread(target=lambda: (held.wait(), uploaders()[0].kill(), held.release()))
    killer.start()
    assert apart.save() >= 3
    killer.join()
    assert "uploads by itself" in caplog.text


WORKER = """
import os, sys, time
from pathlib import Path
from ray_ckpt_bridge import CheckpointStore
from ray_ckpt_bridge.store.transfer import sender
sender.LARGE = 0
kept = sender.Sender(in_subprocess=True)
kept.send(CheckpointStore(sys.argv[1]).remote, Path(), {"file": 1}, 0, lambda size: None)
if os.fork():  # as for a loader's worker, which holds the socket open
    print(flush=True)
time.sleep(60)
"""


def test_the_process_dies_with_its_worker(s3, tmp_path):
    (tmp_path / "file").write_text("x")
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r}){WORKER}", s3.uri(s3.new_prefix())]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        [uploader], children = uploaders(worker.pid), psutil.Process(worker.pid).children()
        worker.kill()
        try:
            wait_until(lambda: not uploader.is_running() or uploader.status() == "zombie", "its end", 30)
        finally:
            for child in (child for child in children if child != uploader):
                child.kill()
