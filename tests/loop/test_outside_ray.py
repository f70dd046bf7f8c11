"""`Checkpointer` in one process, with no Ray running."""

import os
import random
import runpy
import sys
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import load_file
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from harness.cluster import ROOT
from harness.jobs.loops import loop_state, network, shuffled, steps_of
from ray_ckpt_bridge import (
    Checkpointer,
    CheckpointStore,
    ConfigurationError,
    DamagedCheckpointError,
    ResumeError,
    SupersededError,
    restore,
)
from ray_ckpt_bridge.cli import main
from tests.store.saving import save

LOADERS = {
    "distributed": shuffled,
    "shuffle": lambda data: StatefulDataLoader(data, 8, shuffle=True),
    "own generator": lambda data: StatefulDataLoader(data, 8, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "stateful sampler": lambda data: StatefulDataLoader(data, 8, sampler=StatefulDistributedSampler(data, 1, 0)),
    "processes": lambda data: StatefulDataLoader(data, 8, shuffle=True, num_workers=1),
}


def alone(**changes):
    return loop_state(wrap=lambda model: model, **changes)


def saved(folder, state, *steps):
    with Checkpointer(folder, state) as checkpoints:
        for step in steps or [1]:
            checkpoints.save(step)


def resumed(folder, state, start=None):
    with Checkpointer(folder, state) as checkpoints:
        return checkpoints.resume(start)


class Stop(Exception):
    pass


@pytest.mark.parametrize("where", ["in an epoch", "on its last batch", "after it"])
@pytest.mark.parametrize("loader", LOADERS)
def test_a_resume_repeats_and_skips_nothing(tmp_path, loader, where):
    plain = alone(loader=LOADERS[loader])
    expected = [(batch.tolist(), loss.item()) for _, batch, loss in steps_of(plain)]
    stop, seen = 2 * len(plain["loader"]) - (where == "in an epoch"), []

    def attempt():
        state = alone(loader=LOADERS[loader])
        with Checkpointer(tmp_path, state) as checkpoints:
            start = checkpoints.resume()

            def halt(step):
                if step == stop > start:
                    checkpoints.save(step)
                    if state["loader"].num_workers:  # left to the collector, it stalls some later thread for 5 s
                        state["loader"]._iterator._shutdown_workers()
                    raise Stop

            for step, batch, loss in steps_of(state, start, after_epoch=halt):
                seen.append((batch.tolist(), loss.item()))
                if where != "after it":
                    halt(step)
        return state

    with pytest.raises(Stop):
        attempt()
    torch.testing.assert_close(attempt()["model"].state_dict(), plain["model"].state_dict(), rtol=0, atol=0)
    assert seen == expected


def test_every_kind_of_state_comes_back_into_the_same_objects(tmp_path):
    def kinds(seed):
        inner = random.Random(seed)
        return {
            "tensor": torch.full((2,), seed),
            "torch": torch.Generator().manual_seed(seed),
            "numpy": numpy.random.default_rng(seed),
            "scaler": torch.amp.GradScaler("cpu", init_scale=2.0**seed),
            "plain": {"count": seed, f"only {seed}": [seed], "inner": inner, "ema": [torch.full((1,), seed)]},
        }

    def draws(state):
        own = torch.rand(1, generator=state["torch"]).item(), state["numpy"].random(), state["plain"]["inner"].random()
        return *own, random.random(), numpy.random.rand(), torch.rand(1).item()

    saved(tmp_path, first := kinds(1))
    expected, second = draws(first), kinds(2)
    inner, ema = second["plain"]["inner"], second["plain"]["ema"][0]

    assert resumed(tmp_path, second) == 1
    assert draws(second) == expected
    assert (second["tensor"].tolist(), second["scaler"].get_scale()) == ([1, 1], 2)
    assert second["plain"] == {"count": 1, "only 1": [1], "only 2": [2], "inner": inner, "ema": [ema]}
    assert ema.tolist() == [1]


def test_optimizer_state_follows_its_weight_keeps_its_type_and_is_not_invented(tmp_path):
    def make(order):
        model = torch.nn.ParameterDict({name: torch.ones(2, dtype=torch.bfloat16) for name in ("a", "b", "idle")})
        return {"model": model, "optimizer": torch.optim.SGD([model[name] for name in order], lr=0.1, momentum=0.9)}

    first, second = make(["a", "b", "idle"]), make(["idle", "b", "a"])
    for name, value in (("a", 1.001), ("b", 2.002)):
        first["optimizer"].state[first["model"][name]] = {"momentum_buffer": torch.full((2,), value), "note": name}
    saved(tmp_path, first)
    resumed(tmp_path, second)

    assert len(second["optimizer"].state) == 2
    for name in "ab":
        before, after = (each["optimizer"].state[each["model"][name]] for each in (first, second))
        assert after["note"] == name
        torch.testing.assert_close(after["momentum_buffer"], before["momentum_buffer"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("own_files", "asked", "left"), [(False, False, None), (True, False, ["mine.txt"]), (False, True, ["_state"])]
)
def test_a_resumed_loop_holds_two_checkpoints_on_disk_unless_it_has_asked_for_the_third(
    tmp_path, own_files, asked, left
):
    with Checkpointer(tmp_path) as checkpoints, checkpoints.writing(1) as folder:
        if own_files:
            (folder / "mine.txt").write_text("mine")
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.resume()
        assert not asked or checkpoints.restored == str(folder)
        for step in (2, 3, 4):
            with checkpoints.writing(step):
                assert len([*tmp_path.glob("checkpoint-*/_state")]) == 1 + (asked and step > 2)
        checkpoints.wait()
        assert (os.listdir(checkpoints.restored) if folder.exists() else None) == left


@pytest.mark.parametrize("file", ["checkpoint/_state/rank_0.pt", "manifest.json"])
def test_damage_falls_back_and_is_never_a_fresh_start(tmp_path, caplog, file):
    with Checkpointer(tmp_path) as checkpoints:
        for step in (1, 2, 3):
            torch.manual_seed(step)
            checkpoints.save(step)
    first, second, third = (Path(found.uri) for found in CheckpointStore(tmp_path).list())
    (third / "manifest.json").write_text("{")
    (second / file).unlink()
    assert resumed(tmp_path, {}) == 1
    assert caplog.text.count("DAMAGED") == 2

    (first / "manifest.json").unlink()
    with pytest.raises(DamagedCheckpointError, match="is intact"):
        resumed(tmp_path, {})


def test_a_new_run_starts_from_another_until_it_has_its_own(tmp_path):
    saved(tmp_path / "old", {"count": [7]}, 5)
    assert resumed(tmp_path / "new", state := {"count": []}, tmp_path / "old") == 5
    assert state == {"count": [7]}
    saved(tmp_path / "new", {"count": [8]}, 6)
    assert resumed(tmp_path / "new", state, tmp_path / "old") == 6


def test_of_two_processes_in_one_folder_the_older_stops(tmp_path):
    older = Checkpointer(tmp_path)
    saved(tmp_path, {})
    with pytest.raises(SupersededError):
        older.save(2)
    assert [found.step for found in CheckpointStore(tmp_path).list()] == [1]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: {"model": network()}, "differ in optimizer"),
        (lambda: with_optimizer(network(8)), "another model"),
        (lambda: with_optimizer(network()[:1]), "another model"),
        (lambda: with_optimizer(network(), slice(1, None)), "other groups of weights"),
    ],
)
def test_another_job_is_refused(tmp_path, state, message):
    saved(tmp_path, with_optimizer(network()))
    with pytest.raises(ResumeError, match=message):
        resumed(tmp_path, state())


