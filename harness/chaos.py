"""`make chaos`: real jobs under seeded random faults must end with an undisturbed run's weights."""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import redirect_stdout, suppress
from pathlib import Path

import psutil
import ray

from harness.agents import lie
from harness.cluster import Cluster
from harness.jobs import lightning_recipes, snapshots
from harness.jobs.chaos_jobs import GROUPS, JOBS
from harness.jobs.cues import node_number, note, wait_for_signal
from harness.jobs.job import Job
from harness.jobs.resizing import TOLERANCE, by_step, distance
from harness.proxy import FaultProxy
from harness.s3 import AWS_ENV, KEY, SECRET, S3Server, wait_until
from ray_ckpt_bridge import BridgeError
from ray_ckpt_bridge.cluster.agent import client
from ray_ckpt_bridge.core.interval import Interval
from ray_ckpt_bridge.engine import triggers
from ray_ckpt_bridge.state.staging import stager
from ray_ckpt_bridge.store.backends.backend import join

STEPS_PER_FAULT, SAVE_STEPS = 4, 3
NETWORK = ["reset", "stall", "500", "503", "lost_reply"]
KILLS = {"worker": 4, "damage": 2, "driver": 1, "node": 1}
SNAPSHOTS = {"twice": 1, "mid_snapshot": 1, "both_holders": 2, "flipped_copy": 3, "notice_on_all": 1}
WEIGHTS = {
    "network": 8,
    "outage": 2,
    "credentials": 2,
    **KILLS,
    "damaged_best": 2,
    "damaged_manifest": 1,
    "copied_in": 1,
    "agent": 2,
    "lying_peer": 2,
    **SNAPSHOTS,
}
FAULTS = {"main": 80, "layouts": 7, "resizes": 8, "loops": 10, "lightning": 7, "recipes": 1}  # for each job
RANKED = {"num_to_keep": 4, "checkpoint_score_attribute": "eval_score", "checkpoint_score_order": "min"}
CREDENTIALS = f"[default]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n"


def weights_for(group, kinds):
    if kinds:
        return dict.fromkeys(kinds, 1)
    usual = {name: weight for name, weight in WEIGHTS.items() if name != "damaged_best"}
    return {"main": WEIGHTS, "resizes": {**KILLS, "resize": 12}, "recipes": KILLS}.get(group, usual)


