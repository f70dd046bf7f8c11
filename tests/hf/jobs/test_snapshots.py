"""Snapshots under a Trainer. Most jobs here have real agents and no Ray, and take their snapshots at known steps."""

import os
import re
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback

from harness.agents import process_of, with_agents
from harness.jobs import resizing, snapshots
from harness.jobs.chaos_jobs import LAYOUTS
from harness.jobs.cues import die, first_time, node_number, note, rank, wait_for_signal
from harness.jobs.recipes import build, gpt2, scored
from harness.jobs.worker import On, crash_at, note_uninterrupted, train
from harness.s3 import wait_until
from ray_ckpt_bridge import RayTrainReportCallback
from ray_ckpt_bridge.cluster.hosts.host import Notice
from ray_ckpt_bridge.cluster.run import current_run
from ray_ckpt_bridge.state import memory
from tests.hf.jobs.test_agents import fetched, wait_for_their_end
from tests.local_runs import spoil


def start(*steps, **options):
    with_agents(**options)
    snapshots.only_at(steps)


def once_at(step, action, on_rank=None):
    """As the step after `step` begins, when all ranks are there."""

    def act(control):
        if first_time(f"at {step}"):
            dist.barrier()
            if on_rank in (None, rank()):
                action()

    return On("step_begin", step, act)


def resumed(done):
    return [line.split(", ")[:2] for line in done.lines("Resuming from")]