def with_optimizer(model, part=slice(None)):
    return {"model": model, "optimizer": torch.optim.Adam([*model.parameters()][part])}


@pytest.mark.parametrize("layout", ["ddp", "unknown"])
def test_a_trainers_run_is_refused(tmp_path, layout):
    save(CheckpointStore(tmp_path / "run").remote, tmp_path, layout=layout)
    with pytest.raises(ResumeError, match=f"saved as {layout}"):
        resumed(tmp_path / "run", {})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda at: Checkpointer("s3://bucket/runs"), "local folder"),
        (lambda at: Checkpointer(at, network()), "Pass a dict"),
        (lambda at: Checkpointer(at, {"epoch": 0}), "Put plain values in a dict"),
        (lambda at: Checkpointer(at, {"../model": network()}), "plain name"),
        (lambda at: Checkpointer(at).epochs(2.5), "not a number of epochs"),
        (lambda at: Checkpointer(at).batches(5), "cannot be iterated"),
        (lambda at: Checkpointer(at, save_every=15), "save_every"),
        (lambda at: saved(at, {}, "1"), "not a step"),
        (lambda at: saved(at, {}, -1), "not a step"),
        (lambda at: saved(at, {}, 2, 1), "across epochs"),
        (lambda at: Checkpointer(at).save(1, 0.5), "not a dict"),
        (lambda at: [(each := Checkpointer(at)).close(), each.save(1)], "was closed"),
        (lambda at: [(each := Checkpointer(at)).save(1), each.resume()], "before the first save"),
    ],
)
def test_a_wrong_call_is_named(tmp_path, call, message):
    with pytest.raises(ConfigurationError, match=message):
        call(tmp_path)


