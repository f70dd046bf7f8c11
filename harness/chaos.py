"""`make chaos`: real jobs under seeded random faults must end with an undisturbed run's weights."""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path

from harness.cluster import Cluster
from harness.jobs import data_recipes, stateful_recipes
from harness.jobs.cues import node_number, note, wait_for_signal
from harness.jobs.job import Job
from harness.jobs.recipes import scored
from harness.jobs.worker import On, train
from harness.proxy import FaultProxy
from harness.s3 import AWS_ENV, KEY, SECRET, S3Server, wait_until
from ray_ckpt_bridge import BridgeError, RayTrainReportCallback

STEPS_PER_FAULT, SAVE_STEPS = 4, 3
NETWORK = ["reset", "stall", "500", "503", "lost_reply"]
KILLS = {"worker": 4, "damage": 2, "driver": 1, "node": 1}
WEIGHTS = {
    "network": 8,
    "outage": 2,
    "credentials": 2,
    **KILLS,
    "damaged_best": 2,
    "damaged_manifest": 1,
    "copied_in": 1,
}
RANKED = {"num_to_keep": 4, "checkpoint_score_attribute": "eval_score", "checkpoint_score_order": "min"}
CREDENTIALS = f"[default]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n"


def main_job(max_steps, save_steps):
    """Every fourth save is the best until the next such, and the last is the best of all."""
    scores = {step: -step - 10 * (step % 12 == 3) for step in range(max_steps)} | {max_steps: -2 * max_steps}
    return scored(
        scores, max_steps=max_steps, save_steps=save_steps, eval_steps=save_steps, load_best_model_at_end=True
    )


JOBS = {"main": main_job, **data_recipes.RECIPES, **stateful_recipes.RECIPES}


def make(name, steps):
    return JOBS[name](max_steps=steps, save_steps=SAVE_STEPS)


def undisturbed(name, steps, shared):
    """A plain Trainer's run. It can load its best model only from a folder that the ranks share."""
    trainer = make(name, steps)
    trainer.args.output_dir = shared
    trainer.args.save_strategy = trainer.args.save_strategy if name == "main" else "no"
    train(trainer, prepare=None)


class Chaos:
    """Lets a job go on for a few steps and one or two saves at a time, and breaks something in each stretch."""

    def __init__(self, job, proxy, name, steps, draws):
        self.job, self.proxy, self.name, self.steps, self.random = job, proxy, name, steps, draws
        self.submit()

    def submit(self):
        name, steps = self.name, self.steps

        def work():
            def gate(control):
                step = trainer.state.global_step
                if step % STEPS_PER_FAULT == 0 and step + STEPS_PER_FAULT <= steps:
                    wait_for_signal(str(step))

            note("process", [os.getpid(), node_number()])
            trainer = make(name, steps)
            train(trainer, RayTrainReportCallback(timeout=20), On("step_begin", None, gate))

        retention = RANKED if name == "main" else {"num_to_keep": 4}
        self.running = self.job.submit(work, prepare=True, max_failures=-1, retention=retention)

    def stretch(self, number, fault):
        start = number * STEPS_PER_FAULT
        self.running.wait_for(lambda: str(start) in self.running.notes("waiting"), f"step {start}")
        if fault == "network":
            kind = self.random.choice(NETWORK)
            rule = self.proxy.inject(kind, "PUT", times=self.random.randint(1, 3), skip=self.random.randrange(6))
            self.job.signal(str(start))
            rule.wait()
            return kind
        self.job.signal(str(start))
        if fault != "credentials":
            time.sleep(self.random.uniform(0, 0.8))
        getattr(self, fault)()
        return fault

    def victim(self):
        return self.running.notes("process", rank=self.random.randrange(2))[-1]

    def outage(self):
        self.proxy.down()
        time.sleep(self.random.uniform(1, 6))
        self.proxy.up()

    def credentials(self):
        """The old ones expire while their file is still empty."""
        file = Path(self.job.cluster.env["AWS_SHARED_CREDENTIALS_FILE"])
        file.write_text("")
        expiry = self.proxy.inject("expired", times=None)
        expiry.wait()
        time.sleep(self.random.uniform(1, 4))
        expiry.release()
        time.sleep(1)
        file.write_text(CREDENTIALS)

    def worker(self):
        starts = len(self.running.notes("process"))
        with suppress(ProcessLookupError):
            os.kill(self.victim()[0], signal.SIGKILL)
        self.wait_for_a_restart(starts)

    def node(self):
        starts = len(self.running.notes("process"))
        self.job.cluster.kill(self.victim()[1])
        self.job.cluster.heal()
        self.wait_for_a_restart(starts)

    def wait_for_a_restart(self, starts):
        def has_restarted():
            return len(self.running.notes("process")) >= starts + 2 or self.running.process.poll() is not None

        wait_until(has_restarted, "a restart")

    def driver(self, meanwhile=lambda intact: None):
        """`meanwhile` is given the intact checkpoints, if there are enough to lose one."""
        processes = [pid for pid, _ in self.running.notes("process")]
        self.running.kill()
        wait_until(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in processes), "the workers to go")
        store = self.job.store
        intact = [found for found in store.list() if found.usable and not store.verify(found)]
        if len(intact) > 1:
            meanwhile(intact)
        self.job.cluster.wipe()
        self.submit()

    def flip_a_bit(self, found, path):
        key = f"{self.job.prefix}/run/{found.name}/{path}"
        data = bytearray(self.job.s3.read(key))
        data[self.random.randrange(len(data))] ^= 1
        self.job.s3.write(key, bytes(data))

    def damage(self):
        def harm(intact):
            self.flip_a_bit(intact[-1], f"checkpoint/{self.random.choice(intact[-1].contents.files).path}")

        self.driver(harm)

    def damaged_manifest(self):
        self.driver(lambda intact: self.flip_a_bit(intact[-1], "manifest.json"))

    def damaged_best(self):
        def harm(intact):
            for best in (found for found in intact if found.name == intact[-1].contents.best_name):
                self.flip_a_bit(best, self.random.choice(["manifest.json", "checkpoint/model.safetensors"]))

        self.driver(harm)

    def copied_in(self):
        """The run goes on in a new place, to which only its two newest checkpoints were copied."""

        def copy(intact):
            job, old = self.job, self.job.prefix
            job.move_to(job.s3.new_prefix())
            job.through(self.proxy)
            for key in (key for found in intact[-2:] for key in job.s3.keys(f"{old}/run/{found.name}/")):
                job.s3.write(key.replace(old, job.prefix), job.s3.read(key))

        self.driver(copy)


