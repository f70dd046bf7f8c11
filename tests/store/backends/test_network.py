"""A hostile network between us and a real S3 server."""

import random
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness.s3 import BUCKET, KEY, SECRET, free_port
from ray_ckpt_bridge import BridgeError, CheckpointStore, StorageError
from ray_ckpt_bridge.store.backends import location
from ray_ckpt_bridge.store.backends.backend import Transient
from ray_ckpt_bridge.store.probe import check_filesystem, probe
from ray_ckpt_bridge.store.records import claims
from ray_ckpt_bridge.store.transfer.remote import Remote
from ray_ckpt_bridge.store.transfer.retry import QUICK_TIMEOUT, Retrier, socket_timeout_for
from ray_ckpt_bridge.store.transfer.upload import upload
from tests.store.conftest import arrow_s3, fsspec_s3, open_run
from tests.store.saving import BLOCK, noise, read_tree, save, tell_ray, trainer_files, write_tree

FILES = {**trainer_files(1, BLOCK + 1000), "empty": b""}
AS_IS = ["arrow-as-is", "s3fs-as-is"]


def first_try_of_each():
    """Matches every second try of each distinct request, beginning with the first."""
    broken = set()

    def matches(request):
        identity = (request.method, request.path, str(request.query), request.headers.get("range"))
        broken.symmetric_difference_update({identity})
        return identity in broken

    return matches


@pytest.mark.parametrize("fault", ["reset", "500", "503", "lost_reply", "short", "empty"])
def test_every_request_may_fail_once(fault, proxy, proxied, clock, tmp_path):
    rule = proxy.inject(fault, when=first_try_of_each(), times=None)
    state = random.getstate()
    name = save(proxied, tmp_path, FILES)
    tell_ray(proxied, [name])
    store = CheckpointStore.over(proxied)
    assert store.listed_by_ray() == [name]
    assert read_tree(store.download(store.get(), tmp_path / "out")) == FILES
    assert not store.collect_garbage()
    assert rule.hits > 20
    assert random.getstate() == state


@pytest.mark.slow
@pytest.mark.parametrize("kind", AS_IS)
@pytest.mark.parametrize("fault", ["reset", "503"])
def test_a_filesystem_used_as_it_is_outlasts_faults_too(kind, fault, s3, proxy, clock, tmp_path):
    run = open_run(kind, s3, port=proxy.port)
    state = random.getstate()
    rules = [proxy.inject(fault, method, "optimizer.pt") for method in ("PUT", "HEAD", "GET")]
    save(run, tmp_path)
    store = CheckpointStore.over(run)
    assert read_tree(store.download(store.get(), tmp_path / "out")) == trainer_files()
    assert [rule.hits for rule in rules] == [1, 1, 1]
    assert random.getstate() == state


def test_a_stalled_request_is_tried_again(s3, proxy, tmp_path):
    run = open_run("boto3", s3, port=proxy.port, socket_timeout=0.5)
    rules = [proxy.inject("stall", method, "optimizer.pt") for method in ("PUT", "GET")]
    save(run, tmp_path)
    store = CheckpointStore.over(run)
    assert read_tree(store.download(store.get(), tmp_path / "out")) == trainer_files()
    assert [rule.hits for rule in rules] == [1, 1]


def test_a_completed_upload_whose_reply_was_lost_is_not_sent_again(proxy, proxied, tmp_path):
    rule = proxy.inject("lost_reply", "POST", when=lambda request: "uploadId" in request.query)
    save(proxied, tmp_path, FILES)
    assert rule.hits == 1
    assert sum(request.bytes_in for request in proxy.requests("PUT", "model.safetensors")) == BLOCK + 1000
    store = CheckpointStore.over(proxied)
    assert store.verify(store.get()) == []


@pytest.mark.parametrize("victim", ["model.safetensors", "manifest.json"])
def test_a_bit_flipped_on_the_way_is_no_damage(victim, proxy, proxied, tmp_path):
    save(proxied, tmp_path, FILES)
    rule = proxy.inject("flip", "GET", victim)
    store = CheckpointStore.over(proxied)
    assert read_tree(store.download(store.get(), tmp_path / "out")) == FILES
    assert rule.hits == 1
    assert len(proxy.requests("GET", "model.safetensors")) == 2 + (victim == "model.safetensors")


def test_an_outage_is_waited_out_and_the_log_says_for_what(proxy, proxied, clock, caplog):
    back = clock.now + 300
    run = Remote(proxied.backend, Retrier(900, on_retry=lambda: clock.now > back and proxy.up()))
    proxy.down()
    run.write("x", b"1")
    assert run.read("x", 9) == b"1"
    lines = [record.getMessage() for record in caplog.records]
    assert 10 < len(lines) <= 21
    assert all(f"Waiting for the store to write {run.uri('x')}" in line and "giving up in" in line for line in lines)


