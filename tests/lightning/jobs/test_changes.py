"""What a second job under the same name does: with nothing left to train, on other workers, or with other state."""

import pytest
import torch

from harness.jobs.cues import note, rank
from harness.jobs.lightning_recipes import Net, Steps, build, fit, pl
from harness.jobs.ray_data import ROWS, batches, datasets
from ray_ckpt_bridge.lightning import RayTrainReportCallback, prepare_trainer


def stop_at(step):
    def before_step(done):
        if done == step:
            raise InterruptedError

    return Steps(before_step)


def every_step(**options):
    return RayTrainReportCallback(every_n_train_steps=1, **options)


def test_a_finished_run_takes_no_step_and_state_that_is_not_saved_is_found(job):
    """Each `fit()` of a function has its own checkpoints."""

    class Noisy(Net):
        def loss(self, batch):
            return super().loss(batch) * (1 + torch.rand((), generator=self.noise))

        def on_train_end(self):
            note("ended", self.global_step)

    def train(callback, named, **settings):
        Noisy.noise = torch.Generator().manual_seed(rank())
        trainer = build("ddp", every_step(), callback, **settings)
        note("weights", fit(prepare_trainer(trainer, state={"noise": Noisy.noise} if named else None), Noisy))

    def work():
        train(Steps(), True, max_steps=2)
        train(pl.callbacks.EarlyStopping("val_loss", min_delta=99, patience=1), True, max_epochs=9)
        train(pl.Callback(), False, max_epochs=1)

    first = job.run(work)
    for found in job.store.list()[-2:]:
        job.s3.delete(f"{job.prefix}/run/{found.name}/checkpoint.ckpt")
    job.cluster.wipe()
    second = job.run(work)

    assert first.notes("ended", rank=0) == second.notes("ended", rank=0) == [2, 6, 3]
    assert second.notes("weights", rank=0)[:2] == first.notes("weights", rank=0)[:2]
    assert second.steps == []
    assert second.lines("has reached its end at step 2") and second.lines("was stopped early at step 6")
    assert len(second.lines("DAMAGED")) == 2
    assert second.lines("diverged from the first at step 2")


def test_deepspeed_saves_only_between_its_own_steps(job):
    """With 5 batches to an epoch and 2 to a step, it holds gradients at the first epoch's end."""
    settings = {"limit_train_batches": 5, "max_epochs": 3}

    def train(**options):
        note("weights", fit(build("zero2", RayTrainReportCallback(), **settings), **options))

    def work():
        note("expected", fit(build("zero2", **settings)))
        train()

    first = job.run(work)
    saves = job.store.list()
    for found in saves[1:]:
        job.s3.delete(f"{job.prefix}/run/{found.name}/checkpoint.ckpt/latest")
    job.cluster.wipe()

    assert [found.contents.metrics["epoch"] for found in saves] == [1, 1, 2]
    assert job.run(train).weights == first.weights == first.expected


@pytest.mark.cluster
def test_ray_data_gives_each_row_once_across_a_resume_on_fewer_workers(job):
    class OnRayData(Net):
        def training_step(self, batch):
            note("rows", [self.global_step, batch["id"].tolist()])
            return self.loss([None, batch["input_ids"][:, :5] / 64])

    def train(stop):
        trainer = build("ddp", stop_at(stop), every_step(background=False), max_epochs=1)
        fit(trainer, OnRayData, data=lambda: batches(4))

    jobs = (
        job.fail(lambda: train(stop=1), datasets=datasets),
        job.run(lambda: train(stop=None), workers=1, datasets=datasets),
    )

    assert sorted(row for each in jobs for _, rows in each.notes("rows") for row in rows) == list(range(ROWS))
    assert jobs[1].steps == [2, 3]
