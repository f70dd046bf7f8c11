"""`Checkpointer` on real workers that share no disk, in processes that never import Transformers."""

import os
import runpy
import sys
import time
from pathlib import Path

import pytest
import ray
import torch
from safetensors.torch import load_file
from torch.nn.parallel import DistributedDataParallel

from harness.cluster import ROOT
from harness.jobs import loops
from harness.jobs.cues import (
    die,
    digest,
    first_time,
    node_number,
    note,
    rank,
    wait_for_commit,
    wait_for_signal,
    whole_state,
    wipe,
)
from harness.jobs.loops import loop_state, steps_of
from ray_ckpt_bridge import BridgeError, Checkpointer, restore
from tests.needs import some_on_ray


def everything(state):
    """With each rank's own running statistics."""
    return digest(state["model"]), [buffer.tolist() for buffer in state["model"].buffers()]


def loop(state, every=4, each_step=lambda step: None, epochs=3, **options):
    with Checkpointer("out", state, **options) as checkpoints:
        for step, _, loss in steps_of(state, checkpoints.resume(), epochs):
            note("step", step)
            each_step(step)
            if checkpoints.due() or step % every == 0:
                checkpoints.save(step, {"loss": loss.item(), "score": abs(step - 8)})
    note("final", everything(state))
    note("transformers", "transformers" in sys.modules)


def note_plain(make):
    if first_time("plain"):
        list(steps_of(state := make()))
        note("plain", everything(state))


def crash(at, committed):
    def each_step(step):
        if step == at and rank() == 1 and first_time(f"crash{at}"):
            wait_for_commit(committed)
            die()

    return each_step


WAYS = {
    "ddp": ({}, 2),
    "ddp on three ranks": ({"width": 64}, 3),
    "fsdp2": ({"wrap": loops.fsdp2}, 2),
    "fsdp2 with factored state": ({"wrap": loops.fsdp2, "optimizer": loops.Factored}, 2),
    "fsdp1": ({"wrap": loops.fsdp1}, 2),
    "each rank its own model": ({"wrap": lambda model: model}, 2),
}


@pytest.mark.parametrize("way", some_on_ray(WAYS, "ddp"))
def test_a_killed_loop_resumes_exactly_within_an_epoch_and_on_its_last_batch(job, way):
    workers = WAYS[way][1]
    epoch = {2: 4, 3: 3}[workers]

    def work():
        def make():
            return loop_state(**WAYS[way][0])

        def each_step(step):
            crash(3, committed=2)(step)
            crash(2 * epoch + 1, committed=2 * epoch)(step)

        note_plain(make)
        wipe()
        loop(make(), every=2, each_step=each_step)

    done = job.run(work, max_failures=2, workers=workers, per_node=workers - 1)

    assert done.notes("step", rank=1) == [1, 2, 3, *range(3, 2 * epoch + 2), *range(2 * epoch + 1, 3 * epoch + 1)]
    assert done.notes("final") == done.notes("plain")
    assert done.notes("transformers") == [False] * workers
    assert done.lines("WARNING") == job.damage() == []


@pytest.mark.parametrize("wrap", [DistributedDataParallel, loops.fsdp2], ids=["ddp", "fsdp2"])
def test_modules_and_optimizers_load_on_another_number_of_workers_and_merge(job, wrap):
    def moments(state):
        each = [held["exp_avg"] for held in state["optimizer"].state.values()]
        return [(moment.full_tensor() if hasattr(moment, "full_tensor") else moment).tolist() for moment in each]

    def work():
        loop(state := loop_state(wrap), epochs=1)
        note("state", [{name: each.tolist() for name, each in whole_state(state["model"]).items()}, moments(state)])

    def look():
        with Checkpointer("out", state := loop_state(wrap)) as checkpoints:
            checkpoints.resume()
        note("state", [{name: each.tolist() for name, each in whole_state(state["model"]).items()}, moments(state)])

    [expected] = job.run(work).notes("state", rank=0)
    job.cluster.wipe()
    other = job.run(look, workers=3, per_node=2)

    assert other.notes("state") == [expected] * 3
    assert other.lines("saved by 2 workers and this job has 3")
    merged = load_file(Path(restore(job.uri, job.folder / "w", weights_only=True), "model.safetensors"))
    assert all(merged[name.removeprefix("module.")].tolist() == weight for name, weight in expected[0].items())


@pytest.mark.cluster
def test_saves_go_on_in_the_background_and_retention_ranking_fallback_and_result_hold(job, proxy):
    ranked = {"num_to_keep": 1, "checkpoint_score_attribute": "score", "checkpoint_score_order": "min"}
    held = proxy.hold("PUT", "rank_1.pt")
    running = job.submit(lambda: loop(loop_state()), retention=ranked)
    running.wait_for(lambda: 8 in running.steps)
    assert job.steps() == []
    held.release()

    assert running.succeeded().result["checkpoint"] == job.store.get(12).name
    assert running.result["metrics"]["score"] == 4
    assert (job.steps(), job.store.best().step) == ([8, 12], 8)
    assert job.local_folders() == [["checkpoint-12"]] * 2

    job.cluster.wipe()
    damaged = job.store.get(12).name
    job.s3.write(job.key(12, "checkpoint/_state/rank_1.pt"), b"damaged")
    again = job.run(lambda: loop(loop_state()), retention=ranked)
    assert again.steps == [9, 10, 11, 12]
    assert again.notes("final") == running.notes("final")
    assert again.lines("DAMAGED")
    assert damaged not in job.store.listed_by_ray()


