"""The last save is finished however the script ends, and nothing that fails in the background goes unsaid."""

import concurrent.futures.thread
import subprocess
import sys
import threading
import time

import pytest
import torch

from harness.cluster import ROOT
from ray_ckpt_bridge import Checkpointer, ConfigurationError, NotFiniteError, ResumeError, StorageError
from ray_ckpt_bridge.core.errors import is_permanent
from ray_ckpt_bridge.engine import engine
from ray_ckpt_bridge.store.records import commit

SCRIPT = """
import sys, time, torch
from ray_ckpt_bridge import Checkpointer
from ray_ckpt_bridge.cluster.disks import uploading

send, model = uploading.upload_and_commit, torch.nn.Linear(1, 1)
uploading.upload_and_commit = lambda *args: time.sleep(1) or send(*args)
checkpoints = Checkpointer(sys.argv[1], {"model": model})
checkpoints.save(1)
model.bias.data.fill_(float(sys.argv[2]))
checkpoints.save(2)
del checkpoints
[*torch.utils.data.DataLoader([1], num_workers=1)]  # it is forked while the save is in flight
"""


@pytest.mark.parametrize(("bias", "steps", "code"), [("0", [1, 2], 0), ("nan", [1], 1)])
def test_a_process_that_never_closes_finishes_its_save_or_fails(run, bias, steps, code):
    done = subprocess.run([sys.executable, "-c", SCRIPT, run.folder, bias], cwd=ROOT, capture_output=True, text=True)
    assert (run.steps, done.returncode) == (steps, code), done.stderr
    assert len(run.store.listed_by_ray()) == len(steps)


@pytest.fixture
def slow(monkeypatch):
    real = commit.commit
    monkeypatch.setattr(commit, "commit", lambda *args: time.sleep(0.3) or real(*args))


@pytest.mark.parametrize("ending", [SystemExit(), SystemExit(0), SystemExit(3), KeyboardInterrupt()], ids=repr)
def test_an_exit_and_a_first_ctrl_c_finish_the_save(run, slow, ending):
    with pytest.raises(type(ending)), Checkpointer(run.folder) as checkpoints:
        checkpoints.save(1)
        checkpoints.save(2)
        raise ending
    assert run.steps == [1, 2]


def test_a_clean_exit_becomes_an_error_if_the_save_fails(run, monkeypatch):
    def refuse(*args):
        raise StorageError("The store is gone.")

    monkeypatch.setattr(commit, "commit", refuse)
    with pytest.raises(StorageError), Checkpointer(run.folder) as checkpoints:
        checkpoints.save(1)
        sys.exit(0)


def test_a_new_checkpointer_finds_the_save_of_one_that_was_dropped(run, slow):
    Checkpointer(run.folder).save(1)
    with Checkpointer(run.folder) as checkpoints:
        assert checkpoints.resume() == 1


@pytest.mark.parametrize(("owner", "work"), [(engine.Disk, "prune"), (engine.ResumeCheck, "_write")])
def test_a_failure_after_the_commit_is_logged(run, monkeypatch, caplog, owner, work):
    monkeypatch.setattr(owner, work, lambda *args, **kwargs: 1 / 0)
    with Checkpointer(run.folder, {"model": (model := torch.nn.Linear(1, 1))}) as checkpoints:
        checkpoints.save(1)
        model(torch.ones(1)).backward()
        checkpoints.due()
    assert "failed in the background. ZeroDivisionError" in caplog.text
    assert run.steps == [1]


def test_python_stops_its_thread_pools_through_the_hook_that_we_use():
    hooks = [getattr(each, "func", each) for each in threading._threading_atexits]
    cells = [cell.cell_contents for each in hooks for cell in getattr(each, "__closure__", None) or ()]
    assert concurrent.futures.thread._python_exit in [*hooks, *cells]


def caused_by(cause):
    error = RuntimeError()
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "permanent"),
    [
        (ConfigurationError(), True),
        (caused_by(ResumeError()), True),
        (StorageError(code="no-bucket"), True),
        (StorageError(code="unreachable"), False),
        (NotFiniteError(), False),
        (ValueError(), False),
    ],
    ids=repr,
)
def test_which_errors_no_retry_can_cure(error, permanent):
    assert is_permanent(error) == permanent
