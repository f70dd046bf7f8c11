"""Snapshots under Lightning."""

import pytest
import torch.distributed as dist

from harness.agents import with_agents
from harness.jobs import snapshots
from harness.jobs.cues import die, first_time, note, rank
from harness.jobs.lightning_recipes import Net, Steps, build, fit, recipe
from ray_ckpt_bridge.lightning import RayTrainReportCallback


def lose_a_node(step):
    if step in (3, 7) and first_time(f"at {step}"):
        dist.barrier()
        rank() or snapshots.lose_this_node()
        die()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp-sharded", "zero2"])
def test_a_fit_goes_on_from_snapshots_within_and_between_epochs(job, strategy):

    def work():
        if first_time("plain"):
            note("expected", fit(build(strategy, max_steps=9)))
        with_agents()
        snapshots.only_at([3, 7])
        recipe(strategy, 9, 5, lose_a_node)

    done = job.run(work, max_failures=2)
    assert (done.steps, done.weights, job.steps()) == ([*range(1, 10)], done.expected, [5, 9])
    assert len(done.lines("a snapshot, which came")) == 2


def test_a_module_with_its_own_hook_for_saves_takes_none_unless_it_asks(jobs):
    class Hooked(Net):
        def on_save_checkpoint(self, checkpoint):
            note("hook", self.global_step)

    def work(every):
        with_agents()
        snapshots.only_at([1])
        fit(build("ddp", Steps(), RayTrainReportCallback(snapshot_every=every), max_steps=2), Hooked)

    assert [jobs().run(lambda each=each: work(each)).notes("hook", 0) for each in ("auto", "1h")] == [[2], [1, 2]]
