import pytest
import s3fs
from pyarrow import fs as arrow

from ray_ckpt_bridge import CheckpointStore
from ray_ckpt_bridge.store import location
from ray_ckpt_bridge.store.remote import Remote
from ray_ckpt_bridge.store.retry import Retrier
from tests.support.proxy import FaultProxy
from tests.support.s3 import BUCKET, KEY, SECRET

BACKENDS = ["boto3", "path", "arrow", "arrow-as-is", "s3fs", "s3fs-as-is", "subtree", "fsspec-local"]


def arrow_s3(port, **options):
    keys = {} if "role_arn" in options else {"access_key": KEY, "secret_key": SECRET}
    defaults = {"endpoint_override": f"127.0.0.1:{port}", "scheme": "http", "region": "us-east-1", **keys}
    return arrow.S3FileSystem(**defaults | options)


def fsspec_s3(port, **options):
    defaults = {"endpoint_url": f"http://127.0.0.1:{port}", "key": KEY, "secret": SECRET, "skip_instance_cache": True}
    return s3fs.S3FileSystem(**defaults | options)


def open_run(kind, s3, folder, *, port=None, prefix=None, timeout=30, patience=30):
    """An empty run on one kind of backend."""
    port, prefix = port or s3.port, prefix or f"{s3.new_prefix()}/run"
    if kind == "boto3":
        backend = location.from_uri(s3.uri(prefix, port), patience)
    elif kind == "path":
        backend = location.from_uri(folder / prefix, patience)
    elif kind == "subtree":
        backend = location.from_filesystem(arrow.SubTreeFileSystem(BUCKET, arrow_s3(port)), prefix, patience)
    elif kind == "fsspec-local":
        from fsspec.implementations.local import LocalFileSystem

        backend = location.from_filesystem(LocalFileSystem(), str(folder / prefix), patience)
    else:
        filesystem = arrow_s3(port) if kind.startswith("arrow") else fsspec_s3(port)
        backend = location.from_filesystem(filesystem, f"{BUCKET}/{prefix}", patience, translate="as-is" not in kind)
    return Remote(backend, Retrier(timeout))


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


@pytest.fixture
def proxy(s3):
    with FaultProxy(s3.port) as proxy:
        yield proxy


@pytest.fixture
def proxied(s3, proxy, tmp_path):
    """A run on S3, behind the proxy."""
    return open_run("boto3", s3, tmp_path, port=proxy.port)
