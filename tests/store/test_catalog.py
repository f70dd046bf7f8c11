"""What each folder of a run is taken for, and which one is chosen."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings

from ray_ckpt_bridge import (
    CheckpointNotFoundError,
    CheckpointStore,
    ConfigurationError,
    DamagedCheckpointError,
    UnsupportedFormatError,
)
from ray_ckpt_bridge.store import catalog
from ray_ckpt_bridge.store.records import claims
from tests.core.fuzzing import SEEDED, mutations
from tests.store.saving import read_tree, save, tell_ray, trainer_files, write_tree

RAYS = "checkpoint_2026-01-01_00-00-00.000000"
STATE = {
    "global_step": 3,
    "max_steps": 9,
    "best_model_checkpoint": "out/checkpoint-2",
    "log_history": [{"step": 3, "loss": 1.5}],
    "stateful_callbacks": {"TrainerControl": {"args": {"should_training_stop": False}}},
}


def as_ray_saves(run, name=RAYS, state=STATE):
    files = trainer_files(3) | {"trainer_state.json": json.dumps(state).encode()}
    return write_tree(Path(run.uri(name)) / "checkpoint", files)


def statuses(store):
    return [found.status for found in store.list()]


def test_the_newest_is_the_last_attempts_whatever_its_step(run, store, tmp_path):
    names = [save(run, tmp_path, step=step) for step in (9, 4, 9, 4)]
    assert [found.name for found in store.list()] == names
    assert (store.latest().name, store.get(9).name) == (names[3], names[2])
    with pytest.raises(CheckpointNotFoundError, match=r"step 5\. Its steps: 9, 4"):
        store.get(5)


@pytest.mark.parametrize("harm", ["cut", "lost", "folder lost", "another step's"])
def test_a_harmed_manifest_means_the_one_before_and_never_a_fresh_start(harm, run, store, tmp_path):
    old, new = save(run, tmp_path, step=1), save(run, tmp_path, step=2)
    tell_ray(run, [old, new])
    key = f"{new}/manifest.json"
    {
        "cut": lambda: run.write(key, run.read(key, 500)),
        "lost": lambda: run.delete(key),
        "folder lost": lambda: run.delete_folder(new),
        "another step's": lambda: run.write(key, run.read(f"{old}/manifest.json", 10**6)),
    }[harm]()
    assert (statuses(store), store.latest().name) == (["committed", "damaged"], old)
    with pytest.raises(DamagedCheckpointError, match=r"manifest\.json"):
        store.download(store.get(2), tmp_path / "out")
    run.delete_folder(old)
    with pytest.raises(DamagedCheckpointError, match=r"No checkpoint of .* is usable"):
        store.latest()


def test_nothing_falls_back_past_a_newer_format(run, store, tmp_path):
    save(run, tmp_path)
    run.write(f"{save(run, tmp_path)}/manifest.json", b'{"format": 2}')
    with pytest.raises(UnsupportedFormatError):
        store.latest()


@pytest.mark.parametrize("stored_list", [None, b"{"])
def test_commits_need_no_list(stored_list, run, store, tmp_path):
    name = save(run, tmp_path)
    if stored_list:
        run.write("checkpoint_manager_snapshot.json", stored_list)
    assert (store.listed_by_ray(), store.latest().name) == (None, name)


@pytest.mark.parametrize("look", [lambda store: [store.latest()], CheckpointStore.list])
def test_retention_under_a_readers_feet_is_no_damage(look, run, store, tmp_path, monkeypatch):
    old, new, inspect = save(run, tmp_path, step=1), [], catalog.inspect
    tell_ray(run, [old])

    def inspect_late(*arguments):
        if not new:
            new.append(save(run, tmp_path, step=2))
            tell_ray(run, new)
            run.delete_folder(old)
        return inspect(*arguments)

    monkeypatch.setattr(catalog, "inspect", inspect_late)
    assert [(found.step, found.status) for found in look(store)] == [(2, "committed")]


def test_the_newest_is_found_without_reading_the_rest(run, store, tmp_path, monkeypatch):
    claim, read, get = claims.take(run, "aaaa"), [], run.backend.get
    names = [save(run, tmp_path, {}, claim=claim, number=number) for number in range(7)]
    monkeypatch.setattr(run.backend, "get", lambda key, *span: read.append(key) or get(key, *span))
    store.latest()
    assert read == ["checkpoint_manager_snapshot.json", f"{names[-1]}/manifest.json"]


def test_best(run, store, tmp_path):
    def scored(step, value, measured=None, **fields):
        fields = {"metrics": {"eval_loss": value}, "metric_steps": {"eval_loss": measured or step}, **fields}
        return save(run, tmp_path, {}, step=step, **fields)

    scored(1, 0.0, stage=0)
    low, high = scored(2, 1.0, stage=1), scored(3, 2.0, stage=1)
    scored(4, 0.5, measured=3, stage=1)
    assert [store.best("eval_loss", mode).name for mode in ("min", "max")] == [low, high]
    with pytest.raises(CheckpointNotFoundError, match="no metric ranks them"):
        store.get(best=True)
    scored(5, float("nan"), stage=1, ranking={"key": "eval_loss", "mode": "min"})
    assert store.get(best=True).name == low
    scored(6, 9.0, stage=1, best_step=3)
    assert store.best().name == high
    run.delete_folder(high)
    assert store.best() is None
    with pytest.raises(ConfigurationError):
        store.best("eval_loss", "lowest")


def test_a_folder_of_rays_own_callback(run, store, tmp_path):
    folder = as_ray_saves(run)
    found = store.latest()
    assert (found.status, found.step, found.metrics["loss"], found.contents.best_step) == ("unverified", 3, 1.5, 2)
    assert read_tree(store.download(found, tmp_path / "out")) == read_tree(folder)
    tell_ray(run, ["something else"])
    assert statuses(store) == ["incomplete"]
    tell_ray(run, [RAYS])
    save(run, tmp_path)
    assert statuses(store) == ["unverified", "committed"]
    (folder / "optimizer.pt").unlink()
    assert (statuses(store)[0], store.list()[0].problem) == ("damaged", f"{run.uri(RAYS)} lacks optimizer.pt")


@settings(SEEDED, max_examples=150)
@given(state=mutations(STATE))
def test_any_trainer_state_gives_a_verdict(state, run, store):
    as_ray_saves(run, state=state)
    [found] = store.list()
    assert found.usable or "unreadable" in found.problem


@pytest.mark.parametrize("below", ["", "/", "/checkpoint", "/manifest.json"])
def test_a_store_on_one_checkpoint(below, run, tmp_path):
    first, second = save(run, tmp_path, step=1), save(run, tmp_path, step=2)
    store = CheckpointStore(run.uri(first) + below)
    assert (store.get().name, store.run.get().name) == (first, second)


def test_a_checkpoint_that_was_copied_elsewhere(run, tmp_path):
    Path(run.uri(save(run, tmp_path))).rename(tmp_path / "keep")
    store = CheckpointStore(tmp_path / "keep")
    assert store.get().status == "committed"
    assert read_tree(store.download(store.get(), tmp_path / "out")) == trainer_files()


def test_exports(run, store, tmp_path):
    for step in (1, 2):
        save(run, tmp_path, step=step, parent_folder="exports/model/")
    assert (store.exports(), store.export().get().step, store.latest()) == (["model"], 2, None)
    with pytest.raises(CheckpointNotFoundError, match="Its exports: model"):
        store.export("other")


def test_absence_is_described(run):
    claims.take(run, "aaaa")
    parent = Path(run.uri()).parent
    for place, words in (
        (run.uri(), "no committed checkpoint yet"),
        (parent, "here are: run"),
        (parent / "rnu", "Beside it: run"),
    ):
        with pytest.raises(CheckpointNotFoundError, match=words):
            CheckpointStore(place).get()
