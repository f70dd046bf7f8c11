import pytest

from tests.jobs.job import Job
from tests.support.cluster import Cluster
from tests.support.proxy import FaultProxy


@pytest.fixture(scope="package")
def cluster():
    with Cluster() as started:
        yield started


@pytest.fixture
def jobs(cluster, s3, tmp_path):
    """Makes runs on a whole cluster with empty disks."""
    cluster.heal()
    cluster.wipe()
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
    from tests.jobs.recipes import build
    from tests.jobs.worker import train

    cluster.heal()
    return Job(cluster, s3, tmp_path_factory.mktemp("plain")).run(lambda: train(build(), prepare=None)).weights
