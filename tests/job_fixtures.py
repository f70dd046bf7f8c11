"""Fixtures for tests that train. A package that imports them shares one cluster."""

import pytest
import ray.train

from harness.cluster import Cluster
from harness.jobs.job import Job
from harness.jobs.recipes import build
from harness.jobs.worker import On, train
from harness.proxy import FaultProxy
from ray_ckpt_bridge import RayTrainReportCallback


@pytest.fixture(scope="package")
def cluster():
    with Cluster() as started:
        yield started


@pytest.fixture
def jobs(cluster, s3, tmp_path):
    """Makes runs on a whole cluster with empty disks."""
    cluster.heal()
    cluster.wipe()
    cluster.forget_old_logs()
    made = []

    def make(name="run"):
        made.append(Job(cluster, s3, tmp_path / f"job{len(made)}", name))
        return made[-1]

    yield make
    for job in made:
        job.close()


@pytest.fixture
def job(jobs):
    return jobs()


@pytest.fixture
def proxy(job, s3):
    """Stands between `job` and its store."""
    with FaultProxy(s3.port) as started:
        job.through(started)
        yield started


@pytest.fixture(scope="package")
def uninterrupted(cluster, s3, tmp_path_factory):
    """The final weights of the default recipe on two workers, under a Trainer that this package never touched."""
    cluster.heal()
    return Job(cluster, s3, tmp_path_factory.mktemp("plain")).run(lambda: train(build(), prepare=None)).weights


@pytest.fixture(scope="package")
def stopped_after_step_8(cluster, s3, tmp_path_factory):
    def work():
        train(build(), RayTrainReportCallback(background=False), On("step_begin", 9, lambda control: wait_and_fail()))

    def wait_and_fail():
        ray.train.get_all_reported_checkpoints()
        raise RuntimeError("stopped on purpose")

    cluster.heal()
    job = Job(cluster, s3, tmp_path_factory.mktemp("begun"))
    job.fail(work)
    assert job.steps() == [4, 8]
    return job


@pytest.fixture
def begun(stopped_after_step_8, job):
    """A run of the default recipe with commits of steps 4 and 8, which Ray lists, and empty disks."""
    job.copy_from(stopped_after_step_8)
    return job
