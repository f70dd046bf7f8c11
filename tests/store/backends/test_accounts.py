"""Limited roles, expiring credentials and encryption, on a MinIO that enforces them."""

import base64
import json
import os
import shutil
import subprocess
from contextlib import nullcontext
from datetime import datetime, timedelta, timezone
from pathlib import Path

import boto3
import pytest
from pyarrow import fs as arrow

from harness.proxy import FaultProxy
from harness.s3 import BUCKET, KEY, SECRET, S3Server
from ray_ckpt_bridge import CheckpointStore, StorageError
from ray_ckpt_bridge.core.names import SaveName
from ray_ckpt_bridge.store.backends import location
from ray_ckpt_bridge.store.probe import check_filesystem, probe
from ray_ckpt_bridge.store.records import claims, commit
from ray_ckpt_bridge.store.transfer.remote import Remote
from ray_ckpt_bridge.store.transfer.retry import Retrier
from tests.needs import need_programs
from tests.store.conftest import arrow_s3, fsspec_s3
from tests.store.saving import BLOCK, read_tree, save, trainer_files

POLICY = json.loads((Path(__file__).parents[3] / "k8s/overlays/eks/iam-policy.json").read_text())
ACTIONS = [action for statement in POLICY["Statement"] for action in statement["Action"]]
ONLY_RUNS = {"Condition": {"StringLike": {"s3:prefix": "runs/*"}}}
NARROW = POLICY | {
    "Statement": [each | ONLY_RUNS if each["Sid"] == "Listings" else each for each in POLICY["Statement"]]
}
FILES = {**trainer_files(1, BLOCK + 1), "empty": b""}
ROLE = "arn:aws:iam::123456789012:role/trainer"
USER, PASSWORD = "trainer", "trainer-password"


def mc(minio, *arguments):
    env = {"MC_HOST_it": f"http://{KEY}:{SECRET}@127.0.0.1:{minio.port}", "MC_UPDATE": "off"}
    program = [shutil.which("mc"), "--config-dir", minio.folder / "mc"]
    subprocess.run([*program, "admin", *arguments], env=os.environ | env, check=True)


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    need_programs("minio", "mc")
    env = {"MINIO_KMS_SECRET_KEY": f"our-key:{base64.b64encode(bytes(32)).decode()}"}
    with S3Server(tmp_path_factory.mktemp("accounts"), "minio", env) as server:
        server.client.create_bucket(Bucket="my-bucket")
        yield server


@pytest.fixture(scope="module")
def sts(minio):
    return boto3.client("sts", endpoint_url=minio.endpoint)


def session_under(sts, policy):
    """Arguments of pyarrow's S3FileSystem for temporary credentials that may do only what the policy allows."""
    keys = sts.assume_role(RoleArn=ROLE, RoleSessionName="test", Policy=json.dumps(policy))["Credentials"]
    return {
        "access_key": keys["AccessKeyId"],
        "secret_key": keys["SecretAccessKey"],
        "session_token": keys["SessionToken"],
    }


def live_a_whole_life(run, tmp_path):
    """Probe, save, abandon an upload, collect it, repair, and restore. Returns how many uploads were collected."""
    probe(run.backend)
    claim = claims.take(run, "aaaa")
    name = save(run, tmp_path, FILES, claim=claim)
    abandoned = str(SaveName(claim, 2, 2))
    commit.announce(run, claim, abandoned, "checkpoint", {"big": 2 * BLOCK})
    if run.backend.parts:
        run.backend.begin(f"{abandoned}/checkpoint/big")
    claims.take(run, "aaaa")
    store = CheckpointStore.over(run)
    garbage = store.collect_garbage()
    assert store.repair(quick=True).rebuilt
    assert [found.name for found in store.list()] == store.listed_by_ray() == [name]
    assert read_tree(store.download(store.get(), tmp_path / "out")) == FILES
    return len(garbage.uploads)


