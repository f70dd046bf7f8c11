"""What a second job under the same name does: with nothing left to train, on other workers, or with other state."""

import pytest
import torch

from harness.jobs.cues import note, rank
from harness.jobs.lightning_recipes import Net, Rows, Steps, build, fit, pl
from harness.jobs.ray_data import RECORDED, ROWS, batches
from ray_ckpt_bridge import BridgeError
from ray_ckpt_bridge.lightning import RayTrainReportCallback, prepare_trainer
from tests.needs import need_programs


def stop_at(step):
    def before_step(done):
        if done == step:
            raise InterruptedError

    return Steps(before_step)


def every_step(**options):
    return RayTrainReportCallback(every_n_train_steps=1, **options)


class NotesItsRows(Net):
    def training_step(self, batch):
        note("rows", batch[0].tolist())
        return super().training_step(batch)


def rows_of(submission):
    return [row for batch in submission.notes("rows") for row in batch]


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


def test_on_fewer_workers_the_epoch_goes_on_from_the_same_row(job):
    def train(stop):
        fit(build("fsdp-sharded", stop_at(stop), every_step(background=False), max_epochs=1), NotesItsRows)

    first = job.fail(lambda: train(stop=1), workers=3, per_node=2)
    second = job.run(lambda: train(stop=None))

    assert len(rows_of(first)) == 24
    assert second.lines("saved by 3 workers and this job has 2") and second.lines("8 rows are trained on again")
    assert len(rows_of(second)) == 32
    assert {*rows_of(first), *rows_of(second)} == {*range(len(Rows()))}


def test_deepspeed_saves_only_between_its_own_steps_and_refuses_other_workers(job):
    """With 5 batches to an epoch and 2 to a step, it holds gradients at the first epoch's end."""
    need_programs("g++")
    settings = {"limit_train_batches": 5, "max_epochs": 3}

    def train(**options):
        note("weights", fit(build("zero2", RayTrainReportCallback(), **settings), **options))

    def work():
        note("expected", fit(build("zero2", **settings)))
        train()

    def elsewhere():
        with pytest.raises(BridgeError, match=r"shards for 2 workers.*num_workers=2"):
            train()

    first = job.run(work)
    saves = job.store.list()
    for found in saves[1:]:
        job.s3.delete(f"{job.prefix}/run/{found.name}/checkpoint.ckpt/latest")
    job.cluster.wipe()

    assert [found.contents.metrics["epoch"] for found in saves] == [1, 1, 2]
    assert job.run(train).weights == first.weights == first.expected
    job.run(elsewhere, workers=1)


@pytest.mark.cluster
def test_an_elastic_job_refuses_deepspeed_at_the_start(job):
    failed = job.fail(
        lambda: fit(build("deepspeed", Steps(), every_step(), max_epochs=1)), workers=(1, 2), max_failures=-1
    )
    assert "this job is elastic" in failed.error
    assert failed.steps == []


@pytest.mark.cluster
def test_ray_data_gives_each_row_once_across_a_resume(job):
    class OnRayData(Net):
        def training_step(self, batch):
            note("rows", [self.global_step, batch["id"].tolist()])
            return self.loss([None, batch["input_ids"][:, :5] / 64])

    def train(stop):
        trainer = build("ddp", stop_at(stop), every_step(background=False), max_epochs=1)
        fit(trainer, OnRayData, data=lambda: batches(4))

    jobs = job.fail(lambda: train(stop=1), **RECORDED), job.run(lambda: train(stop=None), **RECORDED)

    assert sorted(row for each in jobs for _, rows in each.notes("rows") for row in rows) == list(range(ROWS))
    assert jobs[1].steps == [2, 3]
