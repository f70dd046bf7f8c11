"""Stores and networks with demands of their own: proxies, Object Lock, mounted buckets, slow deletes, Azure."""

import errno
import io
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from pyarrow import fs as arrow

from harness.s3 import BUCKET, free_port, wait_until
from ray_ckpt_bridge import CheckpointStore, StorageError
from ray_ckpt_bridge.store.backends import location
from ray_ckpt_bridge.store.backends.backend import CHUNK
from ray_ckpt_bridge.store.backends.filesystem import FilesystemBackend
from ray_ckpt_bridge.store.probe import check_filesystem, probe
from ray_ckpt_bridge.store.transfer.remote import Remote
from tests.store.conftest import BACKENDS, arrow_s3, open_run
from tests.store.saving import BLOCK, read_tree, save, trainer_files

FILES = {**trainer_files(1, BLOCK + 1000), "empty": b""}


@pytest.fixture
def dead_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HTTP_PROXY", f"http://me:hush@127.0.0.1:{free_port()}")


def test_a_proxy_variable_that_pyarrow_ignores_is_ignored_in_its_place(s3, dead_proxy, clock):
    assert check_filesystem(arrow_s3(s3.port), f"{BUCKET}/{s3.new_prefix()}") is True


def test_a_uri_obeys_the_proxy_and_the_error_says_how_to_go_around_it(s3, dead_proxy, clock, monkeypatch):
    with pytest.raises(StorageError, match=r"HTTP_PROXY.*NO_PROXY") as caught:
        CheckpointStore(s3.uri("run")).exists()
    assert "hush" not in str(caught.value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert not CheckpointStore(s3.uri(s3.new_prefix())).exists()


def test_a_bucket_with_a_default_retention_takes_a_save(s3, tmp_path):
    bucket = s3.new_prefix()
    s3.client.create_bucket(Bucket=bucket, ObjectLockEnabledForBucket=True)
    lock = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}}
    s3.client.put_object_lock_configuration(Bucket=bucket, ObjectLockConfiguration=lock)
    store = CheckpointStore(f"{bucket}/run", arrow_s3(s3.port))
    save(store.remote, tmp_path, FILES)
    assert store.verify(store.get()) == []


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.EPERM, errno.EOPNOTSUPP])
def test_a_mount_that_cannot_rename_is_told_to_use_the_bucket(number, tmp_path, monkeypatch):
    def refuse(source, target):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(StorageError, match=r"cannot rename.*Mountpoint.*s3://") as caught:
        probe(location.from_uri(tmp_path, 1))
    assert (caught.value.code, read_tree(tmp_path)) == ("unsupported", {})


def test_a_checkpoint_loses_its_manifest_first_and_then_its_files_all_at_once(proxy, proxied, tmp_path):
    name = save(proxied, tmp_path, {f"file-{index}": b"1" for index in range(20)})
    proxy.log.clear()
    held = proxy.hold("DELETE", "/file-")
    with ThreadPoolExecutor(1) as pool:
        deleting = pool.submit(proxied.delete_folder, name)
        try:
            wait_until(lambda: held.hits == 20, "all deletes to be under way", timeout=20)
            assert proxy.log[0].path.endswith("manifest.json")
            assert "manifest.json" not in proxied.children(name)
        finally:
            held.release()
    deleting.result()
    assert name not in proxied.children()


@pytest.mark.parametrize("kind", BACKENDS)
def test_a_deletion_that_is_cut_short_leaves_no_commit(kind, s3, tmp_path, monkeypatch):
    run = open_run(kind, s3, tmp_path / "bucket")
    name = save(run, tmp_path)
    monkeypatch.setattr(type(run.backend), "delete_folder", lambda self, folder: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.delete_folder(name)
    assert [found.status for found in CheckpointStore.over(run).list()] == ["incomplete"]


@pytest.mark.parametrize("make", [lambda: arrow_s3(9), lambda: arrow.AzureFileSystem("team", account_key="eA==")])
def test_a_stream_that_queues_in_memory_is_flushed_as_it_goes(make):
    """Arrow's own name for the filesystem, and a stream that only counts."""

    class Stream(io.RawIOBase):
        queued = most = 0

        def write(self, data):
            self.queued += len(data)
            self.most = max(self.most, self.queued)

        def flush(self):
            self.queued = 0

    class Body(list):
        def read(self):
            return self.pop() if self else b""

    stream = Stream()
    filesystem = SimpleNamespace(
        type_name=make().type_name,
        create_dir=lambda path: None,
        open_output_stream=lambda path, compression: stream,
        get_file_info=lambda path: SimpleNamespace(size=0),
    )
    FilesystemBackend(filesystem, "box/run").put("big", Body([bytes(CHUNK)] * 200))
    assert stream.most == 32 * CHUNK


@pytest.mark.parametrize("kind", ["boto3", "arrow-as-is", "s3fs-as-is"])
def test_errors_carry_the_same_codes_on_every_backend(kind, s3, proxy):
    run = open_run(kind, s3, port=proxy.port, timeout=0)

    def code_of(remote):
        with pytest.raises(StorageError) as caught:
            remote.write("x", b"1")
        assert caught.value.remedy
        return caught.value.code

    assert code_of(Remote(run.backend.at("no-such-bucket/run"), run.retry)) == "no-bucket"
    proxy.inject("403", times=None)
    assert code_of(run) == "access-denied"
    proxy.down()
    assert code_of(run) == "unreachable"
