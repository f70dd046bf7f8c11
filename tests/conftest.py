import gc
import os

import pytest

from harness.cluster import Nodes
from harness.s3 import AWS_ENV, S3Server

for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(AWS_ENV)
os.environ.update(  # the trackers call nobody
    DO_NOT_TRACK="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_MODE="offline",
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL="http://127.0.0.1:9",
    **{f"WANDB_X_DISABLE_{each}": "true" for each in ("STATS", "META", "MACHINE_INFO")},
)
os.environ["OMP_NUM_THREADS"] = "1"  # the models are tiny, and torch's idle threads spin on cores that others need
os.environ["GC_THRESHOLD"] = "50000"  # at Python's 700, the collector takes a tenth of each import of torch
gc.set_threshold(int(os.environ["GC_THRESHOLD"]))


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3"), env={"MINIO_SCANNER_SPEED": "slowest"}) as server:
        yield server


@pytest.fixture(scope="session")
def nodes():
    with Nodes(env={"WARM_LIGHTNING": "1", "WARM_PACKAGE": "1"}) as started:
        yield started


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that need a cluster stay in one process. So do a file's other tests, which share its fixtures."""
    for item in items:
        if {"cluster", "kubectl"} & set(item.fixturenames):
            item.add_marker(pytest.mark.cluster)
        if item.get_closest_marker("cluster") or {"jobs", "nodes"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if config.pluginmanager.has_plugin("xdist"):
            group = "cluster" if item.get_closest_marker("cluster") else f"{item.path.parent.name}.{item.path.stem}"
            item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    """The one process that runs the clusters' tests takes longest, and waits much. The others fill those waits."""
    if hasattr(item.config, "workerinput") and not item.get_closest_marker("cluster"):
        os.nice(max(0, 5 - os.nice(0)))


def pytest_collection_finish():
    gc.freeze()  # every train() collects garbage, and would spend most of its time on the libraries' objects
