"""Snapshots of a loop that passes its step to `due`."""

from contextlib import nullcontext

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from harness.agents import with_agents
from harness.jobs import loops, snapshots
from harness.jobs.cues import die, digest, first_time, note, rank
from ray_ckpt_bridge import Checkpointer


def train(wrap=DistributedDataParallel, *, ours=True, due=Checkpointer.due, after=lambda ours, step: None, **options):
    state = loops.loop_state(wrap)
    with Checkpointer("out", state, **options) if ours else nullcontext() as checkpoints:
        after(checkpoints, step := checkpoints.resume() if ours else 0)
        for step, _, _ in loops.steps_of(state, step):  # noqa: B020
            if ours:
                note("step", step)
                if due(checkpoints, step) or step == 3:
                    checkpoints.save(step)
                    checkpoints.wait()
                if step == 9 and first_time("crash"):
                    dist.barrier()
                    rank() or snapshots.lose_this_node()
                    die()
    note("weights" if ours else "expected", digest(state["model"]))


def run(job, *arguments, **options):
    def work():
        with_agents()
        snapshots.only_at([2, 8])
        train(*arguments, ours=False)
        train(*arguments, **options)

    done = job.run(work, max_failures=2)
    assert (done.weights, job.steps()) == (done.expected, [3])
    return done


@pytest.mark.parametrize("wrap", [DistributedDataParallel, loops.fsdp2])
def test_a_loop_goes_on_from_a_snapshot_on_its_epochs_last_batch(job, wrap):
    assert run(job, wrap).steps == [*range(1, 10), *range(9, 13)]


def test_a_loop_that_passes_no_step_takes_none(job):
    assert run(job, due=lambda ours, step: ours.due()).steps[9] == 4


@pytest.mark.parametrize(("every", "resumed_at"), [("auto", 4), ("1h", 9)])
def test_a_loop_with_files_of_its_own_takes_none_unless_it_asks(job, every, resumed_at):
    done = run(job, after=lambda ours, step: ours.restored, snapshot_every=every)
    assert (done.steps[9], bool(done.lines("writing() may add"))) == (resumed_at, every == "auto")


def test_a_loop_that_looks_for_its_files_only_after_a_resume_is_never_given_a_snapshots_folder(job):
    done = run(job, after=lambda ours, step: step and note("folder", ours.restored))
    assert {each.rpartition("/")[2] for each in done.notes("folder")} == {"checkpoint-3"}
    assert "which lacks any files of its own" in done.log
