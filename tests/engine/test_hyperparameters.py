"""A changed learning rate, weight decay or beta applies from the resumed step, on the same schedule."""

from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as schedules

from harness.jobs.cues import digest
from harness.jobs.lightning_recipes import Net
from harness.jobs.recipes import build
from ray_ckpt_bridge import Checkpointer, restore
from ray_ckpt_bridge.lightning import RayTrainReportCallback
from tests.local_runs import Stopped, at, lightning_at, stop

SCHEDULES = {
    "none": lambda optimizer, rate: schedules.ConstantLR(optimizer, 1.0),
    "lambda": lambda optimizer, rate: schedules.LambdaLR(optimizer, lambda step: step / 12),
    "exponential": lambda optimizer, rate: schedules.ExponentialLR(optimizer, 0.9),
    "cosine": lambda optimizer, rate: schedules.CosineAnnealingLR(optimizer, 12, eta_min=1e-4),
    "cosine to a tenth": lambda optimizer, rate: schedules.CosineAnnealingLR(optimizer, 12, eta_min=rate / 10),
    "restarts": lambda optimizer, rate: schedules.CosineAnnealingWarmRestarts(optimizer, 5, eta_min=1e-4),
    "one cycle": lambda optimizer, rate: schedules.OneCycleLR(optimizer, rate, 13),
    "warm-up": lambda optimizer, rate: schedules.SequentialLR(
        optimizer, [schedules.LinearLR(optimizer, total_iters=6), schedules.ExponentialLR(optimizer, 0.5)], [6]
    ),
}


def settings_seen(folder, schedule, until, lr, **settings):
    weights = torch.nn.ParameterList([torch.ones(1), torch.ones(1)])
    optimizer = torch.optim.AdamW([{"params": weights[:1]}, {"params": weights[1:], "weight_decay": 0}], lr, **settings)
    state, seen = {"weights": weights, "optimizer": optimizer, "schedule": SCHEDULES[schedule](optimizer, lr)}, []
    with Checkpointer(folder, state) as checkpoints:
        for _ in range(checkpoints.resume(), until):
            seen += [
                value for each in optimizer.param_groups for value in (each["lr"], each["weight_decay"], *each["betas"])
            ]
            optimizer.step()
            state["schedule"].step()
        checkpoints.save(until)
    return seen


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_loop_goes_on_as_if_it_had_always_had_the_new_settings(run, other, caplog, schedule):
    new = {"lr": 0.001, "weight_decay": 0.2, "betas": (0.8, 0.9)}
    before = settings_seen(run.folder, schedule, 4, lr=0.01)

    after = settings_seen(run.folder, schedule, 8, **new) + settings_seen(run.folder, schedule, 12, **new)

    assert after == pytest.approx(settings_seen(other.folder, schedule, 12, **new)[len(before) :])
    assert caplog.text.count("weight_decay 0.01 -> 0.2") == 1


def test_a_rate_that_training_has_moved_is_no_change(run, caplog):
    def rate_after_a_resume(rate, factor):
        optimizer = torch.optim.SGD([torch.ones(1)], torch.tensor(rate, dtype=torch.float64))
        with Checkpointer(run.folder, {"optimizer": optimizer}) as checkpoints:
            step, found = checkpoints.resume(), float(optimizer.param_groups[0]["lr"])
            optimizer.param_groups[0]["lr"] *= factor
            checkpoints.save(step + 1)
        return found

    assert [rate_after_a_resume(1.0, 0.5), rate_after_a_resume(1.0, 0.5)] == [1, 0.5]
    assert "new settings" not in caplog.text
    assert rate_after_a_resume(4.0, 1) == 1


NEW = {"learning_rate": 0.001, "weight_decay": 0.1, "adam_beta2": 0.9}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """A plain Trainer whose optimizer is given the new settings after its second step."""
    trainer = build(output_dir=str(tmp_path_factory.mktemp("plain")), max_steps=6, save_strategy="no")

    def change(model):
        trainer.lr_scheduler.base_lrs = [0.001, 0.001]
        for group, decay in zip(trainer.optimizer.param_groups, (0.1, 0), strict=True):
            group.update(lr=0.001 * (4 / 6), weight_decay=decay, betas=(0.9, 0.9))

    trainer.add_callback(at("step_begin", 2, change))
    trainer.train()
    return digest(trainer.model)


@pytest.mark.parametrize(("first", "then"), [(True, True), (False, True), (True, False)], ids=str)
@pytest.mark.parametrize("is_new_run", [False, True])
def test_the_trainer_applies_them_once_with_or_without_prepare_trainer(run, other, expected, first, then, is_new_run):
    make, later = partial(build, max_steps=6, save_steps=2), other if is_new_run else run
    with pytest.raises(Stopped):
        run.train(make, at("step_begin", 3, stop), prepared=first)
    with pytest.raises(Stopped):
        start = partial(restore, run.folder, run.disk / "start") if is_new_run or not then else None
        later.train(partial(make, **NEW), at("step_begin", 4, stop), prepared=then, resume_from_checkpoint=start)

    done = later.train(partial(make, **NEW), prepared=then, resume_from_checkpoint=None if then else restore)

    assert digest(done.model) == expected


def test_lightning_applies_them_and_does_not_take_that_for_a_divergence(run, caplog):
    def module(rate):
        class Tuned(Net):
            def configure_optimizers(self):
                optimizer = torch.optim.AdamW(self.parameters(), lr=rate)
                return [optimizer], [{"scheduler": schedules.ExponentialLR(optimizer, 0.5), "interval": "step"}]

        return Tuned

    rates = []
    note = lightning_at("train_batch_start", None, lambda net: rates.append(net.optimizers().param_groups[0]["lr"]))
    ours = partial(RayTrainReportCallback, every_n_train_steps=2, on_divergence="raise", background=False)
    with pytest.raises(Stopped):
        run.fit(module(1.0), ours(), lightning_at("train_batch_start", 3, stop), max_steps=4)
    run.fit(module(0.5), ours(), note, max_steps=4)

    assert rates == [0.125, 0.0625]
    assert "lr 1.0 -> 0.5" in caplog.text
