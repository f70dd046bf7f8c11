from functools import cache

import pytest
import s3fs
from fsspec.implementations.local import LocalFileSystem
from pyarrow import fs as arrow

from harness.proxy import FaultProxy
from harness.s3 import BUCKET, KEY, SECRET
from ray_ckpt_bridge import CheckpointStore
from ray_ckpt_bridge.store.backends import location
from ray_ckpt_bridge.store.transfer import retry
from ray_ckpt_bridge.store.transfer.remote import Remote
from ray_ckpt_bridge.store.transfer.retry import Retrier

LOCAL = ["path", "fsspec-local"]
BACKENDS = ["boto3", "arrow", "arrow-as-is", "s3fs", "s3fs-as-is", *LOCAL]


def arrow_s3(port, **options):
    keys = {} if "role_arn" in options else {"access_key": KEY, "secret_key": SECRET}
    defaults = {"endpoint_override": f"127.0.0.1:{port}", "scheme": "http", "region": "us-east-1", **keys}
    return arrow.S3FileSystem(**defaults | options)


def fsspec_s3(port, **options):
    defaults = {"endpoint_url": f"http://127.0.0.1:{port}", "key": KEY, "secret": SECRET, "skip_instance_cache": True}
    return s3fs.S3FileSystem(**defaults | options)


@cache  # a client is slow to build
def _bucket(kind, s3, port, socket_timeout):
    if kind == "boto3":
        return location.from_uri(s3.uri("", port), socket_timeout)
    filesystem = arrow_s3(port) if kind.startswith("arrow") else fsspec_s3(port)
    return location.from_filesystem(filesystem, BUCKET, socket_timeout, translate="as-is" not in kind)


def open_run(kind, s3, folder=None, *, port=None, prefix=None, timeout=30, socket_timeout=30):
    """An empty run on one kind of backend."""
    prefix = prefix or f"{s3.new_prefix()}/run"
    if kind == "path":
        backend = location.from_uri(folder / prefix, socket_timeout)
    elif kind == "fsspec-local":
        backend = location.from_filesystem(LocalFileSystem(), str(folder / prefix), socket_timeout)
    else:
        backend = _bucket(kind, s3, port or s3.port, socket_timeout).at(f"{BUCKET}/{prefix}")
    return Remote(backend, Retrier(timeout))


@pytest.fixture(autouse=True)
def _no_default_endpoint(monkeypatch):
    """Whatever a test leaves unset stays on loopback: pyarrow calls STS as soon as it is given a role."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")


@pytest.fixture(params=BACKENDS)
def any_run(request, s3, tmp_path):
    return open_run(request.param, s3, tmp_path / "bucket")


@pytest.fixture
def run(tmp_path):
    """A run on a local path, for what does not depend on the backend."""
    return Remote(location.from_uri(tmp_path / "bucket" / "run", 30), Retrier(30))


@pytest.fixture
def store(run):
    return CheckpointStore.over(run)


@pytest.fixture(scope="session")
def _proxy(s3):
    with FaultProxy(s3.port) as proxy:
        yield proxy


@pytest.fixture
def proxy(_proxy):
    yield _proxy
    _proxy.down()
    _proxy.clear()
    _proxy.up()
    _proxy.log.clear()


@pytest.fixture
def proxied(s3, proxy):
    """A run on S3, behind the proxy."""
    return open_run("boto3", s3, port=proxy.port)


class Clock:
    """The time that retries see. Their pauses move it and take no real time."""

    now = 1000.0

    def monotonic(self):
        return self.now

    def pause(self, stop, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(retry, "time", clock)
    monkeypatch.setattr(retry, "_pause", clock.pause)
    return clock