def _kill(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()


class Chaos:
    """Lets a job go on for a few steps and one or two saves at a time, and breaks something in each stretch."""

    def __init__(self, job, proxy, name, steps, draws):
        self.job, self.proxy, self.name, self.steps, self.random = job, proxy, name, steps, draws
        self.workers = 2
        self.submit()

    def submit(self, lying=False):
        name, steps = self.name, self.steps

        def gate(step):
            time.sleep(0.1)  # in which some snapshots end, and others do not
            if step % STEPS_PER_FAULT == 0 and step + STEPS_PER_FAULT <= steps:
                wait_for_signal(str(step))

        def work():
            note("process", [os.getpid(), node_number()])
            note("node", ray.get_runtime_context().get_node_id())
            Interval.is_due, triggers._ASK_EVERY = lambda self, now: True, 0
            client.LARGE, stager.WORTH_A_FORECAST, stager.WORTH_TAKING_OVER = 1, 0, 1  # as if the model were large
            if lying:
                lie()
            JOBS[name](steps, SAVE_STEPS, gate, ours=True)

        retention = RANKED if name == "main" else {"num_to_keep": 4}
        self.running = self.job.submit(
            work,
            prepare=True,
            snapshots=True,
            max_failures=-1,
            retention=retention,
            workers=self.workers,
            per_node=1 + (self.workers > 2),
        )

    def stretch(self, number, fault):
        start = number * STEPS_PER_FAULT
        self.running.wait_for(lambda: str(start) in self.running.notes("waiting"), f"step {start}")
        if fault == "network":
            kind = self.random.choice(NETWORK)
            rule = self.proxy.inject(kind, "PUT", times=self.random.randint(1, 3), skip=self.random.randrange(6))
            self.job.signal(str(start))
            rule.wait()
            return kind
        if fault in SNAPSHOTS:
            getattr(self, fault)(lambda: self.job.signal(str(start)))
            return fault
        self.job.signal(str(start))
        if fault != "credentials":
            time.sleep(self.random.uniform(0, 0.8))
        getattr(self, fault)()
        return fault

    def victim(self):
        return self.running.notes("process", rank=self.random.randrange(self.workers))[-1]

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

    def worker(self, then=lambda: None):
        starts = len(self.running.notes("process"))
        with suppress(ProcessLookupError):
            os.kill(self.victim()[0], signal.SIGKILL)
        then()
        self.wait_for_a_restart(starts)

    def node(self, *nodes, then=lambda: None):
        starts = len(self.running.notes("process"))
        for node in nodes or [self.victim()[1]]:
            self.job.cluster.kill(node)
        then()
        self.job.cluster.heal()
        self.wait_for_a_restart(starts)

    def agents(self, node=None):
        """This cluster's, whose workers are all forked from its warm server."""

        def find():
            found, cluster = [], self.job.cluster
            for each in psutil.Process(cluster.processes["warm"].pid).children():
                with suppress(psutil.NoSuchProcess):
                    is_there = node is None or Path(each.cwd()) == cluster.disk(node)
                    found += [each] * (is_there and each.name().startswith("ray::Checkpoint"))
            return found

        return find() if node else wait_until(find, "an agent")

    def agent(self):
        _kill(self.random.choice(self.agents()))

    # These begin while the workers wait, with the last snapshot taken. `go_on` lets them train.

    def twice(self, go_on):
        """Rank 0's node, so that the ranks move; and then a worker of the next attempt."""
        time.sleep(0.5)
        self.node(self.running.notes("process", rank=0)[-1][1])
        time.sleep(self.random.uniform(0, 3))
        self.worker(then=go_on)

    def mid_snapshot(self, go_on):
        """The node's agent stands still, so that the next save is not whole when that node goes."""
        time.sleep(0.5)
        stopped = self.agents(node := self.victim()[1])
        for each in stopped:
            each.suspend()
        go_on()
        time.sleep(0.5)
        self.node(node, then=lambda: [*map(_kill, stopped)])

    def both_holders(self, go_on):
        for each in self.agents():
            _kill(each)
        self.worker(then=go_on)

    def flipped_copy(self, go_on):
        time.sleep(0.5)
        with suppress(OSError, IndexError):  # the snapshot was dropped just then
            snapshots.flip_a_bit(self.random.choice(self.agents()))
        self.worker(then=go_on)

    def notice_on_all(self, go_on):
        for rank in range(self.workers):
            self.job.cluster.drain(self.running.notes("node", rank=rank)[-1], 120)
        go_on()
        time.sleep(self.random.uniform(0, 1.5))
        self.node(*self.job.cluster.nodes)

    def lying_peer(self):
        """One node keeps its disk, and flips a bit in each block that it gives the other."""
        self.driver(empty=[self.random.choice(self.job.cluster.nodes)], lying=True)

    def wait_for_a_restart(self, starts):
        def has_restarted():
            return (
                len(self.running.notes("process")) >= starts + self.workers or self.running.process.poll() is not None
            )

        wait_until(has_restarted, "a restart")

    def driver(self, meanwhile=lambda intact: None, empty=(), lying=False):
        """`meanwhile` is given the intact checkpoints, if there are enough to lose one."""
        processes = [pid for pid, _ in self.running.notes("process")]
        self.running.kill()
        wait_until(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in processes), "the workers to go")
        store = self.job.store
        intact = [found for found in store.list() if found.usable and not store.verify(found)]
        if len(intact) > 1:
            meanwhile(intact)
        self.job.cluster.wipe(*empty)
        self.submit(lying)

    def resize(self):
        self.workers = self.random.choice([count for count in (1, 2, 3) if count != self.workers])
        self.driver()

    def flip_a_bit(self, found, path):
        key = f"{self.job.prefix}/run/{found.name}/{path}"
        data = bytearray(self.job.s3.read(key))
        data[self.random.randrange(len(data))] ^= 1
        self.job.s3.write(key, bytes(data))

    def damage(self):
        def harm(intact):
            saved = intact[-1].contents
            self.flip_a_bit(
                intact[-1], join(saved.folder, self.random.choice([each for each in saved.files if each.size]).path)
            )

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


