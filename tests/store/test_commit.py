"""Claims, uploads, and the order of writes in a commit."""

import os
import tracemalloc

import pytest

from ray_ckpt_bridge import (
    ConfigurationError,
    IncompleteCheckpointError,
    LocalDiskError,
    StorageError,
    SupersededError,
)
from ray_ckpt_bridge.core.manifest import MIB, Manifest
from ray_ckpt_bridge.core.names import SaveName
from ray_ckpt_bridge.store.records import claims, commit
from ray_ckpt_bridge.store.transfer.upload import upload
from tests.store.saving import BLOCK, save, trainer_files, upload_files, write_tree


def test_a_driver_may_restart_until_another_takes_over(run):
    first, second, other = (claims.take(run, run_id) for run_id in ("ffff", "ffff", "aaaa"))
    assert [first, second, other] == claims.listed(run) == [(1, "ffff"), (2, "ffff"), (3, "aaaa")]
    claims.check(run, other)
    for call in (lambda: claims.check(run, second), lambda: claims.take(run, "ffff")):
        with pytest.raises(SupersededError, match=r"attempt 3, run id aaaa.*RunConfig\(name"):
            call()
    assert claims.listed(run)[-1] == other


def test_of_two_claims_at_once_only_one_stands(run, monkeypatch):
    write = run.backend.put
    monkeypatch.setattr(run.backend, "put", lambda *arguments: (write("attempts/000001_bbbb", b""), write(*arguments)))
    with pytest.raises(SupersededError):
        claims.take(run, "aaaa")
    claims.check(run, (1, "bbbb"))


@pytest.mark.parametrize("run_id", ["", "A", "a1b2c_00000", "a/b"])
def test_a_run_id_that_no_listing_would_recognise_is_refused(run, run_id):
    with pytest.raises(ConfigurationError, match="run id"):
        claims.take(run, run_id)
    assert run.children() == []


def test_the_manifest_is_written_last_and_each_byte_is_sent_once(proxy, proxied, tmp_path, monkeypatch):
    files, read, pread = trainer_files(1, 2 * BLOCK + 5), [], os.pread
    monkeypatch.setattr(os, "pread", lambda *arguments: read.append(data := pread(*arguments)) or data)
    save(proxied, tmp_path, files)
    writes = proxy.requests(when=lambda request: request.method in ("PUT", "POST"))
    assert writes[-1].path.endswith("/manifest.json")
    sent = sum(request.bytes_in for request in proxy.requests("PUT", "/checkpoint/"))
    assert sent == sum(map(len, files.values()))
    assert sum(map(len, read)) == 2 * sent  # first for its checksum
    assert len(proxy.requests("PUT", "model.safetensors")) == 3


def test_memory_does_not_grow_with_a_file(run, tmp_path):
    with open(tmp_path / "big", "wb") as file:
        file.truncate(40 * MIB)
    tracemalloc.start()
    try:
        upload(run, tmp_path, {"big": 40 * MIB})
        assert tracemalloc.get_traced_memory()[1] < 4 * MIB
    finally:
        tracemalloc.stop()


def test_a_file_that_shrank_or_vanished_is_an_error_at_once(proxied, tmp_path):
    write_tree(tmp_path, {"x": b"123"})
    with pytest.raises(IncompleteCheckpointError, match="x shrank"):
        upload(proxied, tmp_path, {"x": 4})
    with pytest.raises(LocalDiskError, match=r"Cannot read .*/y"):
        upload(proxied, tmp_path, {"y": 4})
    assert proxied.children() == []


@pytest.fixture
def staged(run, tmp_path):
    claim = claims.take(run, "aaaa")
    name = str(SaveName(claim, 1, 1))
    return claim, name, Manifest(1, upload_files(run, claim, name, tmp_path / "source", trainer_files()))


def test_nothing_is_committed_unless_every_file_is_stored(run, store, staged):
    run.write(f"{staged[1]}/checkpoint/optimizer.pt", b"cut")
    with pytest.raises(StorageError, match=r"not committed.*optimizer\.pt has 3 bytes instead of 300"):
        commit.commit(run, *staged)
    assert store.latest() is None


def test_a_superseded_attempt_neither_starts_nor_commits_a_save(run, store, staged):
    claims.take(run, "bbbb")
    with pytest.raises(SupersededError):
        commit.announce(run, staged[0], "next", "checkpoint", {})
    with pytest.raises(SupersededError):
        commit.commit(run, *staged)
    assert store.latest() is None


def test_what_could_not_be_read_back_is_never_committed(run, store, staged):
    with pytest.raises(IncompleteCheckpointError, match=r"Step 1 was not committed.*'max_steps'"):
        commit.commit(run, *staged[:2], Manifest(1, max_steps=-1))
    assert store.latest() is None


@pytest.mark.parametrize("path", ["back\\slash", "not-utf8-\udcff"])
def test_a_name_that_cannot_be_stored_is_refused_before_the_upload(run, path):
    with pytest.raises(IncompleteCheckpointError, match="Rename"):
        commit.announce(run, claims.take(run, "aaaa"), "name", "checkpoint", {path: 1})
