"""A Trainer on a Ray Data shard whose order no seed fixes."""

import pytest
import ray.data
import ray.train
from transformers import Trainer

from harness.jobs.cues import note
from harness.jobs.ray_data import RECORDED, ROWS, batches, datasets
from harness.jobs.recipes import build
from harness.jobs.worker import crash_at, train
from ray_ckpt_bridge import get_dataset_shard

pytestmark = pytest.mark.cluster


class Noting(Trainer):
    def training_step(self, model, inputs, *args):
        note("rows", [self.state.global_step + 1, inputs.pop("id").tolist()])
        return super().training_step(model, inputs, *args)


def trainer(source=get_dataset_shard, **changes):
    """Six steps to a pass on two workers."""
    return build(data=batches(4, source), kind=Noting, gradient_accumulation_steps=1, save_steps=2, **changes)


def test_each_row_comes_once_in_a_pass_across_resumes_at_its_end_and_within_the_next(job):
    def work():
        train(trainer(), crash_at(7, committed=6), crash_at(9, committed=8))

    done = job.run(work, max_failures=2, **RECORDED)

    by_step = [dict(done.notes("rows", rank)) for rank in (0, 1)]  # a step's last run is the one that counts
    for steps in (range(1, 7), range(7, 13)):
        assert sorted(row for rows in by_step for step in steps for row in rows[step]) == list(range(ROWS))
    assert done.steps == [*range(1, 8), 7, 8, 9, 9, 10, 11, 12]
    assert done.lines("WARNING") == []
    assert len(done.lines("in an order of its own")) == 2


@pytest.mark.parametrize("recorded", [False, True], ids=["no config", "the shard is Ray's"])
def test_rows_that_are_not_recorded_are_warned_of_at_the_start(job, recorded):
    def work():
        train(trainer(ray.train.get_dataset_shard if recorded else get_dataset_shard, max_steps=1))

    done = job.run(work, workers=1, **(RECORDED if recorded else {"datasets": datasets}))

    [warning] = done.lines("WARNING")
    assert "some twice and on others never" in warning
    assert "DatasetCheckpointConfig" in warning
    assert "ray_ckpt_bridge.get_dataset_shard" in warning


def test_a_shard_that_was_read_before_the_resume_is_refused_in_the_first_attempt(job):
    def work():
        get_dataset_shard("train").schema()
        train(trainer())

    failed = job.fail(work, workers=1, **RECORDED)

    assert "was read before the resume" in failed.error
    assert failed.steps == []


def test_rows_that_ray_could_not_leave_out_are_refused_in_the_first_attempt(job):
    in_memory = {**RECORDED, "datasets": lambda: {"train": ray.data.from_items([{"id": 0}])}}
    assert "held in memory" in job.fail(lambda: train(trainer()), workers=1, **in_memory).error
