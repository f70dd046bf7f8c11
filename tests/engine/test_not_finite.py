"""A save whose trained weights have stopped being finite is never committed."""

import math
from functools import partial

import pytest
import torch

from harness.jobs.lightning_recipes import Net
from harness.jobs.loops import network
from harness.jobs.recipes import build, gpt2, lora
from ray_ckpt_bridge import Checkpointer, DamagedCheckpointError, NotFiniteError, ResumeError, restore
from ray_ckpt_bridge.lightning import RayTrainReportCallback
from ray_ckpt_bridge.state import finite
from tests.local_runs import at, lightning_at, spoil, unchecked
from tests.release import stored_runs
from tests.store.saving import write_tree


def save_twice(folder, state, between, **options):
    with Checkpointer(folder, state, **options) as checkpoints:
        checkpoints.resume()
        checkpoints.save(1)
        between()
        checkpoints.save(2)


@pytest.mark.parametrize("staged", [True, False])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_loop_keeps_its_last_finite_checkpoint(run, staged, value, dtype):
    model = network().to(dtype)
    with pytest.raises(NotFiniteError, match=r"Step 2 was not committed: 3\.weight"):
        save_twice(run.folder, {"model": model}, partial(spoil, model, value), staged=staged)

    assert run.steps == [1]
    assert not (run.folder / "checkpoint-2").exists()
    with Checkpointer(run.folder, {"model": model}) as checkpoints:
        assert checkpoints.resume() == 1


def test_what_counts_is_the_weights_of_the_save_and_not_those_of_a_later_step(run):
    with Checkpointer(run.folder, {"model": (model := network())}) as checkpoints:
        checkpoints.save(1)
        spoil(model)
    assert run.steps == [1]


@pytest.mark.parametrize("kind", ["outside any module", "nested", "switched off", "a mask that turns into NaN"])
def test_every_trained_weight_counts(run, kind):
    model, scale = network(), torch.ones(1, requires_grad=True)
    if kind.startswith("a mask"):
        spoil(model, -math.inf)
    state = {"model": model, "optimizer": torch.optim.SGD([*model.parameters(), scale], lr=0.1)}

    def between():
        scale.data.fill_(math.nan) if kind == "outside any module" else spoil(model)
        model.requires_grad_(kind != "switched off")

    with pytest.raises(NotFiniteError):
        save_twice(run.folder, {"parts": {"actor": [model]}} if kind == "nested" else state, between)


def test_masks_buffers_frozen_weights_and_large_values_are_no_fault(run):
    model = network().half()
    model[0].weight.data[0] = -math.inf
    model[0].bias.requires_grad_(False)

    def between():
        model[1].running_var.fill_(math.inf)
        model[0].bias.data.fill_(math.nan)
        model[3].weight.data.fill_(60_000)  # their sum is beyond fp16
        model.register_parameter("later", torch.nn.Parameter(torch.tensor([-math.inf])))

    save_twice(run.folder, {"model": model}, between)
    assert run.steps == [1, 2]


def test_a_staged_weight_in_host_memory_is_not_read_while_training_waits(run, monkeypatch):
    read, counts = [], finite.counts
    monkeypatch.setattr(finite, "counts", lambda weights: read.extend(weights.values()) or counts(weights))
    with Checkpointer(run.folder, {"model": (model := network())}) as checkpoints:
        read.clear()
        checkpoints.save(1)

    assert len(read) == len([*model.parameters()])
    assert {each.data_ptr() for each in read}.isdisjoint(each.data_ptr() for each in model.parameters())


@pytest.mark.parametrize(("prepared", "model"), [(True, gpt2), (True, lora), (False, gpt2)])
def test_the_trainer_keeps_its_last_finite_checkpoint(run, prepared, model):
    with pytest.raises(NotFiniteError, match="Step 4 was not committed"):
        run.train(partial(build, model(), save_steps=2, max_steps=6), at("step_end", 3, spoil), prepared=prepared)
    assert run.steps == [2]


@pytest.mark.parametrize("prepared", [True, False])
def test_a_refused_save_takes_no_file_of_the_users_with_it(run, prepared):
    def make(output_dir):
        write_tree(run.disk, {"checkpoint-4/mine.gguf": b"mine"})
        return build(output_dir=output_dir, save_steps=2, max_steps=6)

    with pytest.raises(NotFiniteError):
        run.train(make, at("step_end", 3, spoil), prepared=prepared)
    assert not (run.disk / "checkpoint-4").exists()
    assert [path.read_bytes() for path in run.disk.rglob("mine.gguf")] == [b"mine"]


@pytest.mark.parametrize("prepared", [True, False])
def test_a_plain_folder_with_such_weights_is_not_trained_on(run, tmp_path, prepared):
    build(output_dir=str(tmp_path / "plain"), max_steps=2, extras={"callbacks": [at("step_end", 2, spoil)]}).train()
    with pytest.raises(ResumeError, match="not finite"):
        run.train(build, prepared=prepared, resume_from_checkpoint=str(tmp_path / "plain/checkpoint-2"))


@pytest.mark.parametrize("name", ["nan-trainer", "nan-loop"])
def test_a_stored_run_whose_newest_checkpoints_are_not_finite_resumes_from_the_last_that_is(tmp_path, caplog, name):
    folder = stored_runs.copy_to_folder(name, tmp_path)
    restore(folder, tmp_path / "newest")
    assert "Restored step 8" in caplog.text
    assert restore(folder, tmp_path / "asked for", step=16)

    steps, weights = stored_runs.resume_in_process(folder)

    assert steps == list(range(9, 21))
    stored_runs.assert_uninterrupted(weights, name)


@pytest.mark.parametrize(("value", "step"), [(math.nan, 1), (math.inf, 1), (0, 2)])
def test_masks_and_buffers_of_a_checkpoint_that_was_never_checked_are_no_fault(run, value, step):
    def masked():
        model = network()
        model[0].weight.data[0] = -math.inf
        return model

    def between():
        model[1].running_var.fill_(math.nan)
        spoil(model, value)

    with unchecked():
        save_twice(run.folder, {"model": (model := masked())}, between)
    with Checkpointer(run.folder, {"model": masked()}) as checkpoints:
        assert checkpoints.resume() == step


def test_a_run_with_no_finite_checkpoint_is_neither_trained_on_nor_started_over(run):
    with unchecked(), Checkpointer(run.folder, {"model": (model := network())}) as checkpoints:
        spoil(model)
        checkpoints.save(1)
    with pytest.raises(DamagedCheckpointError, match="is not finite"):
        Checkpointer(run.folder, {"model": network()}).resume()


def test_lightning_keeps_its_last_finite_checkpoint(run):
    with pytest.raises(NotFiniteError, match="Step 4 was not committed"):
        run.fit(
            Net, RayTrainReportCallback(every_n_train_steps=2), lightning_at("train_batch_end", 3, spoil), max_steps=9
        )
    assert run.steps == [2]
