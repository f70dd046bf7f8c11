"""However a URI is mistyped, no way into the package repeats its secret."""

import logging
import re
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ray_ckpt_bridge as bridge
from ray_ckpt_bridge.engine.sources import open_source
from tests.core.fuzzing import SEEDED
from tests.store.conftest import arrow_s3

# Each piece of a secret can be told from any other text, so a leak of a part shows too.
PIECES = st.sampled_from(["hush", "HUSH7", "9hush", "hush.x"])
JOINTS = st.sampled_from([*"/?@#:+=&% '\"\\", "//", "%2F", "?a=", ""])
SECRETS = st.builds(lambda *parts: "".join(parts), PIECES, JOINTS, PIECES, JOINTS, PIECES)
SCHEMES = [
    *["s3://", "S3://", "s3a://", "s3:///", "s3:/", "s3:", "s3//", "s3/", "s3;//", "s3 ://", "s3:\\\\", "s3::/"],
    *["s3://s3://", "://", "//", "", "s33://", "s4//", "3s://", "https://", "file://", "URI=s3://", "<s3://"],
]
SHAPES = [
    "{scheme}key:{secret}@ckpt/runs",
    "{scheme}key:{secret}/ckpt/runs",
    "{scheme}key:{secret}ckpt/runs",
    "{scheme}key:{secret}@@ckpt/runs",
    "{scheme}key:{secret}@",
    "{scheme}key:{secret}",
    "{scheme}:{secret}@ckpt/runs",
    "{scheme}key::{secret}@ckpt/runs",
    "{scheme}ckpt@key:{secret}/runs",
    "{scheme}AKIAIOSFODNN7EXAMPLE/{secret}@ckpt/runs",
    "{scheme}ckpt/AKIAIOSFODNN7EXAMPLE:{secret}@runs",
    "{scheme}ckpt/runs?secret_key={secret}",
    "{scheme}ckpt/runs&aws_secret_access_key={secret}",
    "s3://ckpt/runs?key:{secret}",
    "s3://ckpt/runs?endpoint_override=key:{secret}@127.0.0.1:9",
]
WRAPPINGS = ["{}", "{}", "{}", '"{}"', "'{}'", " {}\n", "`{}`", "{}/"]


@st.composite
def mistyped(draw):
    shape, scheme, wrapping = (draw(st.sampled_from(each)) for each in (SHAPES, SCHEMES, WRAPPINGS))
    secret = draw(SECRETS)
    if "{secret}@" not in shape:
        secret = secret.replace("@", "")  # or it would stand in for the lost one, and make a correct URI
    uri = shape.format(scheme=scheme, secret=secret)
    # With a region, pyarrow asks nobody where the bucket is. The endpoint is the `nowhere` of AWS_ENDPOINT_URL.
    return wrapping.format(uri + draw(st.sampled_from(["", "?region=us-east-1"])))


@pytest.fixture(autouse=True)
def _contained(impatient, tmp_path, monkeypatch, caplog):
    def loopback_only(host, *rest, **named):
        assert host == "127.0.0.1", "a piece of the URI was taken for a host"
        return resolve(host, *rest, **named)

    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.DEBUG, "ray_ckpt_bridge")


def chain(error):
    """Every message that a traceback shows."""
    while error is not None:
        yield f"{error} {error!r} {vars(error)}"
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def assert_silent(call, caplog):
    caplog.clear()
    try:
        said = [repr(call())]
    except bridge.BridgeError as error:
        said = list(chain(error))
    assert not re.search("(?i)hush", " ".join([*said, caplog.text]))


@SEEDED
@given(uri=mistyped())
def test_the_library(uri, caplog, nowhere):
    filesystem = arrow_s3(int(nowhere.rpartition(":")[2]))
    assert_silent(lambda: bridge.CheckpointStore(uri), caplog)
    assert_silent(lambda: bridge.CheckpointStore(uri, filesystem), caplog)
    assert_silent(lambda: bridge.restore(uri, "out"), caplog)
    assert_silent(lambda: open_source(uri, None).get(), caplog)  # as resume_from_checkpoint is opened


@SEEDED
@given(uri=mistyped())
def test_prepare_run(uri, caplog, tmp_path, nowhere):
    from ray.train import RunConfig

    # The region and the endpoint keep pyarrow on loopback wherever it takes the URI.
    local = f"{uri.partition('?region')[0]}?region=us-east-1&endpoint_override={nowhere}"
    assert_silent(lambda: bridge.prepare_run(RunConfig(name="run", storage_path=local)).storage_path, caplog)
    assert not list(tmp_path.rglob("*[hH][uU][sS][hH]*"))


@pytest.mark.slow
@settings(SEEDED, max_examples=40)
@given(uri=mistyped())
def test_the_command_line(uri, cli, caplog):
    for arguments in (
        ["ls", uri],
        ["doctor", uri, "--json"],
        [uri],
        ["ls", "x", uri],
        ["show", "x", "--step", uri],
        ["show", "x", f"--step={uri}"],
        ["show", "x", "--export", uri],
        ["ls", f"--uri={uri}"],
        ["ls", f"--{uri}"],
        ["pull", "x", uri],
    ):
        assert_silent(lambda: cli(*arguments), caplog)  # noqa: B023


@pytest.mark.parametrize(
    "endpoint", ["key:hush@{}", "http://key:hu/hush@{}", "http://key:hush/{}", '"http://k:hush@{}"']
)
def test_an_endpoint(endpoint, cli, caplog, nowhere, monkeypatch):
    endpoint = endpoint.format(nowhere.removeprefix("http://"))
    assert_silent(lambda: cli("doctor", "s3://ckpt/run", "--endpoint-url", endpoint), caplog)
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    assert_silent(lambda: bridge.CheckpointStore("s3://ckpt/run").latest(), caplog)


def test_a_usage_error_is_no_traceback_when_debugging(cli, monkeypatch):
    monkeypatch.setenv("RAY_CKPT_DEBUG", "1")
    cli("ls", "x", "s3//key:hush@ckpt").fails(2, "***")
