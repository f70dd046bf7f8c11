"""Bytes that are damaged on their way to the store."""

import os

import pytest

from harness.proxy import FaultProxy
from harness.s3 import S3Server
from ray_ckpt_bridge import CheckpointStore, StorageError
from ray_ckpt_bridge.store.backends import location
from ray_ckpt_bridge.store.transfer.remote import Remote
from ray_ckpt_bridge.store.transfer.retry import Retrier
from tests.needs import need, need_programs
from tests.store.conftest import open_run
from tests.store.saving import BLOCK, read_tree, save, trainer_files

FILES = {**trainer_files(1, BLOCK + 1000), "empty": b""}
CRC32, MD5 = "x-amz-checksum-crc32", "content-md5"


def connected(server, proxy, timeout=30):
    return Remote(location.from_uri(server.uri(server.new_prefix(), proxy.port), 60), Retrier(timeout))


def first_upload_of_each():
    seen = set()

    def matches(request):
        identity = request.path, request.query.get("partNumber")
        is_new = identity not in seen and int(request.headers.get("content-length", 0)) > 0
        seen.add(identity)
        return is_new

    return matches


def assert_intact(run, tmp_path):
    store = CheckpointStore.over(run)
    assert read_tree(store.download(store.get(), tmp_path / "out")) == FILES


@pytest.fixture
def minio(s3):
    need(s3.kind == "minio", "MinIO, as moto checks no checksum")
    return s3


@pytest.fixture
def seaweedfs(tmp_path):
    """It ignores CRC32."""
    need_programs("weed")
    with S3Server(tmp_path / "weed", "seaweedfs") as server:
        yield server


@pytest.mark.parametrize("kind", ["minio", pytest.param("seaweedfs", marks=pytest.mark.slow)])
def test_a_damaged_upload_is_refused_and_sent_again(kind, request, tmp_path):
    server = request.getfixturevalue(kind)
    with FaultProxy(server.port) as proxy:
        rule = proxy.inject("corrupt", "PUT", when=first_upload_of_each(), times=None)
        run, copy = connected(server, proxy), connected(server, proxy)
        run.write("first", b"of a connection")
        assert run.read("first", 99) == b"of a connection"
        save(run, tmp_path, FILES)
        assert rule.hits > len(FILES)
        assert_intact(run, tmp_path)

        local = CheckpointStore(tmp_path / "local")
        save(local.remote, tmp_path, FILES)
        local.copy(CheckpointStore.over(copy), quick=True)
        assert_intact(copy, tmp_path / "copy")


@pytest.mark.parametrize("kind", ["arrow-as-is", "s3fs-as-is"])
def test_a_filesystem_used_as_it_is_stores_no_damage_either(kind, minio, proxy, clock, tmp_path):
    rule = proxy.inject("corrupt", "PUT", "optimizer.pt")
    run = open_run(kind, minio, port=proxy.port)
    save(run, tmp_path, FILES)
    assert rule.hits == 1
    assert_intact(run, tmp_path)


def test_uploads_that_are_always_damaged_commit_nothing(minio, proxy, clock, tmp_path):
    proxy.inject("corrupt", "PUT", "optimizer.pt", times=None)
    run = connected(minio, proxy)
    with pytest.raises(StorageError, match=r"optimizer\.pt.*damaged on the way"):
        save(run, tmp_path)
    assert CheckpointStore.over(run).latest() is None


def test_a_store_that_checks_crc32_gets_each_byte_once_and_no_trailer(s3, proxy, tmp_path):
    save(connected(s3, proxy), tmp_path, FILES)
    uploads = proxy.requests("PUT")
    assert all(CRC32 in each.headers and not {MD5, "x-amz-trailer"} & each.headers.keys() for each in uploads)
    assert sum(each.bytes_in for each in uploads if "/checkpoint/" in each.path) == sum(map(len, FILES.values()))


@pytest.mark.parametrize("refusal", ["400", "501"])
def test_a_store_that_refuses_crc32_gets_md5_from_then_on(refusal, s3, proxy, tmp_path):
    run = connected(s3, proxy, timeout=0)
    rule = proxy.inject(refusal, "PUT", when=lambda request: CRC32 in request.headers, times=None)
    save(run, tmp_path, FILES)
    assert_intact(run, tmp_path)
    assert rule.hits == 1
    assert all(MD5 in request.headers for request in proxy.requests("PUT")[1:])


def test_a_refusal_for_another_reason_does_not_end_crc32(s3, proxy):
    run = connected(s3, proxy)
    proxy.inject("400", "PUT", "refused", times=None)
    with pytest.raises(StorageError, match="InvalidRequest"):
        run.write("refused", b"1")
    run.write("taken", os.urandom(9))
    assert CRC32 in proxy.log[-1].headers
