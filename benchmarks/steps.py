"""How long training steps take while an upload runs. The training thread has one core, and all else the others."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path

from transformers import TrainerCallback

from harness.jobs.cues import note
from harness.jobs.job import Job
from harness.jobs.recipes import build, gpt2, rows
from harness.machines import Machines, store
from ray_ckpt_bridge import prepare_trainer
from ray_ckpt_bridge.hf.prepared_session import PreparedSession

from .ballast import ballast_of, stir, weigh_down
from .pause import MB, Enough
from .report import summary
from .transfer import LIKE_OURS, S5CMD

ROUNDS, IDLE_STEPS = 3, 30
CLOCKS = ("step", "computing", "waiting for its core")


def clocks():
    waited = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return time.monotonic(), time.thread_time(), waited


class Phases(TrainerCallback):
    """Goes round: idle steps, steps during our upload, and as a control, steps during s5cmd's of the same files."""

    def __init__(self, trainer, core):
        self.trainer, self.own, self.others = trainer, {core}, os.sched_getaffinity(0)
        self.script = self.play()
        self.phase = None

    def play(self):
        saver = self.trainer._session.engine._background
        weigh_down(self.trainer.optimizer, 600 * MB)
        yield from [None] * 5
        for _ in range(ROUNDS):
            yield from ["idle"] * IDLE_STEPS
            stir(ballast_of(self.trainer.optimizer))
            self.trainer.control.should_save = True
            folder = f"out/checkpoint-{self.trainer.state.global_step}/"
            yield None
            while saver.pending:
                yield "ours"
            os.sync()
            copying = subprocess.Popen([*S5CMD, "cp", *LIKE_OURS, folder, "s3://ckpt/"])
            while copying.poll() is None:
                yield "s5cmd"
            assert copying.returncode == 0
            os.sync()
        raise Enough

    def on_step_begin(self, args, state, control, **kwargs):
        os.sched_setaffinity(0, self.own)
        self.began = clocks()

    def on_step_end(self, args, state, control, **kwargs):
        if self.phase:
            note(self.phase, [now - then for now, then in zip(clocks(), self.began, strict=True)])
        os.sched_setaffinity(0, self.others)  # for the threads and processes that start from here
        self.phase = next(self.script)


def step_job(core):
    def timed_hook(session, *args, **kwargs):
        pending, began = session.engine._background.pending, time.monotonic()
        hook(session, *args, **kwargs)
        note("hook, pending" if pending else "hook, idle", time.monotonic() - began)

    hook, PreparedSession.on_step_end = PreparedSession.on_step_end, timed_hook
    never = dict.fromkeys(["max_steps", "save_steps", "logging_steps"], 10**6)
    trainer = build(gpt2(256, 2), rows(4096), per_device_train_batch_size=32, **never)
    trainer.add_callback(Phases(trainer, core))
    with suppress(Enough):
        prepare_trainer(trainer).train()


def main(path):
    core, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others)
    polling = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "2"}  # Ray's default
    with store() as s3, Machines(polling) as machines, tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        # A real store does not take the worker's spare core from a thread that holds the interpreter lock.
        for thread in os.listdir(f"/proc/{s3.process.pid}/task"):
            os.sched_setscheduler(int(thread), os.SCHED_IDLE, os.sched_param(0))
        job = Job(machines, s3, folder)
        done = job.submit(lambda: step_job(core), workers=1, retention={"num_to_keep": 1}).succeeded(timeout=900)
        steps = {phase: done.notes(phase) for phase in ("idle", "ours", "s5cmd")}
        hooks = {name: done.notes(name) for name in ("hook, idle", "hook, pending")}
    idle = statistics.mean(step[0] for step in steps["idle"])
    results = {name: round(statistics.median(seconds) / idle, 5) for name, seconds in hooks.items()}
    for phase, measured in steps.items():
        means = dict(zip(CLOCKS, map(statistics.mean, zip(*measured, strict=True)), strict=True))
        results[phase] = {
            "steps": len(measured),
            "seconds": summary([step[0] for step in measured], 4),
            "mean over an idle step's": {name: round(mean / idle, 3) for name, mean in means.items()},
        }
    Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    from benchmarks import steps  # so that workers import the job by name

    steps.main(sys.argv[1])
