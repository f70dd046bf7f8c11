"""Fixtures for tests that train.

A test's jobs run on Ray if it is marked `cluster`, and else on ranks that are forked without Ray, which start far
sooner. A package that imports these fixtures shares one Ray cluster.
"""

from functools import cache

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
    with Cluster(env={"WARM_PACKAGE": "1"}) as started:
        yield started


@pytest.fixture
def jobs(request, s3, tmp_path):
    """Makes runs on nodes that are all there, with empty disks."""
    nodes = request.getfixturevalue("cluster" if request.node.get_closest_marker("cluster") else "nodes")
    nodes.renew()
    made = []

    def make(name="run"):
        made.append(Job(nodes, s3, tmp_path / f"job{len(made)}", name))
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


@pytest.fixture(scope="session")
def once(s3, tmp_path_factory):
    """Makes a function of a new job run only once for each set of nodes."""

    @cache
    def result(nodes, function):
        found = function(Job(nodes, s3, tmp_path_factory.mktemp(function.__name__)))
        nodes.wipe()
        return found

    return result


def _train_plainly(job):
    return job.run(lambda: train(build(), prepare=None)).weights


@pytest.fixture
def uninterrupted(job, once):
    """The final weights of the default recipe on two workers, under a Trainer that this package never touched."""
    return once(job.cluster, _train_plainly)


def _stop_after_step_8(job):
    def work():
        train(build(), RayTrainReportCallback(background=False), On("step_begin", 9, lambda control: wait_and_fail()))

    def wait_and_fail():
        if ray.is_initialized():
            ray.train.get_all_reported_checkpoints()
        raise RuntimeError("stopped on purpose")

    assert "stopped on purpose" in job.fail(work).error
    assert job.steps() == [4, 8]
    return job


@pytest.fixture
def begun(job, once):
    """A run of the default recipe with commits of steps 4 and 8, which were reported, and empty disks."""
    job.copy_from(once(job.cluster, _stop_after_step_8))
    return job
