"""What only Ray shows: its retries, its retention, its `Result`, and ranks that come at different times."""

import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from harness.jobs.cues import first_time, note, rank
from harness.jobs.loops import fsdp1, fsdp2, network
from ray_ckpt_bridge import Checkpointer, CheckpointNotFoundError, restore
from ray_ckpt_bridge.upstream import fsdp_api


@pytest.mark.cluster
def test_weights_that_stop_being_finite_are_retried_once_from_each_checkpoint(job):
    def work():
        model = fsdp2(network())
        with Checkpointer("out", {"model": model}) as checkpoints:
            note("from", start := checkpoints.resume())
            for step in range(start + 1, 9):
                if (step == 5 or (step == 3 and first_time("a passing fault"))) and rank() == 1:
                    fsdp_api.local_part(model[0].weight)[0, 0] = math.nan
                checkpoints.save(step)

    failed = job.fail(work, max_failures=-1, retention={"num_to_keep": 2})

    assert failed.notes("from", rank=0) == [0, 2, 4]
    assert "Step 5 was not committed: 0.weight" in failed.error
    assert job.steps() == [3, 4]


@pytest.mark.cluster
def test_a_function_that_returns_without_closing_reports_its_last_save_and_a_caught_refusal_costs_no_retry(job):
    def work():
        with pytest.raises(CheckpointNotFoundError):
            restore("./no-such-run")
        if first_time("a crash"):
            raise RuntimeError("on purpose")
        model = fsdp1(torch.nn.Linear(2, 1))
        checkpoints = Checkpointer("out", {"model": model})
        if rank() == 1:
            fsdp_api.own_shard(model._handle.flat_param)[-1] = math.nan  # three values leave one of padding
        checkpoints.save(1)
        checkpoints.save(2)

    done = job.run(work, max_failures=1)
    assert done.kept == [1, 2]
    assert done.result["checkpoint"] == job.store.get(2).name


def test_ranks_restore_the_same_checkpoint_after_one_has_asked_alone(job):
    uri = job.uri

    def work():
        with Checkpointer("out") as checkpoints:
            for step in (1, 2):
                with checkpoints.writing(step) as folder:
                    (folder / "step").write_text(str(step))
                if step == 2 or rank() == 0:
                    note("restored", Path(restore(uri), "step").read_text())
                dist.barrier()

    assert job.run(work).notes("restored") == ["1", "2", "2"]


@pytest.mark.cluster
def test_a_copy_that_cannot_be_kept_stops_nothing_and_retention_spares_its_source(job, proxy):
    def work(*steps):
        with Checkpointer("out", keep_every=2) as checkpoints:
            checkpoints.resume()
            for step in steps:
                checkpoints.save(step)
        if steps[-1] == 7:
            with Checkpointer("out") as later:
                later.resume()
                later.save(1)

    retention = {"num_to_keep": 1}
    proxy.inject("403", "PUT", "/kept/", times=None)
    first = job.run(lambda: work(1, 2, 3, 4), retention=retention)
    assert first.lines("Could not keep")
    assert (job.steps(), job.store.kept()) == ([2, 4], [])

    job.run(lambda: work(5, 6, 7), retention=retention)
    assert [(found.stage, found.step) for found in job.store.list()] == [(0, 2), (0, 4), (0, 6), (0, 7), (1, 1)]

    proxy.clear()
    job.run(lambda: work(7), retention=retention)
    assert {found.kept for found in job.store.kept()} == {"step-2", "step-4", "step-6", "stage-0-last"}
    assert {2, 4, 6}.isdisjoint(job.steps())
