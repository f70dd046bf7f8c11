"""A loop over a Ray Data shard, in processes that never import Transformers."""

import sys

import pytest

from harness.jobs.cues import note
from harness.jobs.ray_data import RECORDED, ROWS, batches
from ray_ckpt_bridge import Checkpointer

pytestmark = pytest.mark.cluster


def loop(stop):
    """Two passes, saved at each step. The state holds the rows that each rank has trained on, pass by pass."""
    data, passes = batches(4), [[]]
    with Checkpointer("out", {"passes": passes}) as checkpoints:
        step = checkpoints.resume()
        while len(passes) <= 2:
            for batch in data:
                passes[-1] += batch["id"].tolist()
                note("rows", [len(passes), batch["id"].tolist()])
                checkpoints.save(step := step + 1)
                if step == stop:
                    return
            passes.append([])
    note("transformers", "transformers" in sys.modules)


def test_each_row_comes_once_after_a_fallback_to_an_earlier_pass_on_fewer_workers(job):
    """Ray has by then deleted its own record of that pass."""
    first = job.run(lambda: loop(stop=7), **RECORDED)
    for step in (5, 6, 7):
        job.s3.delete(job.key(step, "checkpoint/_state/rank_0.pt"))
    job.cluster.wipe()
    second = job.run(lambda: loop(stop=None), workers=1, **RECORDED)

    kept = [row for rank in (0, 1) for _, rows in first.notes("rows", rank)[:4] for row in rows]
    rest, whole = ([row for at, rows in second.notes("rows") if at == number for row in rows] for number in (1, 2))
    assert second.lines("Resuming from step 4")
    assert sorted(kept + rest) == sorted(whole) == list(range(ROWS))
    assert first.lines("WARNING") == []
    assert second.notes("transformers") == [False]
