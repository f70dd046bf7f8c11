"""One table of jobs through every adapter. Each is stopped four times, and must end as it does without this package."""

import logging
import os
import traceback
from contextlib import contextmanager, nullcontext
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from harness.agents import with_agents
from harness.jobs import snapshots
from harness.jobs.cues import die, first_time, note, rank
from ray_ckpt_bridge.engine.engine import Engine
from tests.job_fixtures import job, jobs  # noqa: F401
from tests.local_runs import LocalRun, Stopped
from tests.table.adapters import ADAPTERS
from tests.table.kinds import KINDS
from tests.table.loaders import LOADERS

SAVES = (2, 4, 8, 10)  # within an epoch, between epochs, on an epoch's last batch, and within a later epoch
ON_ONE_RANK = ["Lazy"]
# Only a DataLoader can be named, and Lightning alone fails to save with these of Accelerate's.
UNFIT = [("named_loader", "own class"), ("lightning", "Accelerate's"), ("lightning", "Accelerate's, seedable")]
UNFIT += [("trainer", "Sparse")]  # which fails in the Trainer alone
REFUSED = {("trainer", "InnerScheduler"): "weights_only=True"}  # the Trainer could not read its own scheduler.pt


def rows_for(adapter):
    """Each kind of state and each kind of loader, in other pairs for each adapter."""
    loaders = [name for name in LOADERS if (adapter, name) not in UNFIT]
    turn = 3 * [*ADAPTERS].index(adapter)
    kinds = [name for name in KINDS if name not in ON_ONE_RANK]
    kinds = [name for name in kinds if (adapter, name) not in UNFIT]
    if adapter == "named_loader":  # it saves state as "loop" does
        kinds = kinds[-len(loaders) :]
    return [*zip(kinds, cycle(loaders[turn:] + loaders[:turn]), strict=False)]


@contextmanager
def snapshot_at(step, folder):
    with patch.object(Engine, "snapshot", Engine.snapshot):
        with_agents(f"node{rank()}", job=f"{os.getppid()}-{folder.name}")
        snapshots.only_at([step])
        yield


def stopped_and_resumed(adapter, kind, loader, folder, from_snapshots=False):
    """Returns what is wrong, if anything. Each attempt builds all objects anew, on an empty disk."""
    run, train, warnings = LocalRun(folder, Path("disk").absolute()), ADAPTERS[adapter], []
    handler, said = logging.Handler(), []
    handler.emit = lambda record: (warnings if record.levelno > logging.INFO else said).append(record.getMessage())
    logging.getLogger("ray_ckpt_bridge").addHandler(handler)
    try:
        expected, steps = train(KINDS[kind], LOADERS[loader], "plain"), []
        for save_at in (*SAVES, 12):

            def stop(done, save_at=save_at):
                if done > save_at:
                    raise Stopped
                steps.append(done)

            try:
                with run.attempt(), snapshot_at(save_at, folder) if from_snapshots else nullcontext():
                    found = train(KINDS[kind], LOADERS[loader], str(run.disk), 12 if from_snapshots else save_at, stop)
            except Stopped:
                continue
    except Exception as error:
        return None if REFUSED.get((adapter, kind), "\0") in str(error) and not run.steps else traceback.format_exc(-3)
    finally:
        logging.getLogger("ray_ckpt_bridge").removeHandler(handler)
    if steps != sorted([*range(12), *SAVES]):
        return f"it took the steps {steps}"
    if rank() == 0 and from_snapshots and sum("a snapshot, which" in each for each in said) != len(SAVES):
        return f"not every resume was from a snapshot: {said}"
    if (
        rank() == 0
        and not from_snapshots
        and sum("repeated exactly" in each for each in said) != len(SAVES)
        and not warnings
    ):
        return f"not every resume was compared: {said}"
    warnings = [each for each in warnings if "save_steps" not in each]
    return warnings or (None if found == expected else "it ended with other weights")


@pytest.mark.parametrize("from_snapshots", [False, True], ids=["checkpoints", "snapshots"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_each_job_ends_as_without_this_package(job, adapter, from_snapshots):  # noqa: F811
    rows = rows_for(adapter)[[*ADAPTERS].index(adapter) :: len(ADAPTERS)] if from_snapshots else rows_for(adapter)

    def work():
        for at, (kind, loader) in enumerate(rows):
            folder = Path(os.environ["JOB_FOLDER"], str(at))
            note("row", [kind, loader, stopped_and_resumed(adapter, kind, loader, folder, from_snapshots)])
            for agent in filter(lambda each: "listen(" in " ".join(each.cmdline()), psutil.Process().children()):
                agent.kill()
                agent.wait()

    found = job.submit(work).succeeded(quietly=True).notes("row")

    assert len(found) == 2 * len(rows)
    if wrong := {f"{kind} with {loader}: {problem}" for kind, loader, problem in found if problem}:
        pytest.fail("\n".join(sorted(wrong)), pytrace=False)


@pytest.mark.parametrize("adapter", ["loop", "lightning"])
def test_a_lazy_module_on_one_rank(tmp_path, monkeypatch, adapter):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RANK", "0")
    assert stopped_and_resumed(adapter, "Lazy", "shuffled", tmp_path) is None


@pytest.mark.parametrize("adapter", ["loop", "lightning", "trainer"])
def test_a_job_whose_rank_is_really_killed(job, adapter):  # noqa: F811
    def work():
        train, parts = ADAPTERS[adapter], (KINDS["Growing"], LOADERS["Ray's"])
        if first_time("plain"):
            note("expected", train(*parts, "plain"))
        save_at = next((at for at in SAVES[:3] if first_time(f"save{at}")), 12)
        note("found", train(*parts, "out", save_at, lambda done: done > save_at and rank() == 1 and die()))

    done = job.run(work, max_failures=3)

    assert done.notes("found") == done.notes("expected")
    assert len(done.lines("repeated exactly")) + len(done.lines("nothing to be compared")) == 3
