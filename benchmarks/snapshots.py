"""What a failure costs with snapshots, without them, and under Ray's callback; and what they cost a run without one."""

import json
import logging
import os
import re
import shutil
import signal
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import ray
from ray.train.huggingface import transformers as rays
from transformers import TrainerCallback

from harness.jobs.cues import node_number, note
from harness.jobs.job import Job
from harness.jobs.recipes import build, rows
from harness.machines import Machines, store
from ray_ckpt_bridge import RayTrainReportCallback, prepare_trainer

from .ballast import ballast_of, stir, weigh_down
from .report import summary
from .resume import LINK, sent_by_the_store

MB = 1_000_000
STEP = 1.0  # seconds
UNDISTURBED = {0: 60, 600 * MB: 180}  # steps before the first failure, by the size
BETWEEN = 20  # steps before the second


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
        data=rows(8000), max_steps=10**6, save_steps=10**6, logging_steps=100, extras={"callbacks": callbacks}
    )
    (rays.prepare_trainer if mode == "ray" else prepare_trainer)(trainer).train()


def train_for(running, steps):
    """Of the latest attempt. Returns their ends."""
    before = len(running.steps)
    while len(running.steps) < before + steps:
        running.wait_for(lambda count=len(running.steps): len(running.steps) > count)  # noqa: B008
    return [end for _, end in running.steps[before:]]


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
    cluster, steps = running.job.cluster, UNDISTURBED[size] if mode == "ours" else 30
    ends = train_for(running, steps)[1:]
    found = {"s for a step": round((ends[-1] - ends[0]) / (len(ends) - 1), 4)}
    if taken := re.findall(r"Snapshot of step (\d+): paused ([\d.]+) s, kept in ([\d.]+) s", running.log):
        at, paused, kept = ([float(each) for each in column] for column in zip(*taken, strict=True))
        times = [after - before for before, after in zip(ends, ends[1:], strict=False)]  # noqa: RUF007
        found |= {"snapshots at": at, "pause": summary(paused), "transfer": summary(kept)}
        found["share of time above the median step"] = round(1 - statistics.median(times) / statistics.mean(times), 4)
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
            for node in machines.nodes:
                shutil.rmtree(machines.disk(node) / "out", ignore_errors=True)
    Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    from benchmarks import snapshots  # so that workers import the job by name

    snapshots.main(*sys.argv[1:])
