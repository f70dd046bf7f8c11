"""What only AWS offers, played by a server on loopback: STS, an instance's role, and S3 Express sessions."""

import json
import random
import sys
import threading
from datetime import datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import ModuleType

import pytest
import s3fs

from harness.s3 import BUCKET, KEY, SECRET
from ray_ckpt_bridge import CheckpointStore, StorageError
from ray_ckpt_bridge.store.backends import location
from ray_ckpt_bridge.store.transfer.remote import Remote
from ray_ckpt_bridge.store.transfer.retry import Retrier

TOKEN = "hush-web-identity"


def soon():
    """So near that botocore refreshes before each request."""
    return f"{datetime.now(timezone.utc) + timedelta(minutes=5):%Y-%m-%dT%H:%M:%SZ}"


def keys(token=""):
    fields = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "SessionToken": token, "Expiration": soon()}
    return f"<Credentials>{''.join(f'<{name}>{value}</{name}>' for name, value in fields.items())}</Credentials>"


def refusal(status, code):
    return status, f"<ErrorResponse><Error><Code>{code}</Code><Message>no</Message></Error></ErrorResponse>"


@pytest.fixture
def service():
    """It gives the replies in `queued`, and then those of `answer`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.log.append(self)
            status, body = server.queued.pop(0) if server.queued else (200, server.answer(self))
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("x-amz-checksum-crc32", self.headers.get("x-amz-checksum-crc32", ""))
            self.end_headers()
            self.wfile.write(body.encode())

        do_POST = do_PUT = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.log, server.queued, server.endpoint = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def keyless(s3, clock, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return Remote(location.from_uri(s3.uri(s3.new_prefix()), 30), Retrier(20))


@pytest.fixture
def sts(service, tmp_path, monkeypatch):
    """A pod's role, as IRSA gives it."""
    call = "AssumeRoleWithWebIdentity"
    service.answer = lambda request: f"<{call}Response><{call}Result>{keys()}</{call}Result></{call}Response>"
    service.token = tmp_path / "token"
    service.token.write_text(TOKEN)
    monkeypatch.setenv("AWS_ENDPOINT_URL", service.endpoint)
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/trainer")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(service.token))
    return service


FAULTS = {
    "InvalidIdentityToken": refusal(400, "InvalidIdentityToken"),
    "AccessDenied": refusal(403, "AccessDenied"),
    "IDPRejectedClaim": refusal(403, "IDPRejectedClaim"),
    "503": refusal(503, "ServiceUnavailable"),
    "a reply with no credentials": (200, "<html></html>"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_refresh_that_fails_is_waited_out(fault, sts, keyless):
    keyless.write("x", b"1")
    sts.queued += [FAULTS[fault]] * 2
    state = random.getstate()
    assert (keyless.read("x", 9), sts.queued) == (b"1", [])
    assert random.getstate() == state


def test_a_token_file_that_is_being_replaced_is_waited_for(sts, keyless):
    keyless.write("x", b"1")
    sts.token.write_text("")
    keyless.retry.on_retry = lambda: sts.token.write_text(TOKEN)
    assert keyless.read("x", 9) == b"1"


def test_a_role_that_stays_refused_is_named(sts, keyless, caplog):
    keyless.write("x", b"1")
    sts.queued += [FAULTS["AccessDenied"]] * 99
    with pytest.raises(StorageError, match=r"after trying.*AccessDenied.*Check the credentials") as caught:
        keyless.read("x", 9)
    assert TOKEN not in f"{caught.value}{caplog.text}"


@pytest.mark.parametrize("fault", ["InvalidIdentityToken", "503"])
def test_a_first_request_outlasts_a_fault_of_sts_itself(fault, sts, keyless):
    sts.queued.append(FAULTS[fault])
    assert (keyless.children(), sts.queued) == ([], [])


def test_a_role_that_never_worked_fails_at_once(sts, keyless):
    sts.queued.append(FAULTS["AccessDenied"])
    with pytest.raises(StorageError, match=r"AccessDenied.*Check the credentials") as caught:
        keyless.write("x", b"1")
    assert (caught.value.code, len(sts.log)) == ("credentials", 1)


def test_refreshing_an_instances_role_leaves_the_global_generator_alone(service, keyless, monkeypatch):
    role = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Token": "", "Expiration": soon()}
    service.answer = lambda request: json.dumps(role) if request.path.endswith("/trainer") else "trainer"
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", service.endpoint)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    state = random.getstate()
    keyless.write("x", b"1")
    assert service.log[-1].path.endswith("/trainer")
    assert random.getstate() == state


@pytest.mark.parametrize("mode", ["legacy", "standard"])
def test_a_filesystems_own_retries_leave_the_global_generator_alone(mode, s3, proxy):
    class Subclass(s3fs.S3FileSystem):
        pass

    filesystem = Subclass(endpoint_url=proxy.endpoint, config_kwargs={"retries": {"mode": mode}})
    run = Remote(location.from_filesystem(filesystem, f"{BUCKET}/{s3.new_prefix()}", 30), Retrier(0))
    rule, state = proxy.inject("500", "PUT"), random.getstate()
    run.write("x", b"1")
    assert (rule.hits, random.getstate()) == (1, state)


def test_only_storage_libraries_get_another_generator(tmp_path, monkeypatch):
    theirs, users = ModuleType("gcsfs.retry"), ModuleType("gcsfs_dataset")
    for module in (theirs, users):
        module.random = random
        monkeypatch.setitem(sys.modules, module.__name__, module)
    location.from_uri(tmp_path, 1)
    state = random.getstate()
    theirs.random.random()
    assert (random.getstate(), users.random) == (state, random)


def test_a_directory_bucket_is_reached_through_a_session(service):
    def answer(request):
        if "?session" in request.path:
            return f"<CreateSessionResult>{keys('session')}</CreateSessionResult>"
        return "" if request.command == "PUT" else "<Result><IsTruncated>false</IsTruncated></Result>"

    service.answer = answer
    run = CheckpointStore("s3://ckpt--use1-az4--x-s3/run", endpoint_url=service.endpoint).remote
    run.write("x", b"1")
    assert (run.children(), run.backend.open_uploads("folder/big")) == ([], [])
    put, _, uploads = requests = [request for request in service.log if "?session" not in request.path]
    assert {request.headers["x-amz-s3session-token"] for request in requests} == {"session"}
    assert "Content-MD5" not in put.headers  # which it refuses, as it does a prefix that is no folder
    assert uploads.path.endswith("prefix=run%2Ffolder%2F")
