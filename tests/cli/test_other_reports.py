"""Folders that a plain loop or Lightning stored with `ray.train.report`."""

import pytest

from ray_ckpt_bridge import CheckpointStore, ResumeError, restore
from ray_ckpt_bridge.core.manifest import Manifest
from ray_ckpt_bridge.store.records import ray_list
from ray_ckpt_bridge.store.selection.choice import Choice
from tests.store.saving import read_tree

DATED = ["checkpoint_2026-01-02_03-04-05.6", "checkpoint_2026-01-02_03-04-06.6"]


def report(run, folders, files, metrics=None):
    """The newer folder holds `files`."""
    for name, content in zip(folders, [dict.fromkeys(files, b"old"), files], strict=True):
        for path, data in content.items():
            run.remote.write(f"{name}/{path}", data)
    told = [(name, Manifest(0, metrics=each)) for name, each in zip(folders, metrics or [{}, {}], strict=True)]
    run.remote.write(ray_list.FILE, ray_list.RayList.of(told).dumps())


@pytest.mark.parametrize(
    ("folders", "files"),
    [
        (DATED, {"checkpoint.ckpt": b"lightning"}),
        (DATED, {"model.safetensors": b"w", "optimizer.pt": b"o", "checkpoint/__0_0.distcp": b"s"}),
        (["epoch=9", "epoch=10"], {"model.pt": b"w"}),
    ],
)
def test_they_are_unverified_and_can_be_fetched(folders, files, cli, any_run, tmp_path):
    report(any_run, folders, files)
    rows = cli("ls", any_run.uri, "--json").json
    assert [(row["name"], row["status"], row["resumable"], row["latest"]) for row in rows] == [
        (folders[0], "unverified", False, False),
        (folders[1], "unverified", False, True),
    ]
    verified = cli("verify", any_run.uri, "--json")
    assert (verified.code, {result["status"] for result in verified.json}) == (0, {"unverified"})
    pulled, shown = cli("pull", any_run.uri, tmp_path / "pulled"), cli("show", any_run.uri)
    assert (pulled.code, shown.code, "None" in pulled.err + shown.out) == (0, 0, False)
    assert read_tree(tmp_path / "pulled") == files
    assert read_tree(restore(any_run.uri, tmp_path / "newest")) == files
    assert read_tree(restore(f"{any_run.uri}/{folders[1]}", tmp_path / "named")) == files
    assert "needs no repair" in cli("repair", any_run.uri).err


def test_their_steps_and_metrics_are_those_that_ray_was_told(run, tmp_path):
    report(run, DATED, {"checkpoint.ckpt": b"new"}, [{"step": 5, "eval_loss": 1.0}, {"step": 9, "eval_loss": 2.0}])
    assert read_tree(restore(run.uri, tmp_path / "to", step=5)) == {"checkpoint.ckpt": b"old"}
    assert CheckpointStore(run.uri).best("eval_loss").step == 5


def test_one_that_ray_does_not_list_may_be_unfinished(cli, run):
    report(run, DATED, {"model.pt": b"w"})
    run.tell_ray(DATED[0])
    assert [row["status"] for row in cli("ls", run.uri, "--json").json] == ["unverified", "incomplete"]
    run.remote.delete(ray_list.FILE)
    assert [row["status"] for row in cli("ls", run.uri, "--json").json] == ["incomplete", "incomplete"]


def test_train_v1_keeps_no_list(cli, run):
    run.remote.write("checkpoint_000000/model.pt", b"w")
    assert cli("ls", run.uri, "--json").json[0]["status"] == "unverified"


def test_a_trainers_checkpoint_goes_before_a_later_report(cli, run, tmp_path):
    name, files = run.save_as_ray_does(1)
    run.remote.write(f"{DATED[1]}/summary.txt", b"done")
    run.tell_ray(name, DATED[1])
    assert read_tree(restore(run.uri, tmp_path / "to")) == files
    assert [row["latest"] for row in cli("ls", run.uri, "--json").json] == [True, False]
    assert CheckpointStore(run.uri).latest().name == name


def test_a_trainer_never_resumes_from_one(run):
    report(run, DATED, {"model.safetensors": b"w", "optimizer.pt": b"o"})
    store = CheckpointStore(run.uri)
    assert Choice(store, to_train=True).next() is None
    assert Choice(store, DATED, stage=0, to_train=True).next() is None
    for stage in (0, 1):
        with pytest.raises(ResumeError, match="none is a Trainer's"):
            Choice(store, DATED, stage=stage, to_train=True, first_start=False).next()
    assert Choice(store, DATED, first_start=False).next().name == DATED[1]
