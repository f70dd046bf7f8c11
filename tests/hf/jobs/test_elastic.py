"""Jobs that Ray resizes by itself, and jobs that come back on another number of workers."""

import time
from collections import Counter

import pytest
import ray.train
import torch
import torch.distributed as dist

from harness.jobs import ray_data
from harness.jobs.cues import note, wait_for_signal
from harness.jobs.recipes import build, fsdp, lora, rows, zero
from harness.jobs.resizing import ELASTIC, TOLERANCE, by_step, distance, keep_weights, noting_rows, steady
from harness.jobs.worker import On, crash_at, train, train_alone
from ray_ckpt_bridge import Checkpointer, ConfigurationError
from ray_ckpt_bridge.cluster.ray import resizing


def until_ray_asks(control):
    """A step that lasts until Ray has seen the new node."""
    note("alone")
    assert resizing.asked.wait(120)
    time.sleep(0.6)


@pytest.mark.cluster
def test_a_node_leaves_and_returns(job, cluster):
    def make(name):
        return noting_rows(
            steady(data=rows(192), max_steps=-1, num_train_epochs=1, save_steps=4, output_dir=name), name
        )

    def work():
        if dist.get_world_size() == 2 and not (folder / "plain").exists():
            keep_weights(train(make("plain"), prepare=None).model, folder / "plain")
            dist.barrier()
            hold = On("step_begin", 4, lambda control: wait_for_signal("never"))
        else:
            hold = On("step_begin", 6 if dist.get_world_size() == 1 else -1, until_ray_asks)
        note("workers", dist.get_world_size())
        keep_weights(train(make("rows"), hold).model, folder / "resized")

    folder = job.folder
    running = job.submit(work, max_failures=3, **ELASTIC)
    running.wait_for(lambda: running.notes("waiting") and job.steps() == [4])
    cluster.kill(2)
    running.wait_for(lambda: running.notes("alone"))
    cluster.heal()
    done = running.succeeded()

    assert done.notes("workers", rank=0) == [2, 1, 2]
    assert by_step(done.notes("rows")) == by_step(done.notes("plain"))  # a repeated step would have its rows twice
    assert set(Counter(row for _, _, batch in done.notes("rows") for row in batch).values()) == {1}
    assert distance(folder / "plain", folder / "resized") < TOLERANCE
    assert done.kept == job.steps()
    assert done.lines("about to change the number of workers")
    assert done.lines("WARNING") == []
    assert [each["outcome"] for each in job.store.report().attempts[1:]] == ["resize", "finished"]


@pytest.mark.cluster
def test_a_stuck_save_does_not_block_a_resize(job, cluster):
    def work():
        note("workers", dist.get_world_size())
        stuck = On("save", None if dist.get_world_size() == 2 else -1, lambda control: wait_for_signal("never"))
        train(steady(max_steps=4), stuck)

    running = job.submit(work, **{**ELASTIC, "workers": (2, 3), "prepare": {"timeout": 2}})
    running.wait_for(lambda: running.notes("waiting"))
    cluster.start(3)
    try:
        done = running.succeeded()
    finally:
        cluster.kill(3)
    assert done.notes("workers", rank=0) == [2, 3]
    assert "Resizing without a save" in done.log


@pytest.mark.cluster
def test_what_could_not_be_resized_is_refused_before_the_first_step(job):

    def attempt(name, start):
        with pytest.raises(ConfigurationError) as refusal:
            start()
        note("refused", [name, str(refusal.value)])

    def work():
        torch.manual_seed(ray.train.get_context().get_world_rank())
        attempt("own models", lambda: Checkpointer("out", {"model": torch.nn.Linear(2, 2)}))
        attempt("weights alone", lambda: train(build(save_only_model=True)))
        attempt("tied", lambda: train(build(lora(), **fsdp(1, "FULL_STATE_DICT"))))
        attempt("another optimizer", lambda: train(build(optim="adagrad", **zero(2))))
        attempt("callback alone", lambda: train_alone(build(**zero(2))))

    done = job.submit(work, **ELASTIC).succeeded(timeout=800)
    refused = dict(done.notes("refused"))
    assert done.steps == []
    assert "its own model" in refused["own models"]
    assert "save_only_model" in refused["weights alone"]
    assert "FSDP1 fails on one worker" in refused["tied"]
    assert "Adagrad" in refused["another optimizer"]
    assert "prepare_trainer" in refused["callback alone"]


def test_later_calls_keep_the_batch_and_a_kill_after_a_resize_resumes_exactly(job, jobs):
    def both(*callbacks):
        train(noting_rows(build(max_steps=-1, num_train_epochs=2, save_steps=2), "first"), *callbacks)
        train(noting_rows(build(max_steps=3), "second"))

    job.fail(lambda: both(crash_at(2, committed=2)))
    other = jobs()
    other.copy_from(job)
    whole = other.run(both, workers=3, per_node=2)
    assert [len(step) for step in by_step(whole.notes("second")).values()] == [6] * 4
    assert whole.lines("from 8 to 6 rows")

    killed = job.run(lambda: both(crash_at(5, committed=4, recorded=True)), workers=3, per_node=2, max_failures=1)
    assert killed.notes("weights") == whole.notes("weights")
    assert killed.lines("Step 5 repeated exactly")


@pytest.mark.cluster
def test_ray_data_gives_each_row_once_across_a_resize(job):
    def work(*callbacks):
        batches = ray_data.batches(2)
        train(noting_rows(build(data=batches, max_steps=6, save_steps=2)), *callbacks)

    first = job.fail(lambda: work(crash_at(2, committed=2)), datasets=ray_data.datasets)
    second = job.run(work, workers=1, datasets=ray_data.datasets)
    steps = {**by_step(first.notes("rows")), **by_step(second.notes("rows"))}
    assert [len(step) for step in steps.values()] == [8] * 6
    assert len({row for step in steps.values() for row in step}) == ray_data.ROWS
