"""What changes between two attempts either works, or is named with its consequence."""

import os
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import ray.data
import ray.train
import torch
from transformers import Trainer

from harness.jobs.cues import note, wipe
from harness.jobs.recipes import arguments, build, gpt2, lora, rows, zero
from harness.jobs.worker import crash_at, train
from ray_ckpt_bridge import LocalDiskError, ResumeError
from tests.hf.jobs.attempts import attempt
from tests.needs import need_programs


def test_other_arguments_are_warned_of_on_another_world_size(begun):
    done = begun.run(lambda: train(build(learning_rate=0.5, seed=1)), workers=1)

    assert done.steps == [9, 10, 11, 12]
    assert done.lines("The global batch stays 8 rows")
    assert done.lines("learning_rate 0.01 -> 0.5, seed 42 -> 1")


def test_zero_is_not_downloaded_for_a_conversion_that_has_no_room(job, proxy):
    need_programs("g++")
    job.submit(lambda: train(build(max_steps=2, **zero(2)))).succeeded(timeout=800)

    def work():
        with (
            patch("shutil.disk_usage", return_value=SimpleNamespace(free=size + 100_000)),
            pytest.raises(LocalDiskError) as disk,
        ):
            train(build(max_steps=4, **zero(2)))
        with patch.dict(os.environ, RAY_memory_usage_threshold="0"), pytest.raises(ResumeError) as memory:
            train(build(max_steps=4, **zero(2)))
        note("errors", [str(disk.value), str(memory.value)])

    size = job.store.latest().size
    job.cluster.wipe()
    [[disk, memory]] = job.run(work, workers=1).notes("errors")
    assert "to convert ZeRO's shards" in disk
    assert "num_workers=2" in memory
    assert proxy.requests("GET", "/checkpoint/") == []


@pytest.mark.cluster
def test_another_model_is_an_error(begun):
    failed = begun.fail(lambda: train(build(gpt2(layers=1))), max_failures=-1)
    assert "checkpoint of another model" in failed.error
    assert failed.steps == []


def test_an_adapter_on_another_base_is_an_error_where_zero3_has_split_it(job):
    need_programs("g++")

    def split(is_other):
        import deepspeed

        args, model = arguments(max_steps=1, **zero(3)), gpt2()
        if is_other:
            torch.nn.init.normal_(model.transformer.h[0].mlp.c_fc.weight)
        deepspeed.zero.Init(module=(model := lora(model)), config_dict_or_path={"train_batch_size": 2})
        return Trainer(model, args, train_dataset=rows())

    def work():
        attempt("run", lambda **_: split(is_other=False))
        attempt("run", lambda **_: split(is_other=False))
        note("same base")
        attempt("run", lambda **_: split(is_other=True))

    failed = job.fail(work)
    assert failed.notes("same base") == [True, True]
    assert "base model under the adapter" in failed.error


@pytest.mark.cluster
def test_ranks_that_would_train_apart_are_refused_and_not_retried(job):
    failed = job.fail(lambda: (note("attempt"), train(build(use_cpu=False, ddp_backend="gloo"))), max_failures=-1)
    assert "gradients are never averaged" in failed.error
    assert (failed.steps, failed.notes("attempt", rank=0)) == ([], [True])


def shard(seed):
    """Three steps to a pass."""
    share = [
        {key: value.numpy() for key, value in row.items()} for row in rows(12, ray.train.get_context().get_world_rank())
    ]
    data = ray.data.from_items(share, override_num_blocks=1)
    return data.iter_torch_batches(batch_size=2, local_shuffle_buffer_size=12, local_shuffle_seed=seed, device="cpu")


class Noting(Trainer):
    def training_step(self, model, inputs, *args):
        note("rows", inputs["input_ids"].tolist())
        return super().training_step(model, inputs, *args)


@pytest.mark.cluster
@pytest.mark.parametrize("saved", [4, 6], ids=["in the second pass", "at the end of a pass"])
def test_a_ray_data_shard_in_a_fixed_order_resumes_exactly(job, jobs, saved):
    from ray.train.huggingface.transformers import prepare_trainer as rays

    def trainer():
        return build(data=shard(seed=1), kind=Noting, max_steps=8, save_steps=saved)

    plain = jobs().run(lambda: train(trainer(), prepare=rays))
    done = job.run(lambda: (wipe(), train(trainer(), crash_at(saved, committed=saved))), max_failures=1)

    assert done.notes("rows", rank=1) == plain.notes("rows", rank=1)
    assert done.weights == plain.weights
    assert done.lines("WARNING") == []
