import pytest

from harness.cluster import Nodes
from tests.job_fixtures import cluster, job, jobs  # noqa: F401


@pytest.fixture(scope="session")
def nodes():
    with Nodes() as started:
        yield started
