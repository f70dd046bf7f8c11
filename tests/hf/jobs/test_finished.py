"""A run ends when its data is trained, whatever the batch is when it comes back."""

import pytest

from harness.jobs.cues import die, note
from harness.jobs.job import Job
from harness.jobs.recipes import build, rows
from harness.jobs.worker import On, crash_at, train, train_alone
from ray_ckpt_bridge import RayTrainReportCallback, ResumeError, restore

UNSEEDED = {"accelerator_config": {"use_seedable_sampler": False}}  # an order that cannot be dealt anew


def by_epochs(epochs=2, **changes):
    """Twelve steps to an epoch on one worker."""
    return build(**{"max_steps": -1, "num_train_epochs": epochs, "save_steps": 6, **changes})


@pytest.fixture(scope="module")
def stopped(nodes, s3, tmp_path_factory):
    nodes.wipe()
    job = Job(nodes, s3, tmp_path_factory.mktemp("epochs"))
    job.fail(lambda: train(by_epochs(), crash_at(13, committed=12)), workers=1)
    return job


@pytest.fixture
def half(stopped, job):
    """One epoch of two, by one worker."""
    job.copy_from(stopped)
    return job


def test_twice_the_workers_finish_the_run(half):
    done = half.run(lambda: train(by_epochs()))
    assert done.steps == list(range(13, 25))
    assert done.result["metrics"]["epoch"] == 2
    assert done.lines("The global batch stays 4 rows, now with 2 worker(s) and gradient_accumulation_steps=1")
    assert done.lines("WARNING") == []


def test_what_would_miscount_the_epochs_is_refused(half):
    older = half.store.get(12).uri

    def attempt(name, trainer, run=train, **options):
        try:
            run(trainer, **options)
        except ResumeError as error:
            note("refused", [name, str(error)])

    def work():
        attempt("batch", by_epochs(per_device_train_batch_size=3, **UNSEEDED))
        attempt("smaller", by_epochs(gradient_accumulation_steps=1, **UNSEEDED))
        attempt("fewer rows", by_epochs(data=rows(24)))
        attempt("more rows", by_epochs(data=rows(96)))
        attempt("alone", by_epochs(gradient_accumulation_steps=4), train_alone, resume_from_checkpoint=restore(older))

    done = half.run(work, workers=1)

    refused = dict(done.notes("refused"))
    assert done.steps == []
    assert "No gradient_accumulation_steps keeps it" in refused["batch"]
    assert "gradient_accumulation_steps=2" in refused["smaller"]
    assert "48 rows, and this job's has 24" in refused["fewer rows"]
    assert "48 rows, and this job's has 96" in refused["more rows"]
    assert "gradient_accumulation_steps=2" in refused["alone"]


def test_a_finished_call_takes_no_step_on_fewer_workers_and_the_next_call_goes_on(job):
    def both(*callbacks, **changes):
        train(by_epochs(1, save_steps=2))
        train(by_epochs(1, save_steps=2, **changes), *callbacks)

    def first():
        stop = On("step_begin", 3, lambda control: die())
        both(RayTrainReportCallback(background=False), stop)

    job.fail(first)
    assert [found.contents.stage for found in job.store.list()][-1] == 1
    done = job.run(lambda: both(gradient_accumulation_steps=4), workers=1)

    assert done.steps == [3, 4, 5, 6]
    assert done.lines("Training had ended at step 6")


def test_a_finished_run_goes_on_for_more_epochs_on_more_workers(job):
    job.run(lambda: train(by_epochs(1)), workers=1)
    assert job.run(lambda: train(by_epochs(2))).steps == list(range(13, 25))
