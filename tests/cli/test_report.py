"""`ray-ckpt report`, and the status in `ls`. tests/engine/test_history.py has the histories of real jobs."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import time
from html.parser import HTMLParser

import pytest

from ray_ckpt_bridge import cli as package
from ray_ckpt_bridge.store.records.heartbeat import Heartbeat
from ray_ckpt_bridge.store.reports import report as reports
from tests.cli.runs import ROOT, Run
from tests.needs import need_programs

T = 1_800_000_000
MARKUP = "<script>document.title='run'</script><img src=x onerror=alert(1)> $\\frac$ {0} \x1b[31m"


def write(run, writer, *events, now=T):
    lines = [json.dumps({"event": kind, "time": now + at, **facts}) for kind, at, facts in events]
    run.remote.write(f"history/{writer}.000001.jsonl.gz", gzip.compress("\n".join(lines).encode()))


def begun(at, step=0, node="a", **resumed):
    start = ("start", at, {"workers": 2, "nodes": [MARKUP], "node_ids": [node], "versions": {MARKUP: MARKUP}})
    resume = [("resumed", at + 15, {"step": step, **resumed})] if step else []
    return [start, ("stage", at + 10, {"stage": 0}), *resume, ("training", at + 20, {"step": step})]


def came_to(kind, at, step, trained, paused=0, **facts):
    return kind, at, {"stage": 0, "step": step, "stepped": T + at, "trained": trained, "all_paused": paused, **facts}


def beat(run, state, age=0):
    run.remote.write(".heartbeat", json.dumps(Heartbeat(time.time() - age, state)._asdict()).encode())


@pytest.fixture
def night(tmp_path):
    """A node is lost at step 150. The next attempt resumes from a snapshot of step 140, and fails at step 260."""
    run = Run(tmp_path / "storage" / "<b>night", tmp_path)
    save = {"paused": 5, "uploading": 9, "size": 1000}
    first = ("saved", 130, {"step": 100, "trained": 100, "checkpoint": run.save(100), **save})
    loss = ("loss", 70, {"step": 50, "value": 2.0, "trained": 50, "metric": MARKUP})
    write(run, run.claim, *begun(0), loss, first, ("novel", 140, {"step": [1]}), came_to("progress", 175, 150, 150, 5))
    run.restart()
    write(
        run,
        run.claim,
        *begun(300, 140, "b"),
        ("lost_nodes", 301, {"node_ids": ["a"]}),
        ("resume_check", 323, {"outcome": "diverged", "message": MARKUP}),
        ("saved", 390, {"step": 200, "trained": 60, "checkpoint": run.save(200), **save}),
        ("loss", 435, {"step": 250, "value": "nan", "trained": 110, "metric": MARKUP}),
        came_to("end", 445, 260, 120, 5, error=f"ValueError: {MARKUP}", counts_steps=True),
    )
    return run


def test_the_json(cli, night):
    report = cli("report", night.uri, "--json").json
    rows = [[each[key] for key in ("cause", "first_step", "last_step", "check")] for each in report["attempts"]]
    assert rows == [["lost node", 1, 150, None], [f"ValueError: {MARKUP}", 141, 260, "diverged"]]
    assert report["time"] == {
        "kept_steps": 200,
        "repeated_steps": 70,
        "pauses": 10,
        "restores": 10,
        "restarts": 125,
        "other": 30,
    }
    assert (report["status"], report["wall_time"], report["goodput"]) == ("failed", 445, 200 / 445)
    assert (report["steps_kept"], report["steps_repeated"]) == (200, 10)


@pytest.mark.parametrize("is_cut_short", [False, True])
def test_a_resume_from_the_nodes_proves_how_far_a_killed_attempt_came(cli, run, is_cut_short):
    run.restart()
    write(run, run.claim, *begun(0), came_to("progress", 50, 30, 30))
    run.restart()
    name = run.save(40) if is_cut_short else "a snapshot"
    write(run, run.claim, *begun(100, 40, checkpoint=name), came_to("stage_end", 130, 50, 10), ("end", 131, {}))
    report = cli("report", run.uri, "--json").json
    assert [(each["first_step"], each["last_step"]) for each in report["attempts"]] == [(1, 40), (41, 50)]
    assert (report["steps_kept"], report["steps_repeated"], report["time"]["kept_steps"]) == (50, 0, 40)


def test_the_text(cli, night):
    out = cli("report", night.uri).out
    assert "Failed: 2 attempts in 7min 25s, 200 steps kept and 10 repeated. Goodput 45%." in out
    assert re.search(r"1 +2027-01-15 08:00:00 +2min 55s +2 +- +- +1-150\+ +1 +lost node", out)
    assert re.search(r"Restarts +2min 5s +28.1%", out) and "was nan at step 250" in out
    assert "\x1b" not in out and "<script>" in out


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text, self.links = [], "", []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if re.search("href|src|^on", name)]

    def handle_data(self, data):
        self.text += data


def in_a_browser(page, profile):
    need_programs("chromium")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = [*(f"--disable-{each}" for each in quiet), "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = ["chromium", "--headless", *flags, f"--user-data-dir={profile}", "--dump-dom", page.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


@pytest.mark.slow
def test_the_page_in_a_browser_loads_nothing_and_keeps_text_as_text(cli, night, tmp_path):
    assert cli("report", night.uri, "--html", tmp_path / "page.html").code == 0
    page = Page(in_a_browser(tmp_path / "page.html", tmp_path / "profile"))

    assert page.tags.count("svg") == 2 and not {"script", "img", "b", "link"} & set(page.tags)
    assert page.links and all(link.startswith("#") for link in page.links)
    assert page.text.count(MARKUP[:-6]) == 9 and MARKUP[:40] in page.text.partition("Attempts")[0]
    for words in ("<b>night: ray-ckpt report", "Failure", "Save", "Not finite", "lost node", "Goodput 45%"):
        assert words in page.text


def test_what_keeps_a_page_from_being_written(cli, night, tmp_path, monkeypatch):
    cli("report", night.uri, "--html", tmp_path / "no" / "page.html").fails(5, "folder that exists")
    cli("report", night.uri, "--html", "s3://bucket/page.html").fails(2, "local file")
    cli("report", f"{night.uri}-typo").fails(3, "Nothing is stored")
    monkeypatch.delattr(package, "report_page")
    monkeypatch.delitem(sys.modules, f"{package.__name__}.report_page")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    cli("report", night.uri, "--html", tmp_path / "page.html").fails(2, "pip install matplotlib")


@pytest.mark.parametrize("data", [b"", b"junk", gzip.compress(b"[1]"), gzip.compress(b"{}" * 99)[:-9]], ids=range(4))
def test_a_damaged_history_costs_only_itself(cli, night, data, caplog):
    night.remote.write(f"history/{night.claim}.000001.jsonl.gz", data)
    report = cli("report", night.uri, "--json").json
    assert [(each["has_history"], each["last_step"]) for each in report["attempts"]] == [(True, 150), (False, 200)]
    assert report["goodput"] is None and "is damaged" in caplog.text


def test_fields_of_the_wrong_type_count_as_absent(cli, run, tmp_path):
    run.restart()
    odd = {"step": "x", "trained": float("nan"), "nodes": [1], "value": [], "stage": -1, "error": 5, "stepped": 1e300}
    write(run, run.claim, *begun(0), *((kind, 30, odd) for kind in ("saved", "loss", "resumed", "progress", "start")))
    assert cli("report", run.uri, "--html", tmp_path / "page.html").code == 0


def test_clocks_that_disagree_leave_the_sum_whole(cli, run):
    for at in (100, 50, 120):
        run.restart()
        write(run, run.claim, *begun(at), came_to("progress", at + 80, 5, 60))
    report = cli("report", run.uri, "--json").json
    assert min(report["time"].values()) >= 0 and sum(report["time"].values()) == pytest.approx(report["wall_time"])


@pytest.mark.parametrize("name", ["trainer-ddp", "lightning", "nan-loop"])
def test_a_run_of_an_older_release_gets_what_can_be_told(cli, tmp_path, name):
    run = shutil.copytree(ROOT / "tests/fixtures/bf25e56/runs" / name, tmp_path / name)
    steps = [each["step"] for each in cli("ls", run, "--json").json if each["status"] == "committed"]
    report = cli("report", run, "--json", "--html", tmp_path / "page.html").json
    assert [save["step"] for attempt in report["attempts"] for save in attempt["saves"]] == steps
    assert (report["goodput"], report["attempts"][-1]["last_step"], report["steps_kept"]) == (
        None,
        steps[-1],
        steps[-1],
    )
    assert "known only by their checkpoints" in cli("report", run).out


def test_a_report_reads_no_manifest_that_the_history_knows(cli, s3, s3_run, prefix, proxy):
    names = [s3_run.save(step) for step in range(1, 7)]
    write(s3_run, s3_run.claim, *begun(0), *(("saved", 30, {"step": 1, "checkpoint": name}) for name in names[:-1]))
    [attempt] = cli("report", s3.uri(prefix, proxy.port), "--json").json["attempts"]
    assert [save["checkpoint"] for save in attempt["saves"]] == names
    assert all(names[-1] in request.path for request in proxy.requests("GET", "manifest.json"))


def test_of_an_older_releases_many_checkpoints_a_sample_is_read(cli, run, tmp_path, monkeypatch):
    monkeypatch.setattr(reports, "_MAX_READ", 3)
    names = [run.save(step, stage=stage, metrics={"loss": 1.0}) for stage in (0, 1) for step in range(1, 9)]
    run.tell_ray(*names)
    [attempt] = cli("report", run.uri, "--json", "--html", tmp_path / "page.html").json["attempts"]
    assert [save["checkpoint"] for save in attempt["saves"]] == names
    assert [[loss["step"] for loss in stage["losses"]] for stage in attempt["stages"]] == [[1, 2, 8], [1, 6, 8]]


def test_ls_says_how_each_run_stands(cli, tmp_path):
    def make(name, *events, state="running", age=0, job=()):
        run = Run(tmp_path / "storage" / name, tmp_path)
        run.save(1, finished=name == "old")
        if events:
            write(run, run.claim, *events, now=time.time() - 100)
        if job:
            write(run, "job-aaaa", *(("job", at, facts) for at, facts in job), now=time.time() - 100)
        if state:
            beat(run, state, age)

    began, error = (-5, {"state": "began"}), ("end", 99, {"error": "ValueError: x"})
    make("done", *begun(0), ("end", 99, {}), state="idle")
    make("exporting", *begun(0), came_to("stage_end", 90, 1, 1), state="idle")
    make("killed", *begun(0), age=90)
    make("old", state=None)
    make("older", state=None)
    make("raised", *begun(0), error)
    make("refused", *begun(0), ("end", 30, {}), job=[(50, {"state": "began"}), (60, {"state": "failed", "error": "E"})])
    make("retrying", *begun(0), error, job=[began, (100, {"state": "restarting"})])
    make("training", *begun(0))

    rows = cli("ls", tmp_path / "storage", "--json").json
    assert {row["name"]: (row["status"], row["cause"]) for row in rows} == {
        "done": ("finished", None),
        "exporting": ("running", None),
        "killed": ("failed", "unknown"),
        "old": ("finished", None),
        "older": ("unknown", None),
        "raised": ("failed", "ValueError: x"),
        "refused": ("failed", "E"),
        "retrying": ("running", None),
        "training": ("running", None),
    }
    assert [line.split()[-1] for line in cli("ls", tmp_path / "storage").out.splitlines()[1:]] == [
        row["status"] for row in rows
    ]


def test_a_copy_has_the_history_and_rm_leaves_only_the_users_files(cli, night, tmp_path):
    ours, mine = "tensorboard/stage-1/events.out.tfevents.000001.000001", "tensorboard/events.out.tfevents.1800000000.a"
    for path in (ours, mine, "trackers/mlflow-0.json"):
        night.remote.write(path, b"data")
    assert cli("cp", night.uri, tmp_path / "copy", "--json").json["left"] == ["tensorboard"]
    assert (tmp_path / "copy" / ours).exists() and not (tmp_path / "copy/trackers").exists()
    assert cli("report", tmp_path / "copy", "--json").json["time"]["kept_steps"] == 200
    assert cli("rm", night.uri, "--all", "--yes", "--json").json["left"] == [*night.contents()] == [mine]
