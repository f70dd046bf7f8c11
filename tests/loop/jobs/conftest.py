import pytest

from harness.cluster import Cluster
from tests.job_fixtures import job, jobs, proxy  # noqa: F401


@pytest.fixture(scope="package")
def cluster():
    with Cluster(env={"WARM_TRANSFORMERS": "0"}) as started:
        yield started
