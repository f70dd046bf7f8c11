"""Uploads save after save: the store copies the blocks that have not changed."""

import random

import pytest

from harness.s3 import BUCKET
from ray_ckpt_bridge.store.transfer import blocks, reuse
from ray_ckpt_bridge.store.transfer.upload import upload

BLOCK = 5 << 20
DATA = random.Random(0).randbytes(3 * BLOCK + 100)


class Saves:
    def __init__(self, run, proxy, folder):
        self.run, self.proxy, self.folder, self.reuse, self.count = run, proxy, folder, reuse.Reuse(), 0

    def save(self):
        """Change the second block, upload, verify, and return how many whole blocks were sent."""
        self.count += 1
        path = f"global_step{self.count}/weights"
        (self.folder / path).parent.mkdir()
        (self.folder / path).write_bytes(DATA[:BLOCK] + bytes([self.count]) + DATA[BLOCK + 1 :])
        self.proxy.log.clear()
        entries = upload(self.run, self.folder, {path: len(DATA)}, reuse=self.reuse)
        self.reuse.end_save()
        assert blocks.check(self.run, entries) == []
        return sum(request.bytes_in == BLOCK for request in self.proxy.log)


@pytest.fixture
def saves(proxied, proxy, tmp_path):
    return Saves(proxied, proxy, tmp_path)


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
