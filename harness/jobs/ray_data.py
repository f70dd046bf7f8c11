"""A Ray dataset whose order no seed fixes, and the settings under which Ray records its rows."""

import numpy
import ray.data
import ray.train

from ray_ckpt_bridge import get_dataset_shard

ROWS = 48


def datasets():
    def tokenize(row):
        tokens = numpy.random.default_rng(row["id"]).integers(3, 64, 8)
        return {**row, "input_ids": tokens, "labels": tokens}

    return {"train": ray.data.range(ROWS, override_num_blocks=4).randomize_block_order().map(tokenize)}


def dataset_config():
    return ray.train.DataConfig(dataset_checkpoint_configs={"train": ray.train.DatasetCheckpointConfig("id")})


RECORDED = {"datasets": datasets, "dataset_config": dataset_config}


def batches(size, source=get_dataset_shard):
    return source("train").iter_torch_batches(batch_size=size, local_shuffle_buffer_size=ROWS)