@pytest.mark.parametrize("policy", [POLICY, NARROW], ids=["as shipped", "with narrow listings"])
def test_the_policy_is_enough_and_reaches_no_further(policy, minio, sts, tmp_path):
    filesystem, path = arrow_s3(minio.port, **session_under(sts, policy)), f"my-bucket/runs/{minio.new_prefix()}"
    assert check_filesystem(filesystem, path) is True
    assert live_a_whole_life(CheckpointStore(path, filesystem).remote, tmp_path) == 1
    minio.client.put_object(Bucket="my-bucket", Key="runs-of-others/x", Body=b"1")
    outside = CheckpointStore("my-bucket/runs-of-others", filesystem)
    theirs = outside.remote
    calls = [lambda: theirs.read("x", 9), lambda: theirs.write("x", b""), lambda: theirs.delete("x")]
    for call in calls + ([outside.exists, outside.latest] if policy is NARROW else []):
        with pytest.raises(StorageError, match="AccessDenied"):
            call()


@pytest.mark.parametrize("policy", [POLICY, NARROW], ids=["as shipped", "with narrow listings"])
def test_the_policy_is_enough_for_rays_own_calls(policy, minio, sts):
    filesystem, run = arrow_s3(minio.port, **session_under(sts, policy)), f"my-bucket/runs/{minio.new_prefix()}"
    with pytest.raises(OSError, match="HeadBucket") if policy is NARROW else nullcontext():
        filesystem.create_dir(run)  # the one call that needs more, and that `prepare_run` spares Ray
    assert filesystem.get_file_info(f"{run}/snapshot").type == arrow.FileType.NotFound
    with filesystem.open_output_stream(f"{run}/old/x") as stream:
        stream.write(b"1")
    assert filesystem.get_file_info(f"{run}/old").type == arrow.FileType.Directory
    filesystem.delete_dir(f"{run}/old")
    assert filesystem.get_file_info(arrow.FileSelector(run, recursive=True)) == []


@pytest.mark.parametrize("action", ACTIONS)
def test_the_policy_has_no_action_to_spare(action, minio, sts, tmp_path):
    statements = [each | {"Action": [a for a in each["Action"] if a != action]} for each in POLICY["Statement"]]
    session = session_under(sts, POLICY | {"Statement": [each for each in statements if each["Action"]]})
    run = CheckpointStore(f"my-bucket/runs/{minio.new_prefix()}", arrow_s3(minio.port, **session)).remote
    if action == "s3:ListBucketMultipartUploads":  # all works, but abandoned parts are left to the lifecycle rule
        assert live_a_whole_life(run, tmp_path) == 0
    else:
        with pytest.raises(StorageError, match=r"AccessDenied.*docs/storage\.md"):
            live_a_whole_life(run, tmp_path)


@pytest.mark.parametrize("wrong", [{"access_key": "nobody"}, {"secret_key": "wrong-secret"}])
def test_refused_credentials_fail_at_once(wrong, minio):
    with pytest.raises(StorageError, match=r"s3://ckpt/run.*Check the credentials") as caught:
        check_filesystem(arrow_s3(minio.port, **wrong), f"{BUCKET}/run")
    assert "after trying" not in str(caught.value)
    assert not any(value in str(caught.value) for value in (*wrong.values(), SECRET))


@pytest.fixture
def user(minio, monkeypatch):
    """An account that a test may revoke, in place of the credentials in the environment."""
    mc(minio, "user", "svcacct", "add", "it", KEY, "--access-key", USER, "--secret-key", PASSWORD)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return lambda: mc(minio, "user", "svcacct", "rm", "it", USER)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["file", "process"])
def test_credentials_that_end_in_mid_run_are_looked_up_again(source, minio, user, tmp_path, monkeypatch, caplog, clock):
    def issue(key, secret):
        if source == "file":
            (tmp_path / "aws").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={secret}\n")
        else:
            (tmp_path / "keys").write_text(json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret}))
            (tmp_path / "aws").write_text(f"[default]\ncredential_process=cat {tmp_path / 'keys'}\n")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws"))
    issue(USER, PASSWORD)
    late = Retrier(60, on_retry=lambda: caplog.records and issue(KEY, SECRET))
    run = Remote(location.from_uri(minio.uri(minio.new_prefix()), 30), late)
    save(run, tmp_path, step=1)
    user()
    save(run, tmp_path, step=2)
    assert CheckpointStore.over(run).latest().step == 2
    assert "the credentials have expired" in caplog.text
    assert PASSWORD not in caplog.text


