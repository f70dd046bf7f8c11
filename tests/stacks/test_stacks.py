"""Older releases of Transformers and Ray, each in the environment that `make stacks` builds."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.cluster import ROOT
from tests.needs import need

pytestmark = pytest.mark.cluster

CASES = {
    "transformers-4.25.1": "rotation or exact",
    "transformers-4.36.0": "shared_disk or exact",
    "transformers-4.37.2": "swapped or early_stopping or fp16",
    "transformers-4.38.2": "refused or exact",
    "transformers-4.57.6": "exact",
    "ray-2.9.3": "swapped or exact",
    "torch-1.12.1": "exact or single_worker or zero3 or test_tcpstore_api",
}


def python_of(stack):
    python = Path(os.environ.get("STACKS_DIR", ROOT / ".venvs"), stack, "bin/python")
    need(python.exists(), "the environments of `make stacks`, one of which needs micromamba")
    return python


@pytest.mark.parametrize("stack", CASES)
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
    assert subprocess.run(command, cwd=ROOT, env={**os.environ, "PYTHONDONTWRITEBYTECODE": ""}).returncode == 0


@pytest.mark.parametrize("stack", ["ray-2.9.3", "transformers-4.25.1"])
def test_installing_the_package_moves_no_version_of_an_environment_that_trains(stack):
    options = ["--dry-run", f"--python={python_of(stack)}", f"--override={ROOT}/tests/stacks/no-torch.txt"]
    command = [sys.executable, "-m", "uv", "pip", "install", *options, ROOT]
    plan = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " + ray-ckpt-bridge" in plan
    assert " - " not in plan
