"""What a series of saves costs: bytes sent for a mostly frozen model, and memory over 200 saves."""

import json
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import psutil

from harness.agents import process_of
from harness.jobs.cues import note
from harness.jobs.job import Job
from harness.jobs.recipes import build, gpt2
from harness.jobs.worker import On
from harness.machines import Machines, store
from ray_ckpt_bridge import prepare_trainer
from ray_ckpt_bridge.cluster.run import current_run

from .ballast import Ballast, ballast_of, stir, weigh_down
from .pause import MB, sent


def frozen_job(size, moments):
    """A twentieth of the weights change. Adam keeps two moments for each of those, and plain SGD none."""
    model = gpt2()
    model.frozen, model.trained = Ballast(size * 19 // 20), Ballast(size // 20)
    trainer = build(model, max_steps=5, save_steps=1)

    def change(control):
        if moments and trainer.state.global_step == 1:
            weigh_down(trainer.optimizer, moments * size // 20)
        stir([*model.trained.parameters(), *ballast_of(trainer.optimizer)])

    trainer.add_callback(On("step_end", None, change))
    prepare_trainer(trainer).train()


def memory_job(size):
    model, worker = gpt2(), psutil.Process()
    model.ballast = Ballast(size)
    agent = process_of(current_run().agent)
    trainer = build(model, max_steps=206, save_steps=10**6, logging_steps=10**6)

    def step_ended(control):
        note("memory", sum(each.memory_full_info().uss for each in (worker, agent)) / MB)
        stir(model.ballast.parameters())
        control.should_save = trainer.state.global_step >= 5

    trainer.add_callback(On("step_end", None, step_ended))
    prepare_trainer(trainer).train()


def main(path):
    results = {}
    with store() as s3, Machines() as machines, tempfile.TemporaryDirectory() as folder, redirect_stdout(None):

        def run(work):
            job = Job(machines, s3, tempfile.mkdtemp(dir=folder))
            return job.submit(work, workers=1, retention={"num_to_keep": 1}).succeeded(timeout=900)

        for name, moments in (("sgd", 0), ("adam", 2)):
            before = sent(1) + sent(2)
            size = run(partial(frozen_job, 600 * MB, moments)).job.store.latest().size
            results[f"five saves over one, {name}"] = round((sent(1) + sent(2) - before) / size, 2)
        memory = run(partial(memory_job, 40 * MB)).notes("memory")
        results["added MB for 40 MB, by saves"] = {
            saves: round(memory[4 + saves] - memory[4]) for saves in (10, 100, 200)
        }
    Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    from benchmarks import series  # so that workers import the jobs by name

    series.main(sys.argv[1])
