"""Older releases of Transformers and Ray, each in the environment that `make stacks` builds."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.cluster import ROOT
from tests.needs import need, some_on_ray

pytestmark = pytest.mark.slow

CASES = {
    "transformers-4.25.1": "rotation or exact",
    "transformers-4.36.0": "shared_disk or exact",
    "transformers-4.37.2": "swapped or early_stopping or fp16",
    "transformers-4.38.2": "refused or exact",
    "transformers-4.57.6": "exact or ray_data",
    "ray-2.9.3": "swapped or exact or ray_data",
    "torch-1.12.1": "exact or single_worker or zero3 or test_tcpstore_api",
}
OLDER_RAYS = ("transformers-4.57.6", "ray-2.9.3", "torch-1.12.1")  # the others' Ray is the one that all tests use


def python_of(stack):
    python = Path(os.environ.get("STACKS_DIR", ROOT / ".venvs"), stack, "bin/python")
    need(python.exists(), "the environments of `make stacks`, one of which needs micromamba")
    return python


@pytest.mark.parametrize("stack", some_on_ray(CASES, *OLDER_RAYS))
def test_a_stack(stack):
    python = python_of(stack)
    command = [
        python,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "tests/state/test_tcpstore_api.py",
        "tests/stacks/cases/older.py",
        "-k",
        CASES[stack],
    ]
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "STACK_ON_RAY": str(int(stack in OLDER_RAYS))}
    assert subprocess.run(command, cwd=ROOT, env=env).returncode == 0


@pytest.mark.parametrize("stack", ["ray-2.9.3", "transformers-4.25.1"])
def test_installing_the_package_moves_no_version_of_an_environment_that_trains(stack):
    options = ["--dry-run", f"--python={python_of(stack)}", f"--override={ROOT}/tests/stacks/no-torch.txt"]
    command = [sys.executable, "-m", "uv", "pip", "install", *options, ROOT]
    plan = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " + ray-ckpt-bridge" in plan
    assert " - " not in plan