def test_files_from_every_rank_reach_every_rank_and_two_of_one_name_must_be_equal(job, proxy):
    def write(step, names):
        with Checkpointer("out") as checkpoints, checkpoints.writing(step) as folder:
            for name, text in names.items():
                (folder / name).write_text(text)

    def work():
        many = {os.urandom(100).hex(): "x" for _ in range(12)}  # too long a list to send inline
        write(1, {f"part-{rank()}": str(rank()), "same": "same", **many})
        try:
            write(2, {"clash": str(rank())})
        except BridgeError as error:
            note("error", str(error))

    def read():
        with Checkpointer("out") as checkpoints:
            checkpoints.resume()
            note("files", [path.read_text() for path in sorted(Path(checkpoints.restored).glob("[ps]*"))])

    four = {"workers": 4, "per_node": 2}
    assert ["different files named clash" in error for error in job.run(work, **four).notes("error")] == [True] * 4
    assert job.steps() == [1]
    assert proxy.requests("GET", ".message-")
    assert len(job.s3.keys(job.key(1))) == len(job.files(1)) + 1 == 4 * 14 + 2
    job.cluster.wipe()
    assert job.run(read, **four).notes("files") == [["0", "1", "2", "3", "same"]] * 4


def test_ranks_that_make_different_calls_are_named(job):
    calls = {
        "step": lambda each: each.save(1 + (rank() == 2)),
        "close": lambda each: rank() == 1 or each.save(1),
        "due": lambda each: [rank() == 2 and each.due(), each.save(1)],
        "resume": lambda each: [rank() == 1 or each.resume(), each.save(1)],
        "absent": lambda each: time.sleep(3) if rank() == 2 else each.save(1),
    }

    def work():
        for name, call in calls.items():
            try:
                with Checkpointer("out", timeout=1 if name == "absent" else 60) as checkpoints:
                    call(checkpoints)
            except BridgeError as error:
                note(name, f"{type(error).__name__}: {error}")
            torch.distributed.barrier()

    done = job.run(work, workers=3, per_node=2)

    expected = {
        "step": "but rank 2 came to save step 2",
        "close": "but rank 1 came to close the Checkpointer",
        "due": "but rank 2 came to save step 1 of [], having called due() 1 times",
        "resume": "but rank 1 came to save step 1",
        "absent": "Rank 2 did not come to save step 1",
    }
    for name, words in expected.items():
        assert [error.startswith("CoordinationError") and words in error for error in done.notes(name)] == [True] * 3
    assert job.steps() == []


@pytest.mark.cluster
def test_of_two_drivers_on_one_name_the_older_stops_for_good(job):
    def older():
        with Checkpointer("older", background=False) as checkpoints:
            checkpoints.save(1)
            wait_for_signal("go on")
            checkpoints.save(2)

    def newer():
        with Checkpointer("newer") as checkpoints:
            checkpoints.save(checkpoints.resume() + 10)

    one = {"workers": 1, "per_node": 2}
    first = job.submit(older, max_failures=-1, **one)
    first.wait_for(lambda: first.notes("waiting"))
    job.run(newer, **one)
    job.signal("go on")

    assert "has taken over" in first.failed().error
    assert job.steps() == [1, 11]


@pytest.mark.cluster
@pytest.mark.parametrize("example", ["plain_loop", "accelerate_loop", "deepspeed_loop"])
def test_the_example_trains_on_ray(job, example):
    """The first has the loader of Ray's quick start, and trains on from a save on an epoch's last batch."""
    script, storage = ROOT / f"examples/{example}.py", job.storage

    def launch(make_trainer):
        for epochs in (1, 2)[example != "plain_loop" :]:
            sys.argv[1:] = [f"--storage-path={storage}", "--name=run", f"--epochs={epochs}"]
            runpy.run_path(str(script), run_name="__main__")

    job.run(None, launch=launch)
    assert job.steps() == [16, 32]
    assert script.read_text().count("# was: ") == 6 * (example != "plain_loop")


@pytest.mark.cluster
def test_a_preemption_repeats_no_step_from_before_its_notice(job):
    def each_step(step):
        time.sleep(0.3)
        if step in (2, 10):
            wait_for_signal(str(step))

    def work():
        note("node", [ray.get_runtime_context().get_node_id(), node_number()])
        note_plain(loop_state)
        loop(loop_state(), every=100, each_step=each_step)

    running = job.submit(work, max_failures=1)
    saved = running.preempt(notice="2", loss="10")

    assert running.succeeded().notes("final") == running.notes("plain")
    assert running.steps == [*range(1, 11), *range(saved + 1, 13)]
