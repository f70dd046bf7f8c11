import pytest

from harness.s3 import BUCKET
from ray_ckpt_bridge.cli.commands import doctor
from ray_ckpt_bridge.core.errors import StorageError
from ray_ckpt_bridge.store.backends.s3 import S3Backend

GOOD = {"ray": "2.61.0", "transformers": "5.0.0", "torch": "2.9.0"}


@pytest.fixture(autouse=True)
def versions(monkeypatch):
    installed = dict(GOOD)
    monkeypatch.setattr(doctor, "installed_versions", lambda: installed)
    return installed


def troubles(outcome):
    findings = [finding for finding in outcome.json["findings"] if finding["level"] != "ok"]
    assert all(finding["detail"] and finding["remedy"] for finding in findings)
    return outcome.code, [(finding["check"], finding["level"]) for finding in findings]


def left_open(s3, proxy):
    keys = {request.path.removeprefix(f"/{BUCKET}/") for request in proxy.requests("POST")}
    return [key for key in keys if s3.client.list_multipart_uploads(Bucket=BUCKET, Prefix=key).get("Uploads")]


def test_every_operation_is_tried_under_the_prefix_and_nothing_stays(cli, s3, prefix, proxy):
    s3.write(f"{prefix}/mine", b"")
    assert troubles(cli("doctor", s3.uri(prefix, proxy.port), "--json")) == (0, [])
    tried = {(request.method, name) for request in proxy.log for name in [*request.query, *request.headers]}
    assert {("GET", "list-type"), ("GET", "range"), ("GET", "uploads"), ("PUT", "partNumber")} <= tried
    assert {("POST", "uploads"), ("POST", "uploadId"), ("DELETE", "uploadId")} <= tried
    assert all(f"{prefix}/.ray-ckpt-probe-" in request.query.get("prefix", request.path) for request in proxy.log)
    assert (s3.keys(prefix), left_open(s3, proxy)) == ([f"{prefix}/mine"], [])


def test_a_local_path_is_left_as_it_was(cli, tmp_path):
    assert troubles(cli("doctor", tmp_path / "not" / "yet", "--json")) == (0, [])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("operation", "code", "finding"),
    [
        ("put", 1, ("write, list, read", "error")),
        ("begin", 1, ("multipart upload, ranged read", "error")),
        ("open_uploads", 0, ("list open uploads", "warning")),
        ("abort", 0, ("abort an upload", "warning")),
    ],
)
def test_a_refusal_is_a_finding_with_a_remedy(cli, s3, prefix, proxy, monkeypatch, operation, code, finding):
    def refuse(*arguments):
        raise StorageError("Could not do it: AccessDenied.", "Allow it.", "access-denied")

    monkeypatch.setattr(S3Backend, operation, refuse)
    assert troubles(cli("doctor", s3.uri(prefix, proxy.port), "--json")) == (code, [finding])
    assert (s3.keys(prefix), left_open(s3, proxy)) == ([], [])


def test_a_finding_has_the_whole_problem_and_the_whole_remedy(cli, s3, prefix, monkeypatch):
    def refuse(*arguments):
        raise StorageError("No. Really not.", "Do this. Then that.")

    monkeypatch.setattr(S3Backend, "put", refuse)
    finding = cli("doctor", s3.uri(prefix), "--json").json["findings"][0]
    assert (finding["detail"], finding["remedy"]) == ("No. Really not.", "Do this. Then that.")


def test_a_failed_delete_names_what_is_left(cli, s3, prefix, proxy, impatient):
    proxy.inject("500", "DELETE", when=lambda request: "uploadId" not in request.query, times=None)
    outcome = cli("doctor", s3.uri(prefix, proxy.port), "--json")
    assert troubles(outcome) == (1, [("delete", "error")])
    assert s3.keys(prefix)[0].rpartition("/")[0] in outcome.json["findings"][-2]["remedy"]


def test_a_store_that_changes_bytes_is_an_error(cli, s3, prefix, proxy):
    proxy.inject("flip", "GET", "/large", times=None)
    outcome = cli("doctor", s3.uri(prefix, proxy.port), "--json")
    assert troubles(outcome) == (1, [("multipart upload, ranged read", "error")])


def test_an_outage_ends_the_checks(cli, s3, prefix, proxy, impatient):
    proxy.inject("503", "POST", times=None)
    outcome = cli("doctor", s3.uri(prefix, proxy.port), "--json")
    assert troubles(outcome) == (1, [("multipart upload, ranged read", "error"), ("delete", "warning")])
    assert not proxy.requests("POST", "/open")


def test_a_missing_bucket_is_explained(cli, s3):
    code, out, _ = cli("doctor", "s3://absent/x", "--endpoint-url", s3.endpoint)
    assert code == 1
    assert "s3://absent/x" in out and "Remedy: Create the bucket" in out


@pytest.mark.parametrize(
    ("changes", "code", "level"),
    [({"torch": "2.5.1"}, 1, "error"), ({"ray": "2.40.0"}, 0, "warning"), ({"ray": None}, 0, "warning")],
)
def test_only_a_fatal_mix_of_versions_fails(cli, tmp_path, versions, changes, code, level):
    for name, version in changes.items():
        versions.update({name: version}) if version else versions.pop(name)
    assert troubles(cli("doctor", tmp_path, "--json")) == (code, [("versions", level)])
