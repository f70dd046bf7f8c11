"""A preemption notice during an evaluation saves the step before it, and a resume from there is exact."""

from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import EarlyStoppingCallback, TrainerCallback

from harness.jobs.cues import digest
from harness.jobs.lightning_recipes import Net, Rows, pl
from harness.jobs.recipes import build, rows, scored
from ray_ckpt_bridge.lightning import RayTrainReportCallback
from tests.local_runs import Stopped, at, lightning_at, stop


@pytest.fixture(autouse=True)
def every_evaluation_is_long(monkeypatch):
    monkeypatch.setattr("ray_ckpt_bridge.engine.triggers._LONG_EVALUATION", 0)


class Masking:
    """Draws from a generator of its own and from the global one, in training and in evaluation."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(1)

    def __call__(self, batch):
        ids = torch.stack([row["input_ids"] for row in batch])
        masked = (torch.rand(ids.shape, generator=self.generator) < 0.1) | (torch.rand(ids.shape) < 0.1)
        return {"input_ids": ids.masked_fill(masked, 0), "labels": ids}


class Decays(TrainerCallback):
    """Its count of evaluations shapes the weights."""

    evaluations = 0

    def on_evaluate(self, *args, **kwargs):
        self.evaluations += 1

    def on_step_begin(self, args, state, control, model, **kwargs):
        model.transformer.wpe.weight.data *= 1 - self.evaluations / 100


def trainer_of(**changes):
    """Four steps to an epoch, and two batches to an evaluation."""
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9}}
    settings = {"max_steps": 8, "save_steps": 100, "per_device_eval_batch_size": 2, "metric_for_best_model": "loss"}

    def make(**more):
        extras = {"data_collator": Masking(), "callbacks": [Decays()]}
        return build(data=rows(16), extras=extras, **{**settings, **plateau, **changes, **more})

    return make


def evaluations(trainer):
    return [(entry["step"], entry["eval_loss"]) for entry in trainer.state.log_history if "eval_loss" in entry]


BY_STEPS = {"eval_strategy": "steps", "eval_steps": 2}
TRAINERS = {
    "within an epoch": (6, BY_STEPS),
    "at the last step of an epoch": (4, BY_STEPS),
    "after an epoch": (4, {"eval_strategy": "epoch", "train_sampling_strategy": "group_by_length"}),
    "after the last step": (8, BY_STEPS),
}


@pytest.mark.parametrize("case", TRAINERS)
def test_the_trainer_saves_in_time_and_its_resume_evaluates_first(run, tmp_path, case):
    step, settings = TRAINERS[case]
    make = trainer_of(**settings)
    (plain := make(output_dir=str(tmp_path / "plain"))).train()

    def lose_the_node(model):
        assert run.steps == [step]
        raise Stopped

    with pytest.raises(Stopped):
        run.train(make, at("prediction_step", step, lambda _: run.give_notice()), at("evaluate", step, lose_the_node))
    resumed = run.train(make)

    assert (digest(resumed.model), evaluations(resumed)) == (digest(plain.model), evaluations(plain))
    assert run.store.latest().contents.finished
    assert run.store.get(step).metrics["eval_loss"] == dict(evaluations(plain))[step]
    assert not [problem for found in run.store.list() for problem in run.store.verify(found)]


@pytest.mark.parametrize("event", ["prediction_step", "step_end"])
def test_a_trainer_that_outlives_the_notice_trains_as_if_there_had_been_none(run, tmp_path, monkeypatch, event):
    monkeypatch.setattr("ray_ckpt_bridge.engine.triggers._MAX_STRIDE", 1)
    make, saved = trainer_of(**BY_STEPS), []
    (plain := make(output_dir=str(tmp_path / "plain"))).train()

    done = run.train(
        make, at(event, 4, lambda _: run.give_notice()), at("evaluate", 4, lambda _: saved.extend(run.steps))
    )

    assert saved == [4]
    assert (digest(done.model), evaluations(done)) == (digest(plain.model), evaluations(plain))


@pytest.mark.parametrize("scores", [{2: 2.0, 4: 1.0}, {2: 1.0}], ids=["is the best", "stops early"])
def test_the_evaluation_of_a_resume_counts_for_the_best_model_and_for_early_stopping(run, tmp_path, scores):
    def make(**more):
        extras = {"callbacks": [EarlyStoppingCallback(1)]}
        return scored(scores, load_best_model_at_end=True, per_device_eval_batch_size=2, extras=extras, **more)

    (plain := make(output_dir=str(tmp_path / "plain"))).train()
    with pytest.raises(Stopped):
        run.train(make, at("prediction_step", 4, lambda _: run.give_notice()), at("evaluate", 4, stop))

    for _ in range(2):  # the second job finds that the run has ended
        resumed = run.train(make)
        assert (digest(resumed.model), resumed.state.global_step) == (digest(plain.model), plain.state.global_step)
        assert run.store.best().step == plain.state.best_global_step


class ByItsValidation(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9, factor=0.5)
        return [optimizer], [{"scheduler": plateau, "monitor": "val_loss"}]


def fit(run, *callbacks, **settings):
    """Four steps to an epoch, and two batches to a validation."""
    data = {"data": lambda: DataLoader(Rows(16), 4, shuffle=True), "validation": lambda: DataLoader(Rows(8), 4)}
    weights = run.fit(ByItsValidation, *callbacks, **data, **settings)
    return weights, run.trainer.callback_metrics["val_loss"].item(), run.trainer.callback_metrics["loss_epoch"].item()


FITS = {
    "within an epoch": (6, {"val_check_interval": 2, "max_epochs": 3}),
    "after an epoch": (8, {"max_epochs": 4}),
    "after the last epoch": (8, {"max_epochs": 2}),
    "after the last step": (8, {"max_steps": 8}),
}


@pytest.mark.parametrize("case", FITS)
def test_lightning_saves_in_time_and_its_resume_validates_first(run, other, case):
    step, settings = FITS[case]
    ours, notice = (
        partial(RayTrainReportCallback, checkpoint_frequency=99),
        partial(lightning_at, "validation_start", step),
    )
    expected = fit(other, **settings)

    def lose_the_node(model):
        assert run.steps == [step]
        raise Stopped

    with pytest.raises(Stopped):
        fit(
            run,
            ours(),
            notice(lambda _: run.give_notice()),
            lightning_at("validation_end", step, lose_the_node),
            **settings,
        )

    assert fit(run, ours(), **settings) == expected
    assert run.store.latest().contents.finished
    assert fit(other, ours(), notice(lambda _: other.give_notice()), **settings) == expected


def test_weights_that_a_validation_has_swapped_in_are_not_saved_as_the_trained_ones(run, other, caplog):
    def averaging():
        return pl.callbacks.WeightAveraging()

    notice = lightning_at("validation_start", 4, lambda _: run.give_notice())
    ours = partial(RayTrainReportCallback, checkpoint_frequency=99)
    with pytest.raises(Stopped):
        fit(run, averaging(), ours(), notice, lightning_at("train_batch_start", 5, stop), max_epochs=2)

    assert run.steps == [4]
    assert "the save waits for its end" in caplog.text
    assert fit(run, averaging(), ours(), max_epochs=2) == fit(other, averaging(), max_epochs=2)
