"""What a failure costs with snapshots, without them, and under Ray's callback; and what they cost a run without one."""

import json
import logging
import os
import re
import signal
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import ray
from ray.train.huggingface import transformers as rays
from transformers import TrainerCallback

from harness.jobs.cues import node_number, note
from harness.jobs.job import Job
from harness.jobs.recipes import build, gpt2, rows
from harness.machines import Machines, store
from ray_ckpt_bridge import RayTrainReportCallback, prepare_trainer

from .ballast import ballast_of, stir, weigh_down
from .pause import Enough, real_model
from .report import summary
from .resume import LINK, sent_by_the_store

MB = 1_000_000
STEP = 1.0  # seconds
UNDISTURBED = {0: 180, 600 * MB: 400}  # steps before the first failure, by the size; or 100 without snapshots
BETWEEN = 20  # steps before the second
SETTLING = 3  # snapshots, which come closer as they tune the interval


class Accelerated(TrainerCallback):
    """A step waits as it would for a GPU, and so leaves a core to spare."""

    def __init__(self, size):
        self.size = size

    def on_train_begin(self, args, state, control, **kwargs):
        note("resumed", [state.global_step, time.time()])

    def on_step_end(self, args, state, control, optimizer, **kwargs):
        if self.size and not ballast_of(optimizer):
            weigh_down(optimizer, self.size)
        stir(ballast_of(optimizer))
        time.sleep(STEP)
        note("step", [state.global_step, time.time()])


def endless(mode, size):
    note("process", [os.getpid(), node_number(), ray.get_runtime_context().get_node_id(), time.time()])
    logging.getLogger("ray_ckpt_bridge").setLevel(logging.DEBUG)
    ours = RayTrainReportCallback(snapshot_every="auto" if mode == "ours" else None)
    callbacks = [Accelerated(size), rays.RayTrainReportCallback() if mode == "ray" else ours]
    trainer = build(
        gpt2(layers=2),
        rows(8000),
        max_steps=10**6,
        save_steps=10**6,
        logging_steps=100,
        extras={"callbacks": callbacks},
    )
    (rays.prepare_trainer if mode == "ray" else prepare_trainer)(trainer).train()


def real_steps(mode, size, seconds):
    """For a GPU: steps of 32,768 tokens in bf16, and no checkpoint."""

    class Timed(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            note("step", [state.global_step, time.time()])
            if time.time() > deadline:
                raise Enough

    logging.getLogger("ray_ckpt_bridge").setLevel(logging.DEBUG)
    batch = {"per_device_train_batch_size": 1024, "gradient_accumulation_steps": 4, "bf16": True}
    length = {"data": rows(1 << 16), "max_steps": 10**6, "save_steps": 10**6, "logging_steps": 10}
    trainer, deadline = real_model(size, "ddp", **batch, **length), time.time() + seconds
    trainer.add_callback(Timed())
    trainer.add_callback(RayTrainReportCallback(snapshot_every="auto" if mode == "ours" else None))
    with suppress(Enough):
        prepare_trainer(trainer).train()


def train_for(running, steps):
    """Of the latest attempt."""
    wanted = len(running.steps) + steps
    while (count := len(running.steps)) < wanted:
        running.wait_for(lambda count=count: len(running.steps) > count)
        time.sleep(0.9)  # looking costs CPU time too


def step_times(submission):
    """The mean step from the fourth on; and with snapshots, over the whole intervals after those that settle them."""
    ends = dict(submission.steps)

    def mean(first, last):
        return round((ends[last] - ends[first]) / (last - first), 5)

    found = {"s for a step": mean(3, max(ends))}
    if taken := re.findall(r"Snapshot of step (\d+): paused ([\d.]+) s, kept in ([\d.]+) s", submission.log):
        at, paused, kept = ([float(each) for each in column] for column in zip(*taken, strict=True))
        found |= {"snapshots at": [*map(int, at)], "pause": summary(paused), "transfer": summary(kept)}
        if at[SETTLING + 1 :]:
            found["s for a step, settled"] = mean(at[SETTLING], at[-1])
    return found


def cost(ours, none):
    """From two results of `step_times`."""
    steps = {"all": ours["s for a step"], "settled": ours.get("s for a step, settled")}
    return {name: f"{each / none['s for a step'] - 1:.2%}" for name, each in steps.items() if each}


def fail(running, fault):
    """`fault` is given rank 0's process, node and node ID, as that holds the most."""
    attempts, read = len(running.notes("resumed", 0)), sent_by_the_store()
    fault(*running.notes("process", 0)[-1][:3])
    failed, last = time.time(), running.steps[-1][0]
    running.job.cluster.heal()
    running.wait_for(lambda: len(running.notes("resumed", 0)) > attempts)
    (step, resumed), restarted = running.notes("resumed", 0)[-1], running.notes("process", 0)[-1][3]
    return {
        "steps repeated": max(0, last - step),
        "of": last,
        "Ray's restart, s": round(restarted - failed, 1),
        "set-up and restore, s": round(resumed - restarted, 1),
        "MB read from the store": round((sent_by_the_store() - read) / MB, 1),
    }


def failures(running, mode, size):
    train_for(running, {"ours": UNDISTURBED[size], "none": 100, "ray": 30}[mode])
    cluster, found = running.job.cluster, step_times(running)
    found["crash"] = fail(running, lambda process, *_: os.kill(process, signal.SIGKILL))
    train_for(running, BETWEEN if mode == "ours" else 5)
    return found | {"lost node": fail(running, lambda _, node, __: cluster.kill(node))}


def short_notice(running, mode, size):
    cluster, warned = running.job.cluster, []

    def preempt(_, node, node_id):
        cluster.drain(node_id, round(notice := size / LINK / 2))
        warned.append(running.steps[-1][0])
        time.sleep(notice)
        cluster.kill(node)

    train_for(running, 12)
    fail(running, preempt)
    lost = max(0, warned[0] - running.notes("resumed", 0)[-1][0])
    return {"steps from before the notice that are repeated": lost, "of": warned[0], "log": running.lines("reached")}


def main(path, *only):
    results = {}
    cases = [(failures, mode, 0) for mode in ("ours", "none", "ray")]
    cases += [(measure, mode, 600 * MB) for measure in (failures, short_notice) for mode in ("ours", "none")]
    polling = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "2"}  # Ray's default
    with store() as s3, Machines(polling) as machines, tempfile.TemporaryDirectory() as folder:
        for measure, mode, size in cases:
            name = f"{measure.__name__}-{mode}-{size // MB}"
            if only and name not in only:
                continue
            job = Job(machines, s3, tempfile.mkdtemp(dir=folder))
            try:
                results[name] = measure(
                    job.submit(partial(endless, mode, size), max_failures=-1, snapshots=True), mode, size
                )
            finally:
                job.close()
            print(name, results[name], flush=True)
            machines.remove_outputs()
    for size in UNDISTURBED:
        if all(pair := [results.get(f"failures-{mode}-{size // MB}") for mode in ("ours", "none")]):
            print(f"cost-{size // MB}", results.setdefault(f"cost-{size // MB}", cost(*pair)), flush=True)
    Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    from benchmarks import snapshots  # so that workers import the job by name

    snapshots.main(*sys.argv[1:])
