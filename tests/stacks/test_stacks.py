"""Older releases of Transformers and Ray, each in the environment that `make stacks` builds."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import ROOT
from tests.support.needs import need

CASES = {
    "transformers-4.25.1": "rotation or exact",
    "transformers-4.36.0": "shared_disk",
    "transformers-4.37.2": "swapped or early_stopping",
    "transformers-4.38.2": "refused or exact",
    "transformers-4.57.6": "exact",
    "ray-2.9.3": "swapped or exact",
}


@pytest.mark.parametrize("stack", CASES)
def test_a_stack(stack):
    python = Path(os.environ.get("STACKS_DIR", ROOT / ".venvs"), stack, "bin/python")
    need(python.exists(), "the environments of `make stacks`")
    command = [
        python,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "tests/stacks/cases/older.py",
        "-k",
        CASES[stack],
    ]
    assert subprocess.run(command, cwd=ROOT).returncode == 0


def test_installing_the_package_moves_no_version_of_an_environment_that_trains():
    for stack in ("ray-2.9.3", "transformers-4.57.6"):
        python = Path(os.environ.get("STACKS_DIR", ROOT / ".venvs"), stack, "bin/python")
        need(python.exists(), "the environments of `make stacks`")
        command = [
            sys.executable,
            "-m",
            "pip",
            "--python",
            python,
            "install",
            "--dry-run",
            "--quiet",
            "--report=-",
            ROOT,
        ]
        report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        added = {each["metadata"]["name"].lower() for each in report["install"]}
        assert "ray-ckpt-bridge" in added
        assert not added & {"ray", "transformers", "torch", "accelerate", "pyarrow", "numpy", "boto3", "safetensors"}
