"""A Trainer on a shard from Ray's own `get_dataset_shard`, with no `DatasetCheckpointConfig`."""

import pytest
import ray.data
import ray.train
import torch.distributed as dist
from ray.train.huggingface.transformers import prepare_trainer as rays
from transformers import Trainer

from harness.jobs.cues import digest, first_time, note, wipe
from harness.jobs.ray_data import ROWS, batches, datasets, tokenized
from harness.jobs.recipes import build
from harness.jobs.worker import crash_at, train
from ray_ckpt_bridge.cluster.ray import shards

pytestmark = pytest.mark.cluster


class Noting(Trainer):
    def training_step(self, model, inputs, *args):
        note("rows", [self.state.global_step + 1, inputs.pop("id").tolist()])
        return super().training_step(model, inputs, *args)


def trainer(seed=None, **changes):
    """Six steps to a pass on two workers."""
    return build(data=batches(4, seed), kind=Noting, gradient_accumulation_steps=1, save_steps=2, **changes)


def test_each_row_comes_once_in_a_pass_across_resumes_at_its_end_and_within_the_next(job):
    def work():
        train(trainer(), crash_at(7, committed=6), crash_at(9, committed=8))

    done = job.run(work, max_failures=2, datasets=datasets)

    by_step = [dict(done.notes("rows", rank)) for rank in (0, 1)]  # a step's last run is the one that counts
    for steps in (range(1, 7), range(7, 13)):
        assert sorted(row for rows in by_step for step in steps for row in rows[step]) == list(range(ROWS))
    assert done.steps == [*range(1, 8), 7, 8, 9, 9, 10, 11, 12]
    assert done.lines("WARNING") == []
    assert len(done.lines("in an order of its own")) == 2


def test_a_fixed_order_resumes_exactly_also_from_a_checkpoint_that_has_only_a_count(job):
    def work():
        if first_time("attempt"):
            (plain := rays(trainer(seed=1, save_strategy="no"))).train()
            note("expected", digest(plain.model))
            dist.barrier()
            wipe()
            shards.save = lambda run, folder: None  # as release bf25e56 saved such a job
        train(trainer(seed=1), crash_at(3, committed=2), crash_at(9, committed=8, recorded=True))

    def in_order():
        return ray.train.DataConfig(execution_options=ray.data.ExecutionOptions(preserve_order=True))

    done = job.run(work, max_failures=2, datasets=lambda: {"train": tokenized()}, dataset_config=in_order)

    assert done.weights == done.expected
    assert done.lines("Step 9 repeated exactly")
    [warning] = done.lines("WARNING")
    assert "skips 2 batches by count" in warning
