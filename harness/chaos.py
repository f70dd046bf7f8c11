"""`make chaos`: a real job under seeded random faults must end with an undisturbed run's weights."""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout, suppress

from harness.cluster import Cluster
from harness.jobs.job import Job
from harness.jobs.recipes import build
from harness.jobs.worker import On, node_number, note, train, wait_for_signal
from harness.proxy import FaultProxy
from harness.s3 import AWS_ENV, S3Server, wait_until
from ray_ckpt_bridge import BridgeError, RayTrainReportCallback

STEPS_PER_FAULT = 4
NETWORK = ["reset", "stall", "500", "503", "lost_reply"]
WEIGHTS = {"network": 8, "outage": 2, "worker": 4, "damage": 2, "driver": 1, "node": 1}


class Chaos:
    """Lets the job go on for a few steps and one or two saves at a time, and breaks something in each stretch."""

    def __init__(self, job, proxy, faults, seed):
        self.job, self.proxy, self.random = job, proxy, random.Random(seed)
        self.steps = (faults + 1) * STEPS_PER_FAULT
        self.submit()

    def submit(self):
        steps = self.steps

        def work():
            def gate(control):
                step = trainer.state.global_step
                if step % STEPS_PER_FAULT == 0:
                    wait_for_signal(str(step))

            note("process", [os.getpid(), node_number()])
            trainer = build(max_steps=steps, save_steps=3)
            train(trainer, RayTrainReportCallback(timeout=20), On("step_begin", None, gate))

        self.running = self.job.submit(work, prepare=True, max_failures=-1, retention={"num_to_keep": 4})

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
        time.sleep(self.random.uniform(0, 0.8))
        getattr(self, fault)()
        return fault

    def victim(self):
        return self.running.notes("process", rank=self.random.randrange(2))[-1]

    def outage(self):
        self.proxy.down()
        time.sleep(self.random.uniform(1, 6))
        self.proxy.up()

    def worker(self):
        starts = len(self.running.notes("process"))
        with suppress(ProcessLookupError):
            os.kill(self.victim()[0], signal.SIGKILL)
        wait_until(lambda: len(self.running.notes("process")) >= starts + 2, "a restart")

    def node(self):
        starts = len(self.running.notes("process"))
        self.job.cluster.kill(self.victim()[1])
        self.job.cluster.heal()
        wait_until(lambda: len(self.running.notes("process")) >= starts + 2, "a restart")

    def driver(self, meanwhile=lambda: None):
        processes = [pid for pid, _ in self.running.notes("process")]
        self.running.kill()
        wait_until(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in processes), "the workers to go")
        meanwhile()
        self.job.cluster.wipe()
        self.submit()

    def damage(self):
        def flip_a_bit():
            store = self.job.store
            intact = [found for found in store.list() if found.usable and not store.verify(found)]
            if len(intact) > 1:
                entry = self.random.choice(intact[-1].contents.files)
                key = f"{self.job.prefix}/run/{intact[-1].name}/checkpoint/{entry.path}"
                data = bytearray(self.job.s3.read(key))
                data[self.random.randrange(len(data))] ^= 1
                self.job.s3.write(key, bytes(data))

        self.driver(flip_a_bit)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    os.environ.update(AWS_ENV)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, S3Server(folder) as s3, Cluster() as cluster:
        steps = (options.faults + 1) * STEPS_PER_FAULT
        with redirect_stdout(None):
            plain = Job(cluster, s3, f"{folder}/plain")
            expected = plain.run(lambda: train(build(max_steps=steps, save_strategy="no"), prepare=None)).weights
        with FaultProxy(s3.port) as proxy:
            job = Job(cluster, s3, f"{folder}/chaos")
            job.through(proxy)
            chaos, done = Chaos(job, proxy, options.faults, options.seed), Counter()
            try:
                job.signal("0")
                for number, fault in enumerate(
                    chaos.random.choices(*zip(*WEIGHTS.items(), strict=True), k=options.faults), 1
                ):
                    done[name := chaos.stretch(number, fault)] += 1
                    print(f"[{time.monotonic() - began:4.0f} s] fault {number}: {name}", flush=True)
                with redirect_stdout(None):
                    actual = chaos.running.succeeded().weights
            except (AssertionError, TimeoutError, BridgeError):
                print(chaos.running.log[-8000:])
                raise
            finally:
                job.close()
        resumes, fallbacks = (
            sum(len(each.lines(text)) for each in job.submissions) for text in ("Resuming", "DAMAGED")
        )
        taken = sum(len(each.steps) for each in job.submissions)
    print(f"Seed {options.seed}: {dict(done.most_common())}")
    print(f"{resumes} resumes, {fallbacks} fallbacks, {taken} steps taken for {steps}")
    if actual != expected:
        sys.exit("FAILED: the final weights differ from an undisturbed run's.")
    print("The final weights equal an undisturbed run's, bit for bit.")


if __name__ == "__main__":
    main()
