import pytest

from harness.cluster import Cluster
from harness.jobs.lightning_recipes import ENV
from tests.job_fixtures import job, jobs  # noqa: F401


@pytest.fixture(scope="package")
def cluster():
    with Cluster(env={**ENV, "WARM_PACKAGE": "1"}) as started:
        yield started
