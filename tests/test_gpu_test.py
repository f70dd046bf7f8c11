"""`make gpu-test`, as far as a machine with no GPU can run it."""

import subprocess
import sys

import pytest
import torch

from harness import gpu, gpu_cases
from harness.cluster import ROOT


@pytest.mark.cluster
def test_every_case_passes_on_the_cpu():
    command = ["make", "gpu-test", "DEVICE=cpu", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    for name in ("bf16", "fp16", "lora", "compiled", "fsdp2"):
        assert f"{name}: killed after step 9" in done.stdout
    for name in ("assigned-state", "lightning", "memory", "two-ranks"):
        assert f"{name}: passed" in done.stdout
    assert all(name in done.stdout for name in ("MB: pause", "bare_copy", "async_save"))


def test_without_a_gpu_it_names_the_remedy(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu"])
    monkeypatch.setenv("TEST_DEVICE", "cpu")  # main() sets it, and later tests' jobs would inherit it
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=r"sees no GPU.*DEVICE=cpu"):
        gpu.main()


def test_in_an_environment_without_the_libraries_it_names_them():
    done = subprocess.run([sys.executable, "-S", "-m", "harness.gpu"], cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 1
    assert "This test needs torch, transformers, accelerate, ray" in done.stderr


@pytest.mark.parametrize(("case", "named"), [("lora", "peft"), ("compiled", "triton and a C compiler")])
def test_a_case_names_what_it_alone_lacks(monkeypatch, case, named):
    monkeypatch.setattr(gpu_cases, "find_spec", lambda name: None)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(AssertionError, match=f"it needs {named}, "):
        gpu_cases.check_resume(case, on_gpu=True, run=None)
