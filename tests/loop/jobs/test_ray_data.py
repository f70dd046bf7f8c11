"""Loops over Ray Data shards, in processes that never import Transformers."""

import os
import sys
from functools import partial

import numpy
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray.data
import ray.train
import torch
import torch.distributed as dist

from harness.jobs.cues import note, rank
from harness.jobs.ray_data import Reader, batches, tokenized
from ray_ckpt_bridge import Checkpointer, ConfigurationError, get_dataset_shard
from ray_ckpt_bridge.cluster.ray import shards
from ray_ckpt_bridge.cluster.ray.rows import shard as shard_module
from ray_ckpt_bridge.cluster.run import current_run
from ray_ckpt_bridge.upstream import ray_data_api
from ray_ckpt_bridge.upstream.patching import patched

pytestmark = pytest.mark.cluster


def loop(stop):
    """Two passes, saved at each step. Its iterable is made, and looked at, before the resume."""
    data, passes = batches(4), [1]
    next(iter(data))
    with Checkpointer("out", {"passes": passes}) as checkpoints:
        step = checkpoints.resume()
        while passes[0] <= 2:
            for batch in data:
                note("rows", [passes[0], batch["id"].tolist()])
                checkpoints.save(step := step + 1)
                if step == stop:
                    return
            passes[0] += 1
    note("transformers", "transformers" in sys.modules)


def test_each_row_comes_once_after_a_fallback_to_an_earlier_pass_on_more_workers(job):
    """Three workers do not divide the 50 rows, but they divide the 18 that are left."""
    data = {"datasets": lambda: {"train": tokenized(50).randomize_block_order()}}
    first = job.run(lambda: loop(stop=8), **data)
    for step in (5, 6, 7, 8):
        job.s3.delete(job.key(step, "checkpoint/_state/rank_0.pt"))
    job.cluster.wipe()
    second = job.run(lambda: loop(stop=None), workers=3, per_node=2, **data)

    kept = [row for each in (0, 1) for _, rows in first.notes("rows", each)[:4] for row in rows]
    rest, whole = ([row for at, rows in second.notes("rows") if at == number for row in rows] for number in (1, 2))
    assert second.lines("Resuming from step 4")
    assert sorted(kept + rest) == list(range(50))
    assert len(set(whole)) == len(whole) == 48
    assert first.lines("WARNING") == []
    assert second.lines("The shard") == []
    assert second.notes("transformers") == [False] * 3


def test_batches_and_a_named_iterable_give_each_row_once_in_each_epoch(job):
    def train(is_named, stop, **start):
        state = {"data": batches(4)} if is_named else {}
        with Checkpointer("out", state) as checkpoints:
            step = checkpoints.resume(**start)
            for epoch in checkpoints.epochs(2):
                for batch in state.get("data") or checkpoints.batches(batches(4)):
                    note(f"rows {is_named} {epoch}", batch["id"].tolist())
                    if (step := step + 1) == stop:
                        return checkpoints.save(step)

    def work():
        for is_named in (False, True):
            for stop in (2, 6, None):  # the second is an epoch's last batch
                train(is_named, stop, start=os.environ["JOB_RUN"] if stop != 2 else None)

    done = job.run(work, datasets=lambda: {"train": tokenized().randomize_block_order()})

    for name in ("False 0", "False 1", "True 0", "True 1"):
        assert sorted(row for rows in done.notes(f"rows {name}") for row in rows) == list(range(48)), name


# Many cases in one job, which resumes without restarts. A pass is six batches on two workers.

DISTINCT, REPEATED = list(range(48)), sorted(number % 10 for number in range(48))


def noisy(batch):
    return {**batch, "noise": numpy.random.default_rng().random(len(batch["id"]))}


def many_datasets(file):
    def frame(ids):
        return pandas.DataFrame({"id": ids, "text": [f"row {number}" for number in ids]})

    def images(batch):
        return {**batch, "image": batch["id"][:, None, None] * numpy.ones((1, 2, 3))}

    repeated = ray.data.from_items([{"id": number} for number in REPEATED], override_num_blocks=3)
    return {
        "train": ray.data.from_pandas([frame(DISTINCT[:5]), frame(DISTINCT[5:40]), frame(DISTINCT[40:])]).materialize(),
        "repeated": repeated.map_batches(images).random_shuffle(),
        "ordered": tokenized().randomize_block_order(seed=ray.data.RandomSeedConfig(1)),
        "unsplit": tokenized(),
        "noisy": ray.data.read_parquet(file).map_batches(noisy),
        "ids": tokenized().map_batches(noisy),
        "odd": tokenized(49),
        "generated": ray.data.read_parquet(file).map_batches(noisy),
    }


def many_settings():
    ids = ray.train.DatasetCheckpointConfig
    return ray.train.DataConfig(
        datasets_to_split=["train", "repeated", "ordered", "noisy", "ids", "odd", "generated"],
        execution_options={"ordered": ray.data.ExecutionOptions(preserve_order=True)},
        dataset_checkpoint_configs={
            "ids": ids("id"),
            "odd": ids("id"),
            "generated": ids("row", generate_id_column=True),
        },
    )


def shuffled(name, **options):
    shard = ray.train.get_dataset_shard(name)
    return shard.iter_batches(**{"batch_size": 4, "local_shuffle_buffer_size": 12, **options})


def reader(name, **options):
    return Reader(partial(shuffled, name, **options))


