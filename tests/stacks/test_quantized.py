"""bitsandbytes changes what PEFT and Transformers do once it can be imported, so it is installed for one process."""

import os
import subprocess
import sys

import pytest

from harness.cluster import ROOT


@pytest.mark.slow
def test_an_adapter_on_a_quantized_base(tmp_path):
    env = {"UV_SYSTEM_CERTS": "1", **os.environ, "PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    install = ["uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable, "--target", tmp_path]
    subprocess.run([sys.executable, "-m", *install, "bitsandbytes"], env=env, check=True)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/stacks/cases/quantized.py"]
    assert subprocess.run(command, cwd=ROOT, env=env).returncode == 0
