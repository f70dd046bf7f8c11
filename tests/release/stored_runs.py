"""The runs that commit bf25e56 stored, and their jobs on today's code. tests/fixtures/bf25e56/README.md has more."""

import shutil
import sys
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from harness.jobs.cues import note, whole_state

FIXTURES = Path(__file__).parents[1] / "fixtures/bf25e56"
sys.path.append(str(FIXTURES.parent))

from bf25e56 import jobs  # noqa: E402
from bf25e56.common import STEPS  # noqa: E402


def copy_to_folder(name, parent):
    return shutil.copytree(FIXTURES / "runs" / name, parent / name)


def copy_to_store(name, s3, prefix):
    for file in (FIXTURES / "runs" / name).rglob("*"):
        if file.is_file():
            s3.write(f"{prefix}/{file.relative_to(FIXTURES / 'runs').as_posix()}", file.read_bytes())


def assert_uninterrupted(weights, name, step=STEPS):
    expected = load_file(FIXTURES / f"weights/{name}-{step}.safetensors")
    torch.testing.assert_close(weights, expected, rtol=0, atol=jobs.TOLERANCE)


def train(name, **options):
    """Returns the steps that were taken, the weights after the last one, and what the job returned."""
    steps, weights = [], {}

    def after_step(step, live):
        steps.append(step)
        if step == STEPS:
            weights.update({key: each.detach().clone() for key, each in whole_state(live.model).items()})

    returned = jobs.train(name, after_step, **options)
    return steps, weights, returned


def resume_in_process(run):
    """`run` is a folder with a copy of a run of one worker. Returns the steps taken, and the final weights."""
    if run.name.endswith("loop"):
        return train(run.name, output_dir=run)[:2]
    from ray_ckpt_bridge.cluster.hosts.local import LocalHost
    from ray_ckpt_bridge.cluster.run import hosted_by

    with hosted_by(LocalHost(run)):
        return train(run.name, output_dir=str(run.parent / "out"))[:2]


def _resume_on_a_worker(name):
    if name == "trainer-fsdp":
        from harness.jobs.recipes import allow_fsdp_on_cpus

        allow_fsdp_on_cpus()
    steps, weights, trainer = train(name)
    assert_uninterrupted(weights, name)
    if name == "trainer-ddp":
        assert_uninterrupted(whole_state(trainer.model), name, step=4)
    note("steps", steps)


def assert_resumes_on_ray(job):
    """The stored run of this job's name goes on from its newest checkpoint, to the weights of an uninterrupted run."""
    stored = jobs.JOBS[job.name]
    copy_to_store(job.name, job.s3, job.prefix)

    done = job.run(
        partial(_resume_on_a_worker, job.name), workers=stored.workers, retention=stored.retention, prepare=True
    )

    assert done.notes("steps") == [[*range(stored.stops_after + 1, STEPS + 1)]] * stored.workers
    assert done.lines("nothing to be compared with"), "That release's record of the next steps has other digests"
    assert [line for line in done.lines("WARNING") if "Libraries changed" not in line] == []
    assert (job.store.latest().step, job.damage()) == (STEPS, [])
    return done