def test_snapshots_are_invisible_and_only_the_newest_stays_on_two_nodes(jobs):
    class Seen(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            note("saved", state.global_step)

        def on_step_begin(self, args, state, control, **kwargs):
            copies = {name[-8:]: {*map(len, keys.values())} for name, keys in snapshots.held().items()}
            note("held", {name: [*each] for name, each in copies.items()})

    def work(every):
        start(*range(12))
        trainer = scored({4: 1, 6: 0}, save_steps=4, save_total_limit=1, include_num_input_tokens_seen="all")
        train(trainer, Seen(), RayTrainReportCallback(snapshot_every=every, background=False))
        note("left", [snapshots.held(), sorted(os.listdir("out")), snapshots.memory_files(agent())])
        note("state", [trainer.state.total_flos, trainer.state.best_model_checkpoint, trainer.state.best_metric])

    def agent():
        return process_of(current_run().agent)

    outcomes = []
    for every in ("1h", None):
        done = (job := jobs()).run(lambda every=every: work(every))
        stored = [
            (each.step, each.name[:29], each.contents.best_step, job.files(each.step)) for each in job.store.list()
        ]
        hashes = [each.blocks for each in job.store.latest().contents.files if each.path.startswith(("mod", "opt"))]
        outcomes.append([done.weights, stored, hashes, done.kept, *map(done.notes, ["saved", "left", "state"])])
        job.cluster.wipe()
        if every:
            held = {step: each for step, each in enumerate(done.notes("held", 0)) if step % 4}
            assert held == {step: {f"{step:08d}": [2]} for step in range(12) if step % 4}
            assert len(done.lines("Taking a snapshot every")) == 1 and done.lines("WARNING") == []
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize(
    "layout", ["ddp", "fsdp1-full", "fsdp1-sharded", "fsdp2-full", "fsdp2-sharded", "zero2", "zero3"]
)
def test_each_node_is_lost_in_turn_and_no_weight_comes_from_the_store(job, proxy, layout):

    def make():
        return build(**LAYOUTS.get(layout, dict)(), save_steps=8, max_steps=9)

    def work():
        note_uninterrupted(make)
        is_moved = not first_time("attempt")
        start(2, 6, node=f"node{(rank() + is_moved) % 2}")
        recorded = On("step_begin", 3, lambda control: time.sleep(0.2))
        train(make(), recorded, once_at(3, snapshots.lose_this_node, 0), once_at(7, snapshots.lose_this_node, 0))

    done = job.run(work, max_failures=2)
    assert resumed(done) == [["Resuming from step 2", "a snapshot"], ["Resuming from step 6", "a snapshot"]]
    assert (done.weights, job.steps(), fetched(proxy)) == (done.expected, [8, 9], 0)
    assert done.lines("Step 3 repeated exactly") or done.lines("Steps 3 to")
    assert done.lines("diverged") == [] and job.local_folders()[0] == ["checkpoint-9"]


def test_one_node_alone_survives_a_crash_of_its_workers(job, uninterrupted):
    done = job.run(lambda: (start(7), train(build(), crash_at(7))), max_failures=1, per_node=2)
    assert (done.steps, done.weights, job.steps()) == ([*range(1, 13)], uninterrupted, [4, 8, 12])


def test_a_later_stages_snapshot_outlasts_the_stage_before_and_the_report_counts_its_steps(job, uninterrupted):
    def work():
        start(7)
        train(build(max_steps=2, output_dir="first"))
        train(build(), once_at(7, snapshots.lose_this_node, 0))

    done = job.run(work, max_failures=1)
    assert resumed(done)[-1] == ["Resuming from step 7", "a snapshot"] and done.notes("weights")[-1] == uninterrupted
    report = job.store.report()
    assert (report.steps_kept, report.steps_repeated) == (14, 0)


def test_a_snapshot_goes_on_with_another_number_of_workers(jobs):
    def work(ours):
        workers = dist.get_world_size()
        trainer = resizing.steady(**LAYOUTS["fsdp2-sharded"](), max_steps=6, save_steps=100)
        if ours:
            start(3)
            train(trainer, *[On("step_begin", 4, lambda control: (dist.barrier(), die()))] * (workers == 2))
        else:
            train(trainer, prepare=None)
        resizing.keep_weights(trainer.model, f"{os.environ['JOB_FOLDER']}/weights")

    (plain := jobs()).run(lambda: work(False))
    plain.cluster.wipe()
    done = (job := jobs()).run(lambda: work(True), max_failures=1, resized={"workers": 3, "per_node": 2})
    assert resumed(done) == [["Resuming from step 3", "a snapshot"]]
    assert resizing.distance(plain.folder / "weights", job.folder / "weights") < resizing.TOLERANCE


def flip_and_die(*ranks):
    def act():
        if rank() in ranks:
            snapshots.flip_a_bit()
        dist.barrier()
        die()

    return act


def lose_both():
    snapshots.lose_the_agent()
    dist.barrier()
    die()


def roll_back():
    if rank() == 0:
        current_run().store(None).remove(4, force=True)
    flip_and_die()()


def wide(**changes):
    model = gpt2()
    model.transformer.wpe = torch.nn.Embedding(20_000, 16)
    return build(model, **changes)


@pytest.mark.parametrize(
    ("fault", "step", "warning"),
    [
        (flip_and_die(0), 6, None),
        (flip_and_die(1), 6, None),
        (flip_and_die(0, 1), 4, "differs from what was saved"),
        (lose_both, 4, None),
        (roll_back, 0, None),
    ],
    ids=["first copy", "second copy", "both copies", "both holders", "rollback"],
)
def test_a_snapshot_counts_only_if_it_is_whole_and_follows_the_newest_checkpoint(job, fault, step, warning):
    def work():
        note_uninterrupted(lambda: wide(max_steps=8))
        start(6)
        train(wide(max_steps=8), RayTrainReportCallback(background=False), once_at(7, fault))

    done = job.run(work, max_failures=1)
    assert (done.steps, done.weights) == ([*range(1, 8), *range(step + 1, 9)], done.expected)
    assert [warning in line for line in done.lines("Passing over")] == [True] * bool(warning)


def test_a_snapshot_from_which_the_job_fails_again_is_passed_over(job, uninterrupted):
    def work():
        start(*[6] * first_time("snapshot"))
        train(build(), crash_at(7), On("train_begin", 6, lambda control: 1 / 0))

    done = job.run(work, max_failures=2)
    assert [each[0][-1] for each in resumed(done)] == ["6", "4"] and done.lines("has failed again")
    assert done.weights == uninterrupted


def test_weights_that_are_not_finite_displace_no_snapshot_and_a_refused_checkpoint_ends_them(job, uninterrupted):
    def work():
        start(2, 3, 5, 7)
        trainer = build()
        faults = [once_at(step, lambda: spoil(trainer.model)) for step in (2, 6)]
        train(trainer, *faults, crash_at(3))

    done = job.run(work, max_failures=2)
    assert [each[0][-1] for each in resumed(done)] == ["2", "4"] and done.weights == uninterrupted


class Adding(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        Path(args.output_dir, f"checkpoint-{state.global_step}", "own").touch()


class Saving(Trainer):
    def _save_checkpoint(self, *args, **kwargs):
        note("called", self.state.global_step)
        super()._save_checkpoint(*args, **kwargs)


def test_a_job_goes_on_with_checkpoints_alone_and_says_why_once(jobs, uninterrupted):
    def without_room():
        memory.room = lambda margin: 1000
        return train(build())

    def with_a_failing_write():
        trainer = build()
        save = trainer.state.__class__.save_to_json
        trainer.state.__class__.save_to_json = lambda state, path: (
            1 / (state.global_step % 4 == 0) and save(state, path)
        )
        return train(trainer)

    cases = {
        "Adding.on_save may add": lambda: train(build(), Adding()),
        "each would call Saving._save_checkpoint": lambda: train(build(kind=Saving)),
        "staged=False": lambda: train(build(), RayTrainReportCallback(staged=False)),
        "that can spare 1.0 kB": without_room,
        "ZeroDivisionError": with_a_failing_write,
        "only between epochs": lambda: train(build(save_strategy="epoch", ignore_data_skip=True)),
    }
    for reason, case in cases.items():
        done = (job := jobs()).run(lambda case=case: (start(2, 3, 6), case()))
        assert [reason in line for line in done.lines("checkpoints alone")] == [True]
        assert (done.weights, job.steps()[-1], {*done.notes("called")} - {4, 8, 12}) == (uninterrupted, 12, set())
        job.cluster.wipe()


def test_a_checkpoint_does_not_wait_for_a_snapshot(job, uninterrupted):
    def work():
        with_agents()
        snapshots.only_at([3], wait=False)
        stopped = On("step_begin", 2, lambda control: process_of(current_run().agent).suspend(), on_rank=1)
        trainer = build()
        agent = process_of(current_run().agent)
        train(trainer, stopped, On("step_begin", 4, lambda control: (note("went on"), agent.resume())))

    done = job.run(work)
    assert (done.weights, job.steps(), done.lines("agent failed")) == (uninterrupted, [4, 8, 12], [])


def when_held(step, action):
    def act():
        wait_until(
            lambda: any(key.endswith("manifest.json") for keys in cut_short().values() for key in keys), "a hold"
        )
        dist.barrier()
        action()

    return once_at(step, act)


def cut_short():
    return {name: keys for name, keys in snapshots.held().items() if name.startswith("checkpoint")}


def test_the_agents_finish_an_upload_whose_workers_died_unless_a_newer_job_has_the_run(jobs, proxy, job):
    rule = proxy.hold("PUT", "optimizer.pt")
    running = job.submit(lambda: (start(), train(build(), when_held(5, die))))
    assert running.failed() and job.steps() == []
    rule.release()
    wait_until(lambda: job.steps() == [4], "the agents' commit", 30)
    assert job.damage() == []

    rule = proxy.hold("PUT", "optimizer.pt")
    job.fail(
        lambda: (start(), note("agent", [0, process_of(current_run().agent).pid]), train(build(), when_held(9, die)))
    )
    job.store.remote.write("attempts/000009_other", b"")
    rule.release()
    wait_for_their_end(job.submissions[-1].notes("agent"))
    assert job.steps() == [4]


@pytest.mark.parametrize("snapshot", [None, 5])
def test_the_next_attempt_commits_a_checkpoint_that_was_cut_short_with_its_best(job, proxy, snapshot):
    def make(output="out"):
        return scored({4: 0}, eval_steps=4, save_steps=4, load_best_model_at_end=True, output_dir=output)

    def work():
        note_uninterrupted(lambda: make(f"{os.environ['JOB_FOLDER']}/shared"))
        start(snapshot)
        fault = snapshots.lose_this_node if snapshot else die
        train(make(), when_held(6, lambda: rank() or fault()))

    proxy.hold("PUT", lambda path: "checkpoint_a000001" in path and "optimizer.pt" in path)
    done = job.run(work, max_failures=1)
    kind = "a snapshot" if snapshot else "a checkpoint whose upload was cut short"
    assert resumed(done) == [[f"Resuming from step {snapshot or 4}", kind]]
    assert (done.weights, job.steps(), done.kept, job.damage()) == (done.expected, [4, 8, 12], [4, 8, 12], [])
    assert job.store.latest().contents.best_name == job.store.get(8).contents.parent == job.store.get(4).name
    assert done.lines("damaged or lost") == []


@pytest.mark.parametrize("last_request", ["optimizer.pt", "manifest.json"])
def test_an_agent_that_is_stopped_just_short_of_its_commit_keeps_the_checkpoint(
    job, proxy, uninterrupted, last_request
):
    def work():
        start()
        if not first_time("attempt"):
            wait_for_signal("restart")
            snapshots.note_when_uploads_are_stopped()
        train(build(), when_held(5, lambda: (wait_for_signal("die"), die())))

    def of_the_first_attempt(file):
        return lambda path: "checkpoint_a000001" in path and path.endswith(file)

    workers = proxy.inject("stall", "PUT", of_the_first_attempt("optimizer.pt"))
    agents = proxy.hold("PUT", of_the_first_attempt(last_request))
    running = job.submit(work, max_failures=1)
    workers.wait()
    job.signal("die")
    agents.wait()
    time.sleep(0.5)  # for its other files
    job.signal("restart")
    running.wait_for(lambda: running.notes("stopped"))
    agents.release()
    done = running.succeeded()
    assert resumed(done) == [["Resuming from step 4", "a checkpoint whose upload was cut short"]]
    assert (done.weights, job.steps(), job.store.verify(job.store.get(4))) == (uninterrupted, [4, 8, 12], [])


@pytest.mark.parametrize("attempt", [1, 2], ids=["the last upload", "a recovered upload"])
def test_a_notice_moves_a_checkpoint_while_training_waits_for_its_upload(job, proxy, attempt):
    """Only rank 0's node has the weights, until it is warned."""

    def work():
        start()
        host, signal = current_run().host, Path(os.environ["JOB_FOLDER"], "signal-notice")
        host.notice = lambda: Notice(["node1"], None) if signal.exists() else None
        if attempt == 1:
            train(build(max_steps=4))
        elif first_time("cut short"):
            train(build(), when_held(5, die))
        else:
            train(build(), RayTrainReportCallback(background=False))

    uploads = [
        proxy.hold("PUT", lambda path, each=each: f"checkpoint_a00000{each}" in path and "optimizer.pt" in path)
        for each in range(1, attempt + 1)
    ]
    running = job.submit(work, max_failures=1)
    uploads[-1].wait()
    job.signal("notice")
    running.wait_for(lambda: running.lines("has reached nodes that are not draining"))
    uploads[-1].release()
    assert running.succeeded() and job.steps()[0] == 4 and job.damage() == []


def test_the_log_gives_the_interval_and_the_traffic_between_nodes(job):
    def work():
        start(2)
        train(build(max_steps=5, save_steps=5), RayTrainReportCallback(snapshot_every="1h"))

    [line] = job.run(work).lines("Taking a snapshot every")
    every, kilobytes = re.match(r"Taking a snapshot every (\d+) s, for which ([\d.]+) kB an hour", line).groups()
    assert (int(every), float(kilobytes)) == (3600, pytest.approx(job.store.latest().size / 1000, rel=0.02))


@pytest.mark.cluster
def test_by_default_a_lost_node_costs_seconds_and_the_agents_end_with_the_job(job, proxy):
    def work():
        note_uninterrupted(lambda: build(max_steps=60, save_strategy="no"))
        note("agent", [node_number(), process_of(current_run().agent).pid])

        def until_one_is_held(control):
            if not Path(os.environ["JOB_FOLDER"], "signal-lost").exists():
                time.sleep(0.3)
                dist.all_reduce(
                    copies := torch.tensor(min(map(len, next(iter(snapshots.held().values()), {0: ""}).values())))
                )
                if copies == 4:
                    wait_for_signal("lost")

        train(build(max_steps=60, save_steps=60), On("step_begin", None, until_one_is_held))

    running = job.submit(work, max_failures=1, snapshots=True)
    running.wait_for(lambda: len(running.notes("waiting")) == 2)
    job.cluster.kill(running.notes("agent", 0)[0][0])
    wait_for_their_end(running.notes("agent", 0))
    job.cluster.heal()
    job.signal("lost")
    done = running.succeeded()
    assert resumed(done)[0][1] == "a snapshot" and len(done.steps) < 66
    assert (done.weights, fetched(proxy), done.kept) == (done.expected, 0, [60])
    assert wait_for_their_end(done.notes("agent"))


@pytest.mark.cluster
@pytest.mark.parametrize("case", ["alone", "behind another upload"])
def test_a_notice_that_is_shorter_than_the_upload_repeats_no_step(job, proxy, case):
    save_steps = 100 if case == "alone" else 2

    def work():
        import ray

        note_uninterrupted(lambda: build(max_steps=8, save_strategy="no"))
        note("node", [ray.get_runtime_context().get_node_id(), node_number()])
        slow = On("step_begin", None, lambda control: time.sleep(0.3))  # so that each step reads notices
        wait = On("step_begin", 2, lambda control: wait_for_signal("notice"))
        train(build(max_steps=8, save_steps=save_steps), slow, wait)

    proxy.hold("PUT", lambda path: "checkpoint_a000001" in path and "optimizer.pt" in path)
    running = job.submit(work, max_failures=1, snapshots=True)
    running.wait_for(lambda: len(running.notes("waiting")) == 2)
    node_id, node = running.notes("node", 0)[0]
    try:
        job.cluster.drain(node_id, 120)
        time.sleep(1)
        job.signal("notice")
        running.wait_for(lambda: running.lines("has reached nodes that are not draining"))
        time.sleep(1.5 * (save_steps == 2))
    finally:
        job.cluster.kill(node)
        job.cluster.heal()
    done = running.succeeded()
    assert (done.steps, done.weights, job.damage()) == ([*range(1, 9)], done.expected, [])
    assert job.steps()[0] == (2 if save_steps == 2 else int(resumed(done)[0][0].split()[-1]))