def resumes_twice():
    def collate(batch):
        return {"id": torch.tensor(batch["id"]), "noise": torch.rand(1)}

    shard = ray.train.get_dataset_shard("repeated")
    data = Reader(partial(shard.iter_torch_batches, batch_size=4, prefetch_batches=3, collate_fn=collate))
    rows = data.until_a_resume(2)
    data.save()  # before any batch has been read
    data.resume()
    note("twice", rows + data.until_a_resume(1) + data.rest())


def at_the_ends_of_a_pass():
    data = reader("train", batch_format="pandas")
    note("last batch", data.until_a_resume(6))
    note("after the last batch", data.rest())
    data.save()
    data.resume()
    rows = data.rest()
    note("between passes", rows)
    data.shard.untrained = 2
    data.save()
    data.resume()
    note("an evaluation", [row for batch in shuffled("train") for row in batch["id"].tolist()])
    note("untrained", rows[:-8] + data.rest())
    data.until_a_resume(2)
    data.shard.forget_pass()
    note("forgotten", data.rest())


def in_a_fixed_order():
    data, iterator = reader("ordered", local_shuffle_seed=1), ray.train.get_dataset_shard("ordered")
    plain = [[row for batch in shuffled("ordered", local_shuffle_seed=1) for row in batch["id"].tolist()] for _ in "12"]
    if rank() == 0:
        ray_data_api.set_pass_number(iterator, 0)
    note("ordered", [plain, [data.rest(), data.until_a_resume(3) + data.rest()]])
    note("another seed", data.until_a_resume(3) + reader("ordered", local_shuffle_seed=1 + rank()).rest())


def of_other_kinds():
    for name in ("unsplit", "noisy", "ids", "generated"):
        note(name, (data := reader(name)).until_a_resume(2) + data.rest())
    data = Reader(ray.train.get_dataset_shard("train").iter_rows)
    note("by row", data.until_a_resume(7) + data.rest())
    with patched(shard_module, MAX_ROWS=8):
        note("too many", (data := reader("train")).until_a_resume(5) + data.rest())
    samples = ray_data_api.sample_twice(ray.train.get_dataset_shard("noisy"), 10) if rank() == 0 else []
    note("samples", [sum(map(len, blocks)) for blocks in samples])


def from_stored_ids():
    """As release bf25e56 stored them. There are no rows 100 to 102, and Ray would drop one of the 49."""
    data = reader("odd")
    data.begin()
    data.save()
    (data.folder / f"_state/rows/odd/{rank()}.digests").unlink()
    table = pa.table({"id": [[0, 1, 10, 100], [11, 12, 101, 102]][rank()]})
    with pa.ipc.new_file(str(data.folder / f"_state/rows/odd/3-{rank()}.arrow"), table.schema) as file:
        file.write(table)
    data.resume()
    note("stored ids", data.rest())
    shards.load(data.run, data.folder / "with no rows")
    note("no record", data.rest())


def read_directly():
    run, data = current_run(), reader("train")
    run.end_stage()
    shards.load(run, None)
    iterable = get_dataset_shard("unsplit").iter_batches(batch_size=4, local_shuffle_buffer_size=12)
    data.begin()
    rows = next(held := iter(iterable))["id"].tolist()
    data.save()
    data.resume()
    with pytest.raises(ConfigurationError, match="began before the resume"):
        next(held)
    note("named", rows + [row for batch in iterable for row in batch["id"].tolist()])

    shards.load(run, data.folder)
    next(iter(iterable))
    next(iter(iterable))

    shards.load(run, data.folder)
    wrapper = (batch for _ in "1" for batch in iterable)
    assert shards.follow(run, wrapper) is None
    note("wrapped", [row for batch in wrapper for row in batch["id"].tolist()])


def begun_too_early():
    with Checkpointer("out") as checkpoints:
        early = iter(shuffled("train"))
        checkpoints.resume()
        next(early)
        checkpoints.save(1)
        early.close()
    dist.barrier()


def test_many_datasets_and_places(job):
    file = job.folder / "rows.parquet"
    pq.write_table(pa.table({"id": DISTINCT}), file, row_group_size=12)

    def work():
        cases = begun_too_early, resumes_twice, at_the_ends_of_a_pass, in_a_fixed_order, of_other_kinds
        for case in (*cases, from_stored_ids, read_directly):
            case()

    done = job.run(work, datasets=partial(many_datasets, str(file)), dataset_config=many_settings)

    def rows(case):
        first, second = done.notes(case)
        assert len(first) == len(second), case
        return sorted(first + second)

    assert rows("twice") == REPEATED
    for case in ("last batch", "between passes", "an evaluation", "untrained", "forgotten", "another seed"):
        assert rows(case) == DISTINCT, case
    assert rows("after the last batch") == []
    assert rows("ids") == rows("generated") == rows("by row") == DISTINCT
    assert rows("stored ids") == sorted({*range(49)} - {0, 1, 10, 11, 12})
    for case in ("unsplit", "named", "wrapped"):
        assert [*map(sorted, done.notes(case))] == [DISTINCT] * 2, case
    plain, resumed = zip(*done.notes("ordered"), strict=True)
    assert resumed == plain
    assert any(first != second for first, second in plain)
    assert len(rows("noisy")) == len(rows("too many")) == len(rows("no record")) == 48
    assert done.notes("samples", rank=0) == [[10, 10]]
    expected = [
        "'train' is in a pass that began before the resume",
        "as after a random transform. You can",
        "records at most 8 rows",
        "3 rows that the shard 'odd' had given before the resume did not come again",
        "no record of the rows that the shard 'odd' had given",
        "left after one batch",
        "inside or beside another stream",
    ]
    warnings = done.lines("WARNING")
    assert len(warnings) == len(expected)
    assert all(text in line for text, line in zip(expected, warnings, strict=True))