def test_keys_that_were_given_outright_are_not_waited_for(minio, user, clock):
    store = CheckpointStore(f"{BUCKET}/run", arrow_s3(minio.port, access_key=USER, secret_key=PASSWORD))
    assert not store.exists()
    user()
    with pytest.raises(StorageError, match=r"InvalidAccessKeyId.*Check the credentials"):
        store.exists()


def test_a_role_is_assumed_again_before_it_expires_even_if_sts_falters(minio, tmp_path, monkeypatch):
    with FaultProxy(minio.port) as sts:
        monkeypatch.setenv("AWS_ENDPOINT_URL", sts.endpoint)
        store = CheckpointStore(f"{BUCKET}/{minio.new_prefix()}", arrow_s3(minio.port, role_arn=ROLE))
        save(store.remote, tmp_path, step=1)
        credentials = store.remote.backend.connection.client()._request_signer._credentials
        first = credentials.token
        credentials._expiry_time = datetime.now(timezone.utc) - timedelta(seconds=1)
        credentials._refresh_using.__self__._cache.clear()
        rule = sts.inject("503", "POST", times=2)
        save(store.remote, tmp_path, step=2)
    assert (rule.hits, store.latest().step) == (2, 2)
    assert credentials.token not in (None, first)


def test_a_source_that_hands_out_expired_credentials_is_waited_for(minio, tmp_path, monkeypatch):
    def issue(year):
        keys = {"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET, "Expiration": f"{year}-01-01T00:00:00Z"}
        issued.append((tmp_path / "keys").write_text(json.dumps(keys)))

    issued = []
    (tmp_path / "aws").write_text(f"[default]\ncredential_process=cat {tmp_path / 'keys'}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    issue(2000)
    run = Remote(location.from_uri(minio.uri(minio.new_prefix()), 30), Retrier(30, on_retry=lambda: issue(2999)))
    assert (run.children(), len(issued)) == ([], 2)


def stored_objects(minio, bucket, prefix):
    listed = minio.client.list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"]
    assert len(listed) > len(FILES) + 2  # with the claims, the manifest and Ray's list
    return [minio.client.head_object(Bucket=bucket, Key=entry["Key"]) for entry in listed]


@pytest.mark.parametrize("translate", [True, False])
def test_s3_additional_kwargs_reach_every_object(translate, minio, tmp_path):
    extra = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "our-key", "StorageClass": "REDUCED_REDUNDANCY"}
    prefix = minio.new_prefix()
    with FaultProxy(minio.port) as proxy:
        filesystem = fsspec_s3(proxy.port, s3_additional_kwargs=extra)
        backend = location.from_filesystem(filesystem, f"{BUCKET}/{prefix}", 30, translate=translate)
        live_a_whole_life(Remote(backend, Retrier(30)), tmp_path)
    for head in stored_objects(minio, BUCKET, prefix):
        assert (head["ServerSideEncryption"], head["StorageClass"]) == ("aws:kms", "REDUCED_REDUNDANCY")
        assert head["SSEKMSKeyId"].endswith("our-key")
    creating = proxy.requests(
        when=lambda request: request.method in ("PUT", "POST") and "uploadId" not in request.query
    )
    assert {request.headers.get("x-amz-server-side-encryption") for request in creating} == {"aws:kms"}


def test_the_buckets_default_encryption_reaches_every_object(minio, tmp_path):
    minio.client.create_bucket(Bucket="sealed")
    rule = {"ApplyServerSideEncryptionByDefault": {"SSEAlgorithm": "aws:kms", "KMSMasterKeyID": "our-key"}}
    minio.client.put_bucket_encryption(Bucket="sealed", ServerSideEncryptionConfiguration={"Rules": [rule]})
    with FaultProxy(minio.port) as proxy:
        live_a_whole_life(CheckpointStore("sealed/run", arrow_s3(proxy.port)).remote, tmp_path)
    assert {head["ServerSideEncryption"] for head in stored_objects(minio, "sealed", "run")} == {"aws:kms"}
    sent = {name for request in proxy.log for name in request.headers}
    assert not sent & {"x-amz-server-side-encryption", "x-amz-storage-class", "x-amz-acl", "x-amz-trailer"}
