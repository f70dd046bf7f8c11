"""A Ray dataset whose order no seed fixes, and a reader that resumes a shard without a restart."""

import os
from itertools import count, islice
from pathlib import Path

import numpy
import ray.data
import ray.train
import torch
import torch.distributed as dist

from ray_ckpt_bridge.cluster.ray import shards
from ray_ckpt_bridge.cluster.run import current_run

ROWS = 48
_saves = count()


def tokenized(rows=ROWS):
    """In memory, in four blocks."""
    tokens = [numpy.random.default_rng(number).integers(3, 64, 8) for number in range(rows)]
    items = [{"id": number, "input_ids": each, "labels": each} for number, each in enumerate(tokens)]
    return ray.data.from_items(items, override_num_blocks=4)


def datasets():
    return {"train": tokenized().randomize_block_order()}


def dataset_config():
    return ray.train.DataConfig(dataset_checkpoint_configs={"train": ray.train.DatasetCheckpointConfig("id")})


RECORDED = {"datasets": datasets, "dataset_config": dataset_config}


def batches(size, seed=None):
    shard = ray.train.get_dataset_shard("train")
    return shard.iter_torch_batches(batch_size=size, local_shuffle_buffer_size=ROWS, local_shuffle_seed=seed)


class Reader:
    """Does what an adapter does, with a new iterable from `make` for each pass. Its methods return the rows' IDs."""

    def __init__(self, make):
        self._make, self.run = make, current_run()

    def begin(self):
        self.shard = shards.follow(self.run, iterable := self._make())
        self._pass = iter(iterable)

    def take(self, batches=None):
        """The ranks meet at each batch, as under DDP."""
        rows = []
        for batch in islice(self._pass, batches):
            rows += numpy.atleast_1d(batch["id"]).tolist()
            if dist.is_initialized():
                dist.all_reduce(torch.zeros(1))
        return rows

    def save(self):
        self.folder = Path(os.environ["JOB_FOLDER"], f"save-{next(_saves)}")
        shards.save(self.run, self.folder)

    def resume(self):
        self._pass.close()
        if dist.is_initialized():
            dist.barrier()
        shards.load(self.run, self.folder)

    def until_a_resume(self, batches):
        self.begin()
        rows = self.take(batches)
        self.save()
        self.take(1)  # lost with the crash
        self.resume()
        return rows

    def rest(self):
        self.begin()
        return self.take()
