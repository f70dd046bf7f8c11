"""From a URI or a user's filesystem to a backend. These fail when pyarrow's or s3fs's private parts change."""

import pickle
import subprocess
import sys

import pytest
import s3fs
from botocore import UNSIGNED
from fsspec import AbstractFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow import fs as arrow

from harness.s3 import BUCKET, KEY, SECRET
from ray_ckpt_bridge import CheckpointStore, ConfigurationError, StorageError
from ray_ckpt_bridge.store.backends import location
from ray_ckpt_bridge.store.backends.s3 import S3Backend
from ray_ckpt_bridge.store.backends.s3_client import S3Settings
from ray_ckpt_bridge.store.probe import check_filesystem
from tests.store.conftest import arrow_s3, fsspec_s3
from tests.store.saving import read_tree, save, trainer_files

ENDPOINT = "http://127.0.0.1:9"
KEYS = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
AZURE = "abfs://box@team.dfs.core.windows.net/a%20run"
ROLE = "arn:aws:iam::123456789012:role/trainer"


def settings_of(filesystem):
    backend = location.from_filesystem(filesystem, "bucket/run", 1)
    return backend.connection.settings if isinstance(backend, S3Backend) else None


@pytest.mark.parametrize(
    ("uri", "root", "settings"),
    [
        ("s3://b/a/run", "b/a/run", {}),
        (" S3A://b//a/run/ \n", "b/a/run", {}),
        ("s3://b", "b", {}),
        ("s3://b/a b+é/x@y", "b/a b+é/x@y", {}),
        ("s3://b/a?region=eu-west-1&allow_bucket_creation=true", "b/a", {"region": "eu-west-1"}),
        ("s3://b/a?endpoint_override=127.0.0.1:9", "b/a", {"endpoint": "https://127.0.0.1:9"}),
        ("s3://b/a?endpoint_override=127.0.0.1%3A9&scheme=http", "b/a", {"endpoint": ENDPOINT}),
        ("s3://b/a?endpoint_override=http://127.0.0.1:9", "b/a", {"endpoint": ENDPOINT}),
        ("s3://b/a?endpoint_override=http://127.0.0.1:9/&region=r", "b/a", {"endpoint": ENDPOINT + "/", "region": "r"}),
        ("s3://b/a?endpoint_override=127.0.0.1:9&scheme=http/run", "b/a/run", {"endpoint": ENDPOINT}),
        ("s3://b/a?endpoint_override=http://127.0.0.1:9/run/x", "b/a/run/x", {"endpoint": ENDPOINT}),
        ("s3://b/a?tls_ca_file_path=/etc/ca.pem", "b/a", {"verify": "/etc/ca.pem"}),
        ("s3://k:s%2Fs@b/a", "b/a", {"keys": {"aws_access_key_id": "k", "aws_secret_access_key": "s/s"}}),
    ],
)
def test_s3_uris(uri, root, settings):
    backend = location.from_uri(uri, 1)
    assert (backend.root, backend.connection.settings) == (root, S3Settings(**settings))


@pytest.mark.parametrize("uri", ["", "s3://", "s3:/b/run", "s3://b?regoin=x", "nothing://x/y", "a\0b", "x" * 5000])
def test_bad_uris(uri):
    with pytest.raises(ConfigurationError):
        CheckpointStore(uri)


def test_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for uri in ("a b", "./a b/", "~/a b", tmp_path / "a b", (tmp_path / "a b").as_uri()):
        assert CheckpointStore(uri).uri == f"{tmp_path}/a b"


def test_a_storage_path_that_ray_has_decoded_is_named_as_it_is_stored(s3, tmp_path):
    prefix = s3.new_prefix()
    filesystem, path = arrow.FileSystem.from_uri(s3.uri(f"{prefix}/my%20runs"))
    name = save(CheckpointStore(f"{path}/5%41/", filesystem).remote, tmp_path)
    assert s3.keys(f"{prefix}/my runs/5%41/{name}/manifest.json")
    assert CheckpointStore(s3.uri(f"{prefix}/my runs/5%41/")).get().name == name
    assert not CheckpointStore(s3.uri(f"{prefix}/my%20runs/5%41/")).exists()