def test_metrics_are_stored_as_they_were_at_the_call(tmp_path):
    metrics = {"acc": {"top1": 0.9, "classes": [torch.ones(())]}, "loss": float("nan")}
    with Checkpointer(tmp_path) as checkpoints, checkpoints.writing(1, metrics):
        metrics["acc"]["classes"][0] -= 1
        metrics["acc"]["top1"] = 0
    assert repr(CheckpointStore(tmp_path).latest().metrics) == "{'acc': {'top1': 0.9, 'classes': [1.0]}, 'loss': nan}"


def test_weights_and_the_command_line(tmp_path, capsys):
    state = {"model": network(), "ema": network(8)}
    with (
        Checkpointer(tmp_path / "run", state) as checkpoints,
        checkpoints.writing(3, {"loss": torch.tensor(0.5)}) as at,
    ):
        (at / "config.json").write_text("{}")

    folder = Path(restore(tmp_path / "run", tmp_path / "weights", weights_only=True))
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "ema.safetensors", "model.safetensors"]
    for name, module in state.items():
        torch.testing.assert_close(load_file(folder / f"{name}.safetensors"), dict(module.state_dict()))
    for command in (["ls"], ["show"], ["verify"], ["pull", "--weights-only"]):
        with pytest.raises(SystemExit) as stopped:
            main([command[0], str(tmp_path / "run"), *([str(tmp_path / "pulled"), command[1]] if command[1:] else [])])
        assert stopped.value.code == 0
    assert "loop    latest  loss=0.5" in capsys.readouterr().out
    assert (tmp_path / "pulled/ema.safetensors").exists()


@pytest.mark.slow
def test_the_example_goes_on_from_an_epochs_last_batch(tmp_path, monkeypatch, capsys):
    def example(folder, epochs):
        monkeypatch.setattr(sys, "argv", ["plain_loop.py", f"--output-dir={tmp_path / folder}", f"--epochs={epochs}"])
        runpy.run_path(str(ROOT / "examples/plain_loop.py"), run_name="__main__")
        return Path(restore(tmp_path / folder, tmp_path / "w", weights_only=True, overwrite=True), "model.safetensors")

    expected = example("whole", 3).read_bytes()
    assert [example("resumed", epochs).read_bytes() == expected for epochs in (1, 2, 3, 3)] == [
        False,
        False,
        True,
        True,
    ]
    assert [found.step for found in CheckpointStore(tmp_path / "resumed").list()] == [32, 64, 96]


@pytest.mark.parametrize("has_changed", [False, True])
def test_other_state_gets_a_file_only_if_some_has_changed(tmp_path, has_changed):
    model = torch.nn.Linear(2, 2)
    model.count = 0
    with Checkpointer(tmp_path, {"model": model}) as checkpoints:
        model.count += has_changed
        checkpoints.save(1)
    assert any(tmp_path.rglob("objects_*")) == has_changed
