"""A job that is submitted again after a rollback, and one that names an older checkpoint instead."""

import logging
import shlex
from functools import partial

import pytest
import ray.train

from harness.jobs.cues import digest
from harness.jobs.lightning_recipes import Net
from harness.jobs.recipes import build
from ray_ckpt_bridge import Checkpointer, restore
from ray_ckpt_bridge.lightning import RayTrainReportCallback
from ray_ckpt_bridge.store.records import ray_list
from tests.local_runs import at


def test_the_same_job_goes_on_from_there_and_a_changed_rate_applies(run):
    first, steps = digest(run.train(build).model), []
    run.store.rollback(4)
    assert digest(run.train(build, at("step_end", None, steps.append)).model) == first
    assert (len(steps), run.steps) == (8, [4, 8, 12])

    run.store.rollback(8)
    slower = run.train(partial(build, learning_rate=1e-3))
    rates = {each["step"]: each["learning_rate"] for each in slower.state.log_history if "learning_rate" in each}
    assert (rates[8], rates[10]) == pytest.approx((1e-2 * 5 / 12, 1e-3 * 3 / 12))
    report = run.store.report()
    assert [each["stages"][0]["last_kept_step"] for each in report.attempts] == [4, 8, 12]
    assert (report.steps_kept, report.steps_repeated) == (12, 12)

    run.store.rollback(undo=True)
    assert digest(run.train(build).model) == first
    assert [each["stages"][0]["last_kept_step"] for each in run.store.report().attempts] == [4, 12, 8, 12]


def test_lightning_goes_on_from_there(run):
    def fit():
        return run.fit(Net, RayTrainReportCallback(every_n_train_steps=4), max_steps=12)

    first = fit()
    run.store.rollback(4)
    assert run.store.report().steps_kept == 4
    assert fit() == first and run.store.report().attempts[1]["first_step"] == 5


def test_a_resume_finishes_a_rollback_that_did_not_get_to_rays_list(run):
    with run.attempt(), Checkpointer(run.disk) as checkpoints:
        checkpoints.save(1)
        checkpoints.save(2)
    listing = (run.folder / ray_list.FILE).read_bytes()
    run.store.rollback(1)
    (run.folder / ray_list.FILE).write_bytes(listing)
    with run.attempt(), Checkpointer(run.disk) as checkpoints:
        assert checkpoints.resume() == 1
    assert run.store.listed_by_ray() == [run.store.get(1).name]


def warnings(caplog):
    return [
        record.getMessage()
        for record in caplog.records
        if record.levelno == logging.WARNING and "rollback" in record.getMessage()
    ]


@pytest.mark.parametrize("form", ["uri", "files", "checkpoint", "kept", "restored", "output_dir", "newest", "another"])
def test_naming_an_older_checkpoint_says_how_to_roll_back(run, other, caplog, form):
    for each in (run, other):
        with each.attempt(), Checkpointer(each.disk) as checkpoints:
            checkpoints.save(4)
            checkpoints.save(8)
    older = run.store.get(4)
    given = {
        "uri": lambda: older.uri,
        "files": lambda: run.folder / older.name / "checkpoint",
        "checkpoint": lambda: ray.train.Checkpoint(older.uri),
        "kept": lambda: run.store.keep(older).uri,
        "restored": lambda: restore(step=4),
        "output_dir": lambda: f"{run.disk}/checkpoint-4/",
        "newest": lambda: run.store.get(8).uri,
        "another": lambda: other.store.get(4).uri,
    }[form]
    with run.attempt():
        start = given()
        with Checkpointer(run.disk) as checkpoints:
            assert checkpoints.resume(start) == 8
    command = f"`ray-ckpt rollback {shlex.quote(str(run.folder))} --to 4 --yes`"
    assert [command in each for each in warnings(caplog)] == [True] * (form not in ("newest", "another"))


def test_lightning_says_so_too(run, caplog):
    run.fit(Net, RayTrainReportCallback(every_n_train_steps=1), max_steps=2)
    with run.attempt():
        trainer = type(run.trainer)(
            callbacks=[RayTrainReportCallback()], default_root_dir=run.disk, max_steps=2, logger=False
        )
        trainer.fit(Net(), run.trainer.train_dataloader, ckpt_path=run.store.get(1).uri)
    [warning] = warnings(caplog)
    assert "ckpt_path names step 1" in warning
