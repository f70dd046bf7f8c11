"""Jobs on machines with their own addresses, host names and disks. Each module asserts its own outcome."""

import os

import pytest

from harness.machines import run_among_machines
from tests.needs import need, need_programs


@pytest.mark.cluster
@pytest.mark.parametrize("module", ["main_job", "rehearsal", "elastic_rehearsal", "without_a_token"])
def test_on_real_namespaces(module):
    need(os.geteuid() == 0, "root, for network namespaces")
    need_programs("ip", "minio", "kustomize", "weed", "wget")
    run_among_machines(f"tests.deploy.{module}")
