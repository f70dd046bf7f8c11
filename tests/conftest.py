import os

import pytest

from harness.s3 import AWS_ENV, S3Server

for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(AWS_ENV)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"cluster", "kubectl"} & set(item.fixturenames):
            item.add_marker(pytest.mark.cluster)
        if item.get_closest_marker("cluster") and item.config.pluginmanager.has_plugin("xdist"):
            item.add_marker(pytest.mark.xdist_group("cluster"))
