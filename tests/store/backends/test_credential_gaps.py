"""Credentials that go away for a while, as when a sidecar rewrites their file."""

import json
import pickle
from types import SimpleNamespace

import pytest
from pyarrow import fs as arrow

from harness.s3 import BUCKET, KEY, SECRET
from ray_ckpt_bridge import StorageError
from ray_ckpt_bridge.cluster.ray.retrying_fs import RetryingHandler
from ray_ckpt_bridge.cluster.run import Run
from ray_ckpt_bridge.store.backends import location
from ray_ckpt_bridge.store.transfer import retry
from ray_ckpt_bridge.store.transfer.remote import Remote
from ray_ckpt_bridge.store.transfer.retry import Retrier
from tests.store.conftest import arrow_s3

WHOLE = f"[default]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n"
GAPS = {
    "empty": "",
    "cut in the header": WHOLE[:5],
    "cut after the key": WHOLE.partition("aws_secret")[0],
    "a process that fails": "[default]\ncredential_process=false\n",
    "a process that prints nothing": "[default]\ncredential_process=true\n",
    "a process that is gone": "[default]\ncredential_process=/no/such/program\n",
}


@pytest.fixture
def credentials(tmp_path, monkeypatch, clock):
    """The only source of credentials. It is whole again after the third pause of a retry."""

    def pause(stop, seconds):
        clock.pause(stop, seconds)
        source.pauses += 1
        if source.pauses == 3:
            source.file.write_text(WHOLE)

    source = SimpleNamespace(file=tmp_path / "credentials", pauses=0)
    source.file.write_text(WHOLE)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(source.file))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setattr(retry, "_pause", pause)
    return source


@pytest.fixture
def filesystem(s3):
    return arrow_s3(s3.port, access_key=None, secret_key=None)


@pytest.mark.parametrize("gap", GAPS)
def test_a_client_that_was_built_in_a_gap_recovers(gap, credentials, s3):
    run = Remote(location.from_uri(s3.uri(s3.new_prefix()), 30), Retrier(20))
    run.write("x", b"1")
    credentials.file.write_text(GAPS[gap])
    run.backend.connection.forget_credentials()  # as after a reply that they have expired
    assert (run.read("x", 9), credentials.pauses) == (b"1", 3)


def test_a_gap_that_outlasts_the_timeout_is_named(credentials, s3):
    run = Remote(location.from_uri(s3.uri(s3.new_prefix()), 30), Retrier(0))
    run.write("x", b"1")
    credentials.file.unlink()
    run.backend.connection.forget_credentials()
    with pytest.raises(StorageError, match="Check the credentials"):
        run.read("x", 9)


def test_a_ranks_first_upload_waits_out_a_gap(credentials, filesystem, s3):
    prefix = s3.new_prefix()
    run = Run(SimpleNamespace(filesystem=filesystem, path=f"{BUCKET}/{prefix}", run_name="run"))
    run.claim = (1, "a")
    run.check_claim()  # on the connection for quick requests, like all that a rank above 0 does before it saves
    credentials.file.unlink()
    run.store(None).remote.write("x", b"1")
    assert (s3.read(f"{prefix}/x"), credentials.pauses) == (b"1", 3)


def test_rays_controller_waits_out_a_gap_at_its_first_request(credentials, filesystem, s3):
    prefix = s3.new_prefix()
    patient = pickle.loads(pickle.dumps(arrow.PyFileSystem(RetryingHandler(filesystem, 20, True))))
    credentials.file.unlink()
    with patient.open_output_stream(f"{BUCKET}/{prefix}/list") as stream:
        stream.write(json.dumps([]).encode())
    assert (s3.read(f"{prefix}/list"), credentials.pauses) == (b"[]", 3)


def test_retention_waits_out_a_gap(credentials, s3):
    prefix = f"{s3.new_prefix()}/checkpoint_a000001_000001_step00000001_a"
    s3.write(f"{prefix}/manifest.json", b"")
    credentials.file.unlink()
    patient = arrow.PyFileSystem(RetryingHandler(arrow_s3(s3.port, access_key=None, secret_key=None), 20, True))
    assert patient.get_file_info(f"{BUCKET}/{prefix}").type == arrow.FileType.Directory  # Ray asks this first
    patient.delete_dir(f"{BUCKET}/{prefix}")
    assert (s3.keys(prefix), credentials.pauses) == ([], 3)


@pytest.mark.parametrize("gap", GAPS)
def test_credentials_that_never_worked_fail_at_once(gap, credentials, s3):
    credentials.file.write_text(GAPS[gap])
    with pytest.raises(StorageError, match="Check the credentials"):
        Remote(location.from_uri(s3.uri("x"), 30), Retrier(20)).children()
    assert credentials.pauses == 0
