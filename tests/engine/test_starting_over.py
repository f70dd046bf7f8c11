"""A job that would save below the run's newest step is refused, and one that loads the checkpoint itself is not."""

from functools import partial
from pathlib import Path

import pytest

from harness.jobs.recipes import build
from ray_ckpt_bridge import Checkpointer, ConfigurationError, ResumeError, restore
from tests.local_runs import Stopped, at, stop


def save(folder, *steps):
    with Checkpointer(folder) as checkpoints:
        for step in steps:
            checkpoints.save(step)


def test_a_loop_that_forgets_to_resume_is_refused_before_it_writes(run):
    save(run.folder, 16, 20)
    refusal = pytest.raises(ResumeError, match=r"step 4.* step 20.*call resume\(\) first.*new run name")
    with refusal, Checkpointer(run.folder) as checkpoints, checkpoints.writing(4):
        pytest.fail("It was given a folder")
    assert run.steps == [16, 20]


@pytest.mark.parametrize("step", [20, 21])
def test_a_loop_that_has_loaded_the_checkpoint_itself_goes_on(run, step):
    save(run.folder, 16, 20)
    save(run.folder, step)
    assert run.steps == [16, 20, step]


def test_a_loop_goes_on_from_the_checkpoint_that_restore_fell_back_to(run):
    save(run.folder, 16, 20)
    Path(run.store.get(20).uri, "checkpoint/_state/rank_0.pt").write_bytes(b"damaged")
    restore(run.folder)
    save(run.folder, 17)
    assert run.store.latest().step == 17


def test_each_stage_counts_its_own_steps(run):
    with run.attempt():
        save(run.disk, 20)
        save(run.disk, 4)
    with run.attempt():
        save(run.disk, 5)  # a script that leaves out its finished stage
    assert run.steps == [20, 4, 5]


def test_a_second_checkpointer_waits_its_turn(run):
    with run.attempt():
        with Checkpointer(run.disk / "first", {"count": [1]}) as first:
            with pytest.raises(ConfigurationError, match="still open"):
                Checkpointer(run.disk / "second", {"count": [2]})
            first.save(1)
        with pytest.raises(Stopped), Checkpointer(run.disk / "second"):
            raise Stopped
        save(run.disk / "second", 1)
    assert [found.stage for found in run.store.list()] == [0, 1]


def test_the_callback_alone_is_refused_before_its_first_step_unless_it_resumes(run):
    make = partial(build, save_steps=2, max_steps=8)
    with pytest.raises(Stopped):
        run.train(make, at("step_begin", 2, stop), prepared=False)
    with pytest.raises(Stopped):  # its first save is of the newest step, so nothing is lost
        run.train(make, at("step_begin", 6, stop), prepared=False)

    for start in (None, partial(restore, step=2)):
        with pytest.raises(ResumeError, match=r"has a checkpoint of step 6.*prepare_trainer"):
            run.train(make, at("step_begin", None, stop), prepared=False, resume_from_checkpoint=start)
    with pytest.raises(ResumeError, match="would save step 2"):  # an epoch's length is known only at its end
        run.train(
            partial(make, data=build(output_dir=str(run.disk)).train_dataset[:8], save_strategy="epoch"), prepared=False
        )
    run.train(partial(make, save_strategy="no"), prepared=False)
    run.train(make, prepared=False, resume_from_checkpoint=restore)

    assert run.steps == [2, 2, 4, 6, 8]
