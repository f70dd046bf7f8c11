"""Under sharded FSDP, hybrid sharding, tensor parallelism and ZeRO, a node fetches what its own ranks read."""

import re
from functools import partial

import pytest
import torch

from harness.agents import with_agents
from harness.jobs import lightning_recipes, sharded
from harness.jobs.cues import note
from harness.jobs.recipes import build, fsdp, gpt2, zero
from harness.jobs.worker import note_uninterrupted, train, train_alone
from ray_ckpt_bridge import restore


def fetched(proxy):
    return sum(
        request.bytes_out for request in proxy.requests("GET", re.compile(r"/checkpoint(.ckpt)?/|/_state/").search)
    )


def large(steps, rows=500_000, **changes):
    """Most of it is a few tensors of many blocks, as in a real model."""
    model = gpt2()
    model.transformer.wpe = torch.nn.Embedding(rows, 16)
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
    job.submit(lambda: train_alone(build(max_steps=1, **zero(2)))).succeeded(timeout=800)
    job.cluster.wipe()
    done = job.run(lambda: train_alone(build(max_steps=2, **zero(2)), resume_from_checkpoint=restore()))

    assert done.steps == [2]
    assert len(proxy.requests("GET", "zero_pp_rank_1_mp_rank_00_optim_states.pt")) == 1


def in_hybrid(steps):
    from accelerate import ParallelismConfig

    train(large(steps, rows=50_000, parallelism_config=ParallelismConfig(dp_replicate_size=2, dp_shard_size=2)))


def in_lightning(steps):
    trainer = lightning_recipes.build("fsdp-sharded", lightning_recipes.RayTrainReportCallback(), max_steps=3 * steps)
    note(
        "weights",
        lightning_recipes.fit(lightning_recipes.prepare_trainer(trainer), partial(lightning_recipes.Net, 20_000)),
    )


def held(folder):
    """Bytes that are not holes."""
    return sum(len(re.sub(rb"\0{4096,}", b"", path.read_bytes())) for path in folder.rglob("*.distcp"))


@pytest.mark.parametrize(
    ("work", "workers", "share"),
    [
        (in_hybrid, 4, 1 / 2),
        (partial(sharded.loop, replicas=1, shards=2, parts=2), 4, 1 / 4),
        (partial(sharded.loop, replicas=2, shards=1, parts=2), 4, 1 / 2),
        (in_lightning, 2, 1 / 2),
    ],
    ids=["hybrid", "tensor and fsdp", "tensor and replicas", "lightning"],
)
def test_each_node_holds_only_what_its_rank_reads_and_the_store_is_read_once(
    job, proxy, work, workers, share, tmp_path
):
    nodes = range(1, workers + 1)
    job.cluster.start(*nodes)
    job.cluster.wipe(*nodes)
    first = job.run(partial(work, 1), workers=workers)
    saved = job.store.latest()
    whole = held(job.store.download(saved, tmp_path / "whole"))
    job.cluster.wipe(*nodes)
    proxy.log.clear()
    resumed = job.run(lambda: (with_agents(), work(1)), workers=workers)

    assert resumed.lines("Resuming") and resumed.weights == first.weights
    assert 0.95 < fetched(proxy) / saved.size < 1.05
    for node in nodes:
        assert share - 0.05 < held(job.cluster.disk(node)) / whole < share + 0.1