def test_the_endpoint_comes_from_the_environment_unless_it_is_given(s3, proxy, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
    path = f"{BUCKET}/{s3.new_prefix()}"
    stores = [
        CheckpointStore(f"s3://{path}"),
        CheckpointStore(path, arrow.FileSystem.from_uri(f"s3://{path}?region=us-east-1")[0]),
        CheckpointStore(path, s3fs.S3FileSystem(skip_instance_cache=True)),
        CheckpointStore(f"s3://{path}", endpoint_url=s3.endpoint),
    ]
    ports = [int(store.remote.backend.connection.client().meta.endpoint_url.split(":")[2]) for store in stores]
    assert ports == [proxy.port] * 3 + [s3.port]
    assert not stores[0].exists()
    assert len(proxy.log) == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {}),
        ({"background_writes": False, "request_timeout": 5, "allow_bucket_creation": True}, {}),
        ({"session_token": "t"}, {"keys": {**KEYS, "aws_session_token": "t"}}),
        ({"region": "eu-west-1"}, {"region": "eu-west-1"}),
        ({"tls_ca_file_path": "/ca.pem"}, {"verify": "/ca.pem"}),
        ({"force_virtual_addressing": True}, {"config": {"s3": {"addressing_style": "virtual"}}}),
        ({"access_key": None, "secret_key": None}, {"keys": {}}),
        (
            {"access_key": None, "secret_key": None, "anonymous": True},
            {"keys": {}, "config": {"signature_version": UNSIGNED}},
        ),
        (
            {"role_arn": ROLE, "session_name": "s", "external_id": "e"},
            {"keys": {}, "role": {"RoleArn": ROLE, "RoleSessionName": "s", "ExternalId": "e"}},
        ),
        (
            {"proxy_options": "http://u:p%40@127.0.0.1:8"},
            {"config": {"proxies": dict.fromkeys(["http", "https"], "http://u:p%40@127.0.0.1:8")}},
        ),
    ],
)
def test_what_pyarrow_was_told(options, expected, s3, proxy, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
    expected = expected | {"config": {"proxies": {}} | expected.get("config", {})}
    expected = S3Settings(**{"endpoint": ENDPOINT, "region": "us-east-1", "keys": KEYS} | expected)
    assert settings_of(pickle.loads(pickle.dumps(arrow_s3(9, **options)))) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {}),
        ({"default_block_size": 1 << 23, "config_kwargs": {"max_pool_connections": 5}}, {}),
        ({"token": "t"}, {"keys": {**KEYS, "aws_session_token": "t"}}),
        ({"key": None, "secret": None, "profile": "p"}, {"keys": {}, "profile": "p"}),
        ({"key": None, "secret": None, "anon": True}, {"keys": {}, "config": {"signature_version": UNSIGNED}}),
        (
            {"endpoint_url": None, "client_kwargs": {"endpoint_url": ENDPOINT, "region_name": "r", "verify": False}},
            {"region": "r", "verify": False},
        ),
        ({"config_kwargs": {"read_timeout": 7}}, {"config": {"read_timeout": 7}}),
        (
            {"s3_additional_kwargs": {"ACL": "private"}, "requester_pays": True},
            {"extra": {"ACL": "private", "RequestPayer": "requester"}},
        ),
    ],
)
def test_what_s3fs_was_told(options, expected):
    wrapped = arrow.PyFileSystem(arrow.FSSpecHandler(fsspec_s3(9, **options)))
    expected = S3Settings(**{"endpoint": ENDPOINT, "keys": KEYS} | expected)
    assert settings_of(pickle.loads(pickle.dumps(wrapped))) == expected


class OwnS3(s3fs.S3FileSystem):
    pass


class Audited(arrow.FSSpecHandler):
    def __init__(self, fs):
        super().__init__(fs)
        self.written = []

    def open_output_stream(self, path, metadata):
        self.written.append(path)
        return super().open_output_stream(path, metadata)


@pytest.mark.parametrize(
    "make",
    [
        lambda port: arrow_s3(port, default_metadata={"Content-Language": "en"}),
        lambda port: fsspec_s3(port, version_aware=True),
        lambda port: fsspec_s3(port, config_kwargs={"user_agent_extra": "mine"}),
        lambda port: fsspec_s3(port, client_kwargs={"api_version": "2006-03-01"}),
        lambda port: fsspec_s3(port, s3_additional_kwargs={"ChecksumAlgorithm": "SHA256"}),
        lambda port: OwnS3(endpoint_url=f"http://127.0.0.1:{port}"),
        lambda port: arrow.PyFileSystem(Audited(fsspec_s3(port))),
    ],
)
def test_what_cannot_be_translated_is_not(make):
    assert settings_of(make(9)) is None


def test_an_untranslated_option_takes_effect(s3, proxy):
    path = f"{BUCKET}/{s3.new_prefix()}"
    assert check_filesystem(arrow_s3(proxy.port, default_metadata={"Content-Language": "en"}), path) is False
    assert any(request.headers.get("content-language") == "en" for request in proxy.log)
    proxy.log.clear()
    assert check_filesystem(fsspec_s3(proxy.port, config_kwargs={"user_agent_extra": "mine"}), path) is False
    assert {request.headers["user-agent"].split()[-1] for request in proxy.log} == {"mine"}


