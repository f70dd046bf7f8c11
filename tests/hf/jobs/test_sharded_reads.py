"""Under sharded FSDP and ZeRO, a node fetches what its own ranks read."""

import torch

from harness.jobs.recipes import build, fsdp, gpt2, zero
from harness.jobs.worker import note_uninterrupted, train, train_alone
from ray_ckpt_bridge import restore
from tests.needs import need_programs


def fetched(proxy):
    return sum(request.bytes_out for request in proxy.requests("GET", "/checkpoint/"))


def large(steps, **changes):
    """Most of it is a few tensors of many blocks, as in a real model."""
    model = gpt2()
    model.transformer.wpe = torch.nn.Embedding(500_000, 16)
    return build(model, max_steps=steps, lr_scheduler_type="constant", **fsdp(2, "SHARDED_STATE_DICT"), **changes)


def test_sharded_fsdp_fetches_each_shard_about_once_and_on_another_size_too(job, proxy):
    first = job.run(lambda: (note_uninterrupted(lambda: large(3, save_strategy="no")), train(large(1))))
    size = job.store.latest().size

    def resumed(work, **settings):
        job.cluster.wipe()
        proxy.log.clear()
        return job.run(work, **settings), fetched(proxy) / size

    # Three ranks on two disks each read parts of both saved shards, or of one.
    resharded, _ = resumed(lambda: train(large(1)), workers=3, per_node=2)
    prepared, by_engine = resumed(lambda: train(large(2)))
    alone, by_restore = resumed(lambda: train_alone(large(3), resume_from_checkpoint=restore()))

    assert resharded.weights == first.weights
    assert (prepared.steps, alone.steps, alone.weights) == ([2], [3], first.expected)
    assert 1 <= by_engine < 1.5
    assert 1 <= by_restore < 1.5


def test_restore_under_zero_fetches_each_shard_once(job, proxy):
    need_programs("g++")
    job.submit(lambda: train_alone(build(max_steps=1, **zero(2)))).succeeded(timeout=800)
    job.cluster.wipe()
    done = job.run(lambda: train_alone(build(max_steps=2, **zero(2)), resume_from_checkpoint=restore()))

    assert done.steps == [2]
    assert len(proxy.requests("GET", "zero_pp_rank_1_mp_rank_00_optim_states.pt")) == 1
