"""The Trainer restores an epoch's order only if the sampler derives it from the epoch's number."""

import random

import pytest
import torch
from transformers import Trainer

from harness.jobs.cues import digest, note
from harness.jobs.recipes import build
from harness.jobs.worker import On, train, train_alone
from ray_ckpt_bridge import restore

BY_LENGTH = {"train_sampling_strategy": "group_by_length"}


class Shuffling(torch.utils.data.Sampler):
    def __init__(self, count, source):
        self.count, self.source = count, source

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter((self.source or random).sample(range(self.count), self.count))


def with_sampler(source):
    class Custom(Trainer):
        def _get_train_sampler(self, *args):
            return Shuffling(len(self.train_dataset), source)

    return {"kind": Custom}


ORDERS = {
    "by length": lambda: BY_LENGTH,
    "unseeded": lambda: {"accelerator_config": {"use_seedable_sampler": False}},
    "global": lambda: with_sampler(None),
    "own": lambda: with_sampler(random.Random(0)),
}


@pytest.mark.parametrize("workers", [1, 2])
def test_every_shuffle_comes_back_within_and_between_epochs(job, workers):
    """One worker shuffles from torch's global generator; with two, Accelerate gives the sampler its own."""

    def work():
        for name, order in ORDERS.items():

            def trainer(order=order, **changes):
                sizes = {"per_device_train_batch_size": 8 // workers, "max_steps": 9}
                return build(**sizes, **order(), **changes)

            plain = trainer(save_strategy="no")
            plain.train()
            # Three steps to an epoch. Each call is a new stage of the run, and starts from the one before.
            start = None
            for stop in (1, 4, 6, 7, 9):
                halt = On("step_end", stop, lambda control: setattr(control, "should_training_stop", True))
                resumed = train(trainer(output_dir=f"out/{name}-{stop}"), halt, resume_from_checkpoint=start)
                start = f"out/{name}-{stop}/checkpoint-{stop}"
            note("exact", [name, digest(resumed.model) == digest(plain.model)])

    done = job.run(work, workers=workers, per_node=2)

    assert done.steps == [*range(1, 10)] * len(ORDERS)
    assert dict(done.notes("exact", rank=0)) == dict.fromkeys(ORDERS, True)
    assert done.lines("WARNING") == []


def test_a_shuffle_that_was_not_saved_is_warned_of(job):
    job.run(lambda: train_alone(build(max_steps=8, **BY_LENGTH)))

    def work():
        train_alone(build(max_steps=9, **BY_LENGTH), resume_from_checkpoint=restore())

    assert job.run(work).lines("shuffles from a running random state")
    assert job.run(lambda: train(build(**BY_LENGTH))).lines("shuffles from a running random state")
