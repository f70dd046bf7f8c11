import pytest

from harness.cluster import Cluster
from harness.jobs.lightning_recipes import ENV
from tests.job_fixtures import job, jobs  # noqa: F401


@pytest.fixture(scope="package")
def cluster():
    with Cluster(env=ENV) as started:
        yield started
