"""One run name, and the jobs that are submitted under it."""

import json
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from ray import cloudpickle

from harness.cluster import kill_tree
from harness.s3 import wait_until
from ray_ckpt_bridge import CheckpointStore

DEFAULTS = {
    "workers": 2,
    "per_node": 1,
    "scaling": {},
    "gpu": False,
    "max_failures": 0,
    "retention": {},
    "prepare": False,
    "snapshots": False,  # a job that is about the store alone runs as with snapshot_every=None
    "filesystem": None,
    "datasets": None,
    "dataset_config": None,
    "runtime_env": None,
    "launch": None,  # is given a function that builds the TorchTrainer
    "after": None,  # is given the Result, on the driver
}
WITHOUT_RAY = {"workers", "per_node", "max_failures", "storage", "resized"}  # the settings that mean something there


def run_in(store):
    """Train V1 keeps a run in its trial's folder, whose name ends in the time."""
    trials = [name for name in store.remote.children() if name.startswith("TorchTrainer_")]
    return CheckpointStore.over(store.remote.below(max(trials, key=lambda name: name[-19:]))) if trials else store


class Job:
    def __init__(self, cluster, s3, folder, name="run"):
        self.cluster, self.s3, self.folder, self.name = cluster, s3, Path(folder), name
        self.move_to(s3.new_prefix())
        self.submissions = []
        self.folder.mkdir(parents=True, exist_ok=True)

    def move_to(self, prefix):
        self.prefix, self.storage, self.uri = prefix, self.s3.uri(prefix), self.s3.uri(f"{prefix}/{self.name}")

    @property
    def store(self):
        return run_in(CheckpointStore(self.uri))

    def steps(self, status="committed"):
        return [found.step for found in self.store.list() if found.status == status]

    def key(self, step, path=""):
        return f"{self.prefix}/{self.name}/{self.store.get(step).name}/{path}"

    def files(self, step):
        return sorted(entry.path for entry in self.store.get(step).contents.files)

    def damage(self):
        return [problem for found in self.store.list() for problem in self.store.verify(found)]

    def local_folders(self):
        """The Trainer's folders on each node."""
        disks = (self.cluster.disk(node) for node in self.cluster.nodes)
        return [sorted(path.name for path in disk.glob("out/*checkpoint-*")) for disk in disks]

    def copy_from(self, other):
        for key in self.s3.keys(other.prefix):
            self.s3.write(key.replace(other.prefix, self.prefix), self.s3.read(key))

    def through(self, proxy):
        self.storage = self.s3.uri(self.prefix, proxy.port)

    def submit(self, work, **settings):
        submission = Submission(self, work, settings)
        self.submissions.append(submission)
        return submission

    def run(self, work, **settings):
        return self.submit(work, **settings).succeeded()

    def fail(self, work, **settings):
        return self.submit(work, **settings).failed()

    def signal(self, name):
        """Let workers that wait for this name go on."""
        (self.folder / f"signal-{name}").touch()

    def close(self):
        for submission in self.submissions:
            submission.kill()


class Submission:
    def __init__(self, job, work, settings):
        if not job.cluster.has_ray:
            needs_ray = settings.keys() - WITHOUT_RAY or settings.get("max_failures", 0) < 0
            assert not needs_ray, f"Only Ray knows {settings}: mark this test `cluster`"
        driver = Path(__file__).with_name("driver.py" if job.cluster.has_ray else "local_driver.py")
        self.job, self._id = job, str(len(job.submissions))
        self._spec = job.folder / f"submission-{self._id}.pickle"
        spec = {**DEFAULTS, "name": job.name, "storage": job.storage, "run": job.uri, **settings}
        self._spec.write_bytes(
            cloudpickle.dumps({**spec, "work": work, "folder": str(job.folder), "submission": self._id})
        )
        with open(self._spec.with_suffix(".log"), "w") as log:
            self.process = subprocess.Popen(
                job.cluster.on(0, [sys.executable, driver, self._spec]),
                cwd=job.cluster.disk(0),
                env=job.cluster.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return self._spec.with_suffix(".log").read_text(errors="replace")

    def lines(self, text=""):
        """What the package logged."""
        return [
            line.partition("[ray-ckpt] ")[2] for line in self.log.splitlines() if "[ray-ckpt] " in line and text in line
        ]

    def notes(self, kind, rank=None):
        """The values that workers noted, by rank and then in order."""
        path = self.job.folder / f"notes-{self._id}"
        rows = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
        return [
            value for what, by, value in sorted(rows, key=lambda row: row[1]) if what == kind and rank in (None, by)
        ]

    @property
    def weights(self):
        """The digest of the final weights, which all ranks must share."""
        digests = set(self.notes("weights"))
        assert len(digests) == 1, digests
        return digests.pop()

    @property
    def expected(self):
        [digest] = set(self.notes("expected"))
        return digest

    @property
    def steps(self):
        return self.notes("step", rank=0)

    @property
    def kept(self):
        """The steps of the checkpoints that Ray lists, or without Ray of those that were reported."""
        return [int(name.partition("_step")[2][:8]) for name, _ in self.result["kept"] if "_step" in name]

    def wait_for(self, condition, what="the job to get there"):
        wait_until(lambda: condition() or self.process.poll() is not None, what, 180)
        assert condition(), f"The job ended before {what}:\n{self.log[-6000:]}"

    def preempt(self, notice, loss):
        """Rank 1's node gets notice while the workers wait for one signal, and goes while they wait for the other.

        They must have noted their `node`. Returns the only step that was committed by then.
        """
        job = self.job
        self.wait_for(lambda: len(self.notes("waiting")) == 2)
        node_id, node = self.notes("node", rank=1)[0]
        try:
            job.cluster.drain(node_id, 120)
            time.sleep(1)
            job.signal(notice)
            self.wait_for(lambda: loss in self.notes("waiting"))
            [saved] = job.steps()
        finally:
            job.cluster.kill(node)
        job.cluster.heal()
        job.signal(loss)
        return saved

    def wait(self, timeout=300, quietly=False):
        try:
            self.process.wait(timeout)
        finally:
            if not quietly:
                print(self.log)
        self.result = json.loads(self._spec.with_suffix(".json").read_text())
        self.error = self.result.get("error")
        return self

    def succeeded(self, timeout=300, quietly=False):
        assert not self.wait(timeout, quietly).error, "\n".join([*self._crashes(), self.error])
        return self

    def _crashes(self):
        """Ray's error tells only of the last death, which may be one that the test staged."""
        return re.findall(r"\*\*\* SIG.*|PC: @.*", self.log)[:2]

    def failed(self):
        assert self.wait().error, "The job succeeded"
        return self

    def kill(self):
        """The controller goes first. If it outlived the driver, it could see its workers die and ask for new ones,
        and Ray never frees a placement group that was made after its job ended."""
        if self.process.poll() is not None:
            return
        for pid in set(re.findall(r"\(TrainController pid=(\d+)", self.log)):
            with suppress(psutil.NoSuchProcess):
                if (controller := psutil.Process(int(pid))).name().startswith("ray::TrainCont"):
                    controller.kill()
        kill_tree(self.process)