def run(name, faults, draws, cluster, s3, folder, say):
    """Returns what was done, and whether the job ended as it should."""
    steps = -(-(faults + 1) * STEPS_PER_FAULT // SAVE_STEPS) * SAVE_STEPS
    weights = WEIGHTS if name == "main" else KILLS
    cluster.wipe()
    with redirect_stdout(None):
        plain = Job(cluster, s3, folder / "plain")
        expected = plain.run(partial(undisturbed, name, steps, str(folder / "shared"))).weights
    with FaultProxy(s3.port) as proxy:
        job, done = Job(cluster, s3, folder / "chaos"), Counter()
        job.through(proxy)
        chaos = Chaos(job, proxy, name, steps, draws)
        try:
            job.signal("0")
            for number, fault in enumerate(draws.choices(*zip(*weights.items(), strict=True), k=faults), 1):
                done[kind := chaos.stretch(number, fault)] += 1
                say(f"{name}, fault {number}: {kind}")
            with redirect_stdout(None):
                actual = chaos.running.succeeded().weights
        except (AssertionError, TimeoutError, BridgeError):
            print(chaos.running.log[-8000:])
            raise
        finally:
            job.close()
    lines = {"resumes": "Resuming", "damaged": "DAMAGED", "bests replaced": "is damaged or lost"}
    lines |= {"exact replays": "repeated exactly", "divergences": "diverged"}
    done.update({title: sum(len(each.lines(text)) for each in job.submissions) for title, text in lines.items()})
    done.update({"steps": steps, "steps taken": sum(len(each.steps) for each in job.submissions)})
    return done, actual == expected and job.store.latest().step == steps and not done["divergences"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(map(repr, JOBS))} (default: all)")
    parser.add_argument("--faults", type=int, default=50, help="for the main job")
    parser.add_argument("--kills", type=int, default=1, help="for each other job")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.jobs) - JOBS.keys():
        parser.error(f"there is no job {unknown.pop()!r}")
    os.environ.update(AWS_ENV)
    began, draws, failed = time.monotonic(), random.Random(options.seed), []

    def say(text):
        print(f"[{time.monotonic() - began:4.0f} s] {text}", flush=True)

    with tempfile.TemporaryDirectory() as scratch, S3Server(scratch) as s3:
        (file := Path(scratch, "credentials")).write_text(CREDENTIALS)
        cluster = Cluster(env={"AWS_SHARED_CREDENTIALS_FILE": str(file)})
        del cluster.env["AWS_ACCESS_KEY_ID"], cluster.env["AWS_SECRET_ACCESS_KEY"]
        with cluster:
            for name in options.jobs or JOBS:
                faults = options.faults if name == "main" else options.kills
                done, is_right = run(name, faults, draws, cluster, s3, Path(scratch, name), say)
                say(f"{name}: {dict(done)}")
                failed += [] if is_right else [name]
    if failed:
        sys.exit(f"FAILED: these did not end as an undisturbed run does: {', '.join(failed)}.")
    print(f"Seed {options.seed}: all final weights equal an undisturbed run's, bit for bit.")


if __name__ == "__main__":
    from harness import chaos  # so that workers import the jobs by name

    chaos.main()