@pytest.mark.parametrize("kind", ["boto3", *AS_IS])
def test_an_unreachable_store_is_neither_empty_nor_damaged(kind, s3, proxy, tmp_path):
    prefix = s3.new_prefix()
    save(open_run("boto3", s3, prefix=prefix), tmp_path)
    store = CheckpointStore.over(open_run(kind, s3, port=proxy.port, prefix=prefix, timeout=0))
    found = store.get()
    proxy.down()
    calls = [store.latest, lambda: store.download(found, tmp_path / "out")]
    if kind != "arrow-as-is":  # Arrow pauses between tries of its own
        calls += [store.exists, store.collect_garbage, store.repair, lambda: store.verify(found)]
    for call in calls:
        with pytest.raises(StorageError, match=f"Could not .*{prefix}"):
            call()


@pytest.mark.parametrize(("kind", "fault"), [("boto3", "empty"), ("boto3", "short"), ("s3fs-as-is", "500")])
def test_a_store_that_fails_from_any_request_on_gives_no_wrong_answer(kind, fault, s3, proxy, tmp_path):
    prefix = s3.new_prefix()
    name = save(open_run("boto3", s3, prefix=prefix), tmp_path, {"trainer_state.json": b"{}"})
    store = CheckpointStore.over(open_run(kind, s3, port=proxy.port, prefix=prefix, timeout=0))

    def look():
        found = store.latest()
        return found and (found.name, store.verify(found))

    assert look() == (name, [])
    for healthy in range(len(proxy.log)):
        proxy.inject(fault, times=None, skip=healthy)
        with pytest.raises(StorageError):
            look()
        proxy.clear()


def test_a_refusal_is_not_retried(proxy, proxied):
    proxy.inject("403", times=None)
    with pytest.raises(StorageError, match=r"AccessDenied.*docs/storage\.md"):
        proxied.write("x", b"1")
    assert len(proxy.log) == 1


def test_a_refusal_to_read_what_does_not_exist_means_absent(proxy, proxied):
    """S3 hides a 404 behind a 403 from a role that may not list the whole bucket."""
    proxied.write("there", b"1")
    proxy.inject("403", "GET", "/run/the", times=None)
    assert proxied.read("the", 9) is None
    with pytest.raises(StorageError, match="AccessDenied"):
        proxied.read("there", 9)


@pytest.mark.parametrize("kind", ["boto3", "s3fs-as-is", "path"])
@pytest.mark.parametrize("error", [RuntimeError("ours"), ConnectionResetError("ours"), BridgeError("ours")])
def test_a_failure_inside_a_request_body_is_not_taken_for_the_network(kind, error, s3, tmp_path):
    def progress(size):
        calls.append(size)
        raise error

    calls, run = [], open_run(kind, s3, tmp_path, timeout=1)
    with pytest.raises(type(error), match=r"^ours$"):
        upload(run, write_tree(tmp_path / "source", {"x": b"123"}), {"x": 3}, progress=progress)
    assert calls == [3]


def test_a_failed_upload_commits_nothing_and_aborts_its_parts(proxy, proxied, clock, tmp_path):
    proxy.inject("500", "PUT", when=lambda request: request.query.get("partNumber") == "2", times=None)
    with pytest.raises(StorageError, match=r"upload .*model\.safetensors.* 500"):
        save(proxied, tmp_path, FILES)
    [found] = CheckpointStore.over(proxied).list()
    assert found.status == "incomplete"
    assert len(proxy.requests("POST")) == 1
    assert proxied.backend.open_uploads(f"{found.name}/checkpoint/model.safetensors") == []


def test_the_parts_of_a_failed_file_do_not_each_wait_for_the_store_in_turn(proxy, proxied, tmp_path):
    with open(tmp_path / "big", "wb") as file:
        file.truncate(24 * BLOCK)
    proxy.inject("500", times=None)
    with pytest.raises(StorageError, match="HTTP 500"):
        upload(Remote(proxied.backend, Retrier(0)), tmp_path, {"big": 24 * BLOCK})
    assert len(proxy.log) < 12


def test_a_commit_in_flight_is_withdrawn_when_another_driver_takes_over(s3, proxy, proxied, tmp_path):
    direct = open_run("boto3", s3, prefix=proxied.backend.root.partition("/")[2])
    held = proxy.hold("PUT", "manifest.json")
    threading.Thread(target=lambda: (held.wait(), claims.take(direct, "bbbb"), held.release())).start()
    with pytest.raises(BridgeError, match="newer job"):
        save(proxied, tmp_path)
    assert [found.status for found in CheckpointStore.over(direct).list()] == ["incomplete"]


