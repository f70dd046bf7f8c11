import json
import time
from types import SimpleNamespace

import pytest

from ray_ckpt_bridge import CheckpointStore, StorageError
from ray_ckpt_bridge.store.reports import following
from tests.cli.runs import Run, living
from tests.store.saving import trainer_files


def test_diff_names_what_differs_and_reads_no_file(cli, s3, prefix, s3_run, proxy):
    shared = {"seed": 1}
    s3_run.save(1, arguments={**shared, "lr": 0.1}, metrics={"loss": 1.00000001, "bad": float("nan")})
    files = trainer_files(1) | {"model.safetensors": bytes(1000), "new": b"x"}
    changed = {"arguments": {**shared, "lr": 0.2}, "versions": {"torch": "2"}}
    s3_run.save(2, files, metrics={"loss": 1.0, "bad": float("nan")}, **changed)

    found = cli("diff", s3.uri(prefix, proxy.port), "--step", 1, "--json").json
    assert {key: value for key, value in found.items() if value and key not in ("first", "second")} == {
        "facts": {"step": [1, 2]},
        "arguments": {"lr": [0.1, 0.2]},
        "versions": {"torch": [None, "2"]},
        "metrics": {"loss": [1.00000001, 1.0]},
        "files": {"model.safetensors": [1000, 1000], "new": [None, 1]},
    }
    assert proxy.requests("GET", "/checkpoint/") == []
    rows = [line.split() for line in cli("diff", s3_run.uri, "--step", 2, "--step", 1).out.splitlines()]
    assert ["metric", "loss", "1.0", "1.00000001"] in rows


def test_diff_of_two_runs_does_not_call_files_without_hashes_the_same(cli, run, tmp_path):
    twin, foreign = Run(tmp_path / "twin", tmp_path), Run(tmp_path / "foreign", tmp_path)
    run.save(1), run.save(2), twin.save(1), foreign.save_as_ray_does(1)
    assert cli("diff", run.uri, twin.uri, "--step", 1, "--json").json["same"]
    assert "model.safetensors" in cli("diff", twin.uri, foreign.uri, "--json").json["unknown"]
    cli("diff", run.uri).fails(2, "Name two")


def test_the_total_accounts_for_every_byte(cli, run):
    def size(path):
        return sum(len(data) for name, data in run.contents().items() if name.startswith(path))

    live, garbage, _ = run.save(1), run.abandon(2), run.restart()
    uploading, _ = run.abandon(30), run.export("model", {"a": b"abc"})
    cli("keep", run.uri), run.remote.write("notes", b"12345")
    paths = {"checkpoints": live, "garbage": garbage, "incomplete": uploading, "other": "notes", "total": ""}
    expected = {kind: size(path) for kind, path in (paths | {"kept": "kept", "exports": "exports"}).items()}
    assert cli("ls", run.uri, "--total", "--json").json == {"uri": run.uri, **expected}


@pytest.fixture
def pauses(monkeypatch):
    """What happens during each of a follower's pauses, which take no time. One pause too many fails."""
    events, now = [], [1.0]

    def sleep(seconds):
        now[0] += seconds
        events.pop(0)()

    monkeypatch.setattr(following, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: now[0]))
    return events


def test_follow_gives_each_commit_once_through_an_outage_until_the_end(
    cli, s3, prefix, s3_run, proxy, pauses, impatient
):
    run = s3_run

    def save_keep_and_retire():
        name = run.save(3)
        store = CheckpointStore(run.uri)
        store.keep(store.get(1)), store.keep(store.get(3))
        run.remote.delete_folder(name)

    run.save(1, finished=True)
    with living(run) as heart:
        pauses += [lambda: run.abandon(2), proxy.down, save_keep_and_retire, lambda: run.save(4), proxy.up]
        pauses += [lambda: heart.set("idle"), lambda: (run.save(1, stage=1), heart.set("ended"))]
        code, out, _ = cli("ls", s3.uri(prefix, proxy.port), "--follow", "--json")
    rows = [json.loads(line) for line in out.splitlines()]
    assert [(row["step"], row["kept"]) for row in rows] == [(1, None), (3, "step-3"), (4, None), (1, None)]
    assert (code, pauses) == (0, [])


def test_follow_of_a_run_with_no_heartbeat_ends_with_its_last_step(cli, run, pauses):
    run.save(1)
    pauses.append(lambda: run.save(2, finished=True))
    assert [line.split()[1] for line in cli("ls", run.uri, "-f").out.splitlines()] == ["STEP", "1", "2"]
    cli("ls", f"{run.uri}x", "-f").fails(3, "Beside it: run")


@pytest.mark.parametrize(("state", "waits"), [("idle", 0), ("running", 2)])
def test_follow_ends_when_a_job_falls_silent(run, pauses, caplog, state, waits):
    run.save(1)
    run.remote.write(".heartbeat", json.dumps({"time": time.time() - 100, "state": state}).encode())
    pauses += [lambda: None] * waits
    assert [found.step for found in CheckpointStore(run.uri).follow(every="1min", patience="3min")] == [1]
    assert (pauses, "no sign of life" in caplog.text) == ([], bool(waits))


def test_follow_does_not_take_a_lasting_outage_for_the_end(s3, prefix, s3_run, proxy, pauses, impatient):
    s3_run.save(1)
    pauses += [proxy.down] * 3
    with pytest.raises(StorageError):
        list(CheckpointStore(s3.uri(prefix, proxy.port)).follow(every="1min", patience="90s"))
