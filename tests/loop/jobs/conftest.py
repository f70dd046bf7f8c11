import pytest

from harness.cluster import Cluster, Nodes
from tests.job_fixtures import job, jobs, proxy  # noqa: F401

ENV = {"WARM_TRANSFORMERS": "0", "WARM_PACKAGE": "1"}


@pytest.fixture(scope="package")
def cluster():
    with Cluster(env=ENV) as started:
        yield started


@pytest.fixture(scope="session")
def nodes():
    with Nodes(env=ENV) as started:
        yield started