class Hanging:
    """A backend whose requests each hang until their socket gives up, where `hangs` says so."""

    def __init__(self, backend, clock, hangs):
        self._backend, self._clock, self._hangs = backend, clock, hangs

    def __getattr__(self, name):
        def request(*arguments):
            if name != "uri" and self._hangs(name):
                self._clock.now += socket_timeout_for(QUICK_TIMEOUT)
                raise Transient("timed out")
            return getattr(self._backend, name)(*arguments)

        return request


@pytest.mark.parametrize("dies_at", ["put", "children", "get", "delete_folder"])
@pytest.mark.parametrize("hiccups", [0, 2])
def test_the_probe_gives_up_within_thirty_seconds(dies_at, hiccups, run, clock):
    tried = []

    def hangs(name):
        tried.append(name)
        return dies_at in tried or tried.count(name) <= hiccups

    start = clock.now
    with pytest.raises(StorageError, match="timed out"):
        probe(Hanging(run.backend, clock, hangs))
    assert QUICK_TIMEOUT <= clock.now - start < 30


@pytest.mark.parametrize("make", [arrow_s3, fsspec_s3])
def test_the_probe_names_a_missing_bucket_refused_keys_and_a_dead_endpoint(make, s3, clock):
    assert check_filesystem(make(s3.port), f"{BUCKET}/{s3.new_prefix()}") is True
    with pytest.raises(StorageError, match=r"s3://no-such-bucket/run.*Create the bucket"):
        check_filesystem(make(s3.port), "no-such-bucket/run")
    with pytest.raises(StorageError, match="can reach its endpoint"):
        check_filesystem(make(free_port()), f"{BUCKET}/run")
    assert "no-such-bucket" not in [bucket["Name"] for bucket in s3.client.list_buckets()["Buckets"]]


def test_a_path_that_cannot_be_written_fails_the_probe(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=f"Could not write {tmp_path}/file/run"):
        probe(location.from_uri(tmp_path / "file" / "run", 1))


@pytest.mark.parametrize("page", [b"<html><body>Welcome</body></html>", b"not XML", b""])
def test_a_web_server_is_not_an_empty_bucket(page, clock):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(page)))
            self.end_headers()
            self.wfile.write(page)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        store = CheckpointStore("s3://ckpt/run", endpoint_url=f"http://127.0.0.1:{server.server_port}", timeout=1)
        try:
            with pytest.raises(StorageError):
                store.latest()
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("uri", "env"),
    [
        ("s3://me:hush%2Fhush@no-such-bucket/run?endpoint_override={live}", {}),
        ("s3://me:hush/hush@ckpt/run?endpoint_override={dead}", {}),
        ("s3://me:hush@ckpt/run?endpoint_override={dead}&token=hush", {}),
        ("s3://ckpt/run?endpoint_override=http://me:hush@127.0.0.1:{port}", {}),
        ("s3://ckpt/run", {"AWS_ENDPOINT_URL": "me:hush@127.0.0.1:{port}"}),
        ("s3://ckpt/run?endpoint_override={live}", {"AWS_SESSION_TOKEN": "hush\n"}),
        ("s3://ckpt/run?endpoint_override={live}", {"AWS_ACCESS_KEY_ID": "hush\n"}),
        ("nothing://me:hush@127.0.0.1/run?key=hush", {}),
    ],
)
def test_no_credential_reaches_an_error_or_the_log(uri, env, s3, clock, caplog, monkeypatch):
    port = free_port()
    places = {"live": s3.endpoint, "dead": f"http://127.0.0.1:{port}", "port": port}
    for name, value in env.items():
        monkeypatch.setenv(name, value.format(**places))
    shown = []
    with pytest.raises(BridgeError) as caught:
        store = CheckpointStore(uri.format(**places))
        shown += [repr(store), repr(store.remote.backend.connection.settings)]
        store.latest()
    text = "".join([*shown, *traceback.format_exception(caught.value), caplog.text])
    assert "hush" not in text
    assert SECRET not in text


def test_no_credential_is_stored(s3, tmp_path):
    prefix = s3.new_prefix()
    store = CheckpointStore(s3.uri(prefix).replace("s3://", f"s3://{KEY}:{SECRET}@"))
    save(store.remote, tmp_path, {**trainer_files(), "big": noise(BLOCK + 1)})
    store.repair()
    stored = b"".join(key.encode() + s3.read(key) for key in s3.keys(prefix))
    assert b"checkpoint_results" in stored
    assert KEY.encode() not in stored
    assert SECRET.encode() not in stored