def test_a_users_own_handler_is_never_bypassed(tmp_path):
    handler = Audited(LocalFileSystem())
    store = CheckpointStore(tmp_path / "run", arrow.PyFileSystem(handler))
    save(store.remote, tmp_path)
    assert {f"{tmp_path}/run/{path}" for path in read_tree(tmp_path / "run")} == set(handler.written)
    assert read_tree(store.download(store.get(), tmp_path / "out")) == trainer_files()


def test_a_subtree_keeps_its_place(s3, tmp_path):
    prefix = s3.new_prefix()
    store = CheckpointStore("run", arrow.SubTreeFileSystem(f"{BUCKET}/{prefix}", arrow_s3(s3.port)))
    name = save(store.remote, tmp_path)
    assert s3.keys(f"{prefix}/run/{name}/manifest.json")
    assert (store.uri, store.get().name) == (f"s3://{BUCKET}/{prefix}/run", name)
    assert store.remote.backend.at("").children("") == ["run"]


@pytest.mark.parametrize("below", ["", "team"])
def test_the_uri_of_an_fsspec_filesystem_opens_again(below, tmp_path):
    filesystem = DirFileSystem(f"/{below}", MemoryFileSystem()) if below else MemoryFileSystem()
    store = CheckpointStore(f"{tmp_path.name}/a run", filesystem)
    name = save(store.remote, tmp_path)
    assert store.uri == f"memory://{below}{'/' * bool(below)}{tmp_path.name}/a run"
    for uri in (store.uri, store.get().uri):
        again = CheckpointStore(uri)
        assert (again.uri, again.get().name, again.verify(again.get())) == (uri, name, [])


def named(protocol, **attributes):
    """Stands in for an fsspec filesystem whose library is not installed."""
    return type("Named", (AbstractFileSystem,), {"protocol": protocol, "cachable": False, **attributes})


@pytest.mark.parametrize(
    ("make", "uri", "kind"),
    [
        (lambda: arrow.GcsFileSystem(anonymous=True), "gs://box/a%20run", "gcs"),
        (lambda: named(("gs", "gcs"))(token="hush"), "gs://box/a%20run", "gcs"),
        (lambda: arrow.AzureFileSystem("team", account_key="aHVzaA=="), AZURE, "abfs"),
        (lambda: named(("abfs", "az"), account_name="team")(), AZURE, "abfs"),
        (lambda: named("sftp")(host="127.0.0.1", port=9, password="hush"), "sftp://127.0.0.1:9/box/a run", None),
    ],
)
def test_other_clouds_keep_their_scheme_and_account(make, uri, kind, monkeypatch):
    """Nothing here makes a request."""
    for name in ("GCE_METADATA_ROOT", "GCE_METADATA_HOST"):
        monkeypatch.setenv(name, "127.0.0.1:9")
    monkeypatch.setenv("CLOUD_STORAGE_EMULATOR_ENDPOINT", ENDPOINT)
    assert location.from_filesystem(make(), "box/a run", 1).uri() == uri
    for typed in (uri, uri.replace("%20", " ")) if kind else ():
        again = location.from_uri(typed, 1)
        assert (again.filesystem.type_name, again.root, again.uri()) == (kind, "box/a run", uri)


def test_a_secret_with_a_question_mark_is_still_the_secret():
    backend = location.from_uri("s3://k:a?b/c@b/run?region=r", 1)
    assert (backend.uri(), backend.connection.settings.keys["aws_secret_access_key"]) == ("s3://b/run", "a?b/c")


def test_a_filesystem_that_works_is_used_where_boto3_does_not(s3, monkeypatch, caplog):
    filesystem = arrow_s3(s3.port)
    monkeypatch.setenv("AWS_PROFILE", "only-boto3-reads-this")
    assert check_filesystem(filesystem, f"{BUCKET}/{s3.new_prefix()}") is False
    assert "Using Ray's filesystem as it is" in caplog.text


@pytest.mark.parametrize("role", [{}, {"role_arn": ROLE}])
def test_no_credentials_at_all(role, s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    filesystem = arrow_s3(s3.port, access_key=None, secret_key=None, **role)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StorageError, match="Check the credentials"):
        CheckpointStore(f"{BUCKET}/run", filesystem).latest()


def test_reading_a_bucket_loads_no_training_stack(s3):
    script = (
        "import sys; from ray_ckpt_bridge import CheckpointStore; "
        f"CheckpointStore({s3.uri(s3.new_prefix())!r}).list(); "
        "print(sorted({'torch', 'transformers', 'ray', 'boto3'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "['boto3']"