def run(group, name, faults, draws, cluster, s3, folder, say, kinds):
    """Returns what was done, and whether the job ended as it should."""
    steps = -(-(faults + 1) * STEPS_PER_FAULT // SAVE_STEPS) * SAVE_STEPS
    weights = weights_for(group, kinds)
    cluster.renew()
    with redirect_stdout(None):
        plain = Job(cluster, s3, folder / "plain")
        expected = plain.run(lambda: JOBS[name](steps, SAVE_STEPS, lambda step: None, ours=False))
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
                actual = chaos.running.succeeded()
        except (AssertionError, TimeoutError, BridgeError):
            print(chaos.running.log[-8000:])
            raise
        finally:
            job.close()
    lines = {"resumes": "Resuming", "damaged": "DAMAGED", "bests replaced": "is damaged or lost"}
    lines |= {"exact replays": "repeated exactly", "divergences": "diverged"}
    lines |= {"agents missed": "agent failed", "peers dropped": "did not come intact"}
    lines |= {
        "from snapshots": "a snapshot, which came",
        "from cut uploads": "was cut short",
        "passed over": "Passing over",
    }
    lines |= {"snapshots ended": "checkpoints alone"}
    done.update({title: sum(len(each.lines(text)) for each in job.submissions) for title, text in lines.items()})
    done.update({"steps": steps, "steps taken": sum(len(each.steps) for each in job.submissions)})
    if group == "resizes":
        rows = {step: each for done in job.submissions for step, each in by_step(done.notes("rows")).items()}
        is_same = distance(plain.folder / "weights", job.folder / "weights") < TOLERANCE
        is_same &= {step: {*each} for step, each in rows.items()} == {
            step: {*each} for step, each in by_step(expected.notes("rows")).items()
        }
    else:
        is_same = set(actual.notes("weights")) == set(expected.notes("weights")) != set()
    return done, is_same and job.store.latest().step == steps and not done["divergences"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(map(repr, GROUPS | JOBS))} (default: all)")
    parser.add_argument("--faults", type=int, help=f"for each job (default: {FAULTS})")
    parser.add_argument("--kinds", nargs="+", choices=WEIGHTS, help="only these faults")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.jobs) - (GROUPS | JOBS).keys():
        parser.error(f"there is no job {unknown.pop()!r}")
    os.environ.update(AWS_ENV)
    began, draws, failed = time.monotonic(), random.Random(options.seed), []

    def say(text):
        print(f"[{time.monotonic() - began:4.0f} s] {text}", flush=True)

    with tempfile.TemporaryDirectory() as scratch, S3Server(scratch) as s3:
        (file := Path(scratch, "credentials")).write_text(CREDENTIALS)
        cluster = Cluster(env={"AWS_SHARED_CREDENTIALS_FILE": str(file), **lightning_recipes.ENV})
        del cluster.env["AWS_ACCESS_KEY_ID"], cluster.env["AWS_SECRET_ACCESS_KEY"]
        with cluster:
            for group, jobs in GROUPS.items():
                total = Counter()
                for name in (name for name in jobs if not options.jobs or {name, group} & {*options.jobs}):
                    faults = options.faults or FAULTS[group]
                    try:
                        done, is_right = run(
                            group, name, faults, draws, cluster, s3, Path(scratch, name), say, options.kinds
                        )
                    except (AssertionError, TimeoutError, BridgeError):
                        traceback.print_exc()
                        done, is_right = Counter(), False
                        cluster.heal()
                    total += done + Counter(faults=faults, jobs=1)
                    failed += [] if is_right else [name]
                    say(f"{name}: {'as undisturbed' if is_right else 'FAILED'}")
                if total:
                    say(f"== {group}: {dict(total)}")
    if failed:
        sys.exit(f"FAILED: these did not end as an undisturbed run does: {', '.join(failed)}.")
    print(f"Seed {options.seed}: all final weights equal an undisturbed run's: bit for bit, or to rounding if resized.")


if __name__ == "__main__":
    from harness import chaos  # so that workers import the jobs by name

    chaos.main()
