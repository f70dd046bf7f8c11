"""Saves that upload while training goes on, in the orders of events that are hard."""

import json
import shutil
import tempfile
import time
from pathlib import Path

import pytest
import ray.train

from harness.jobs.cues import note, wait_for_commit, wait_for_signal
from harness.jobs.recipes import build
from harness.jobs.worker import On, train
from ray_ckpt_bridge import RayTrainReportCallback


@pytest.mark.cluster
def test_training_goes_on_until_the_next_save_which_waits_its_turn(job, proxy, uninterrupted):
    def rotate(control):
        shutil.rmtree(Path("out/checkpoint-4").rename("out/rotated"))

    def own_report(control):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "own.txt").write_text("own")
            ray.train.report({"own": 1}, ray.train.Checkpoint.from_directory(folder))

    held = proxy.hold("PUT", "step00000004", when=lambda request: "/checkpoint/" in request.path)
    running = job.submit(lambda: train(build(), On("step_end", 5, rotate), On("step_end", 6, own_report)))
    held.wait()
    running.wait_for(lambda: 8 in running.steps)
    time.sleep(1)

    assert running.steps[-1] == 8
    assert job.steps() == []
    assert job.local_folders() == [[], []]
    held.release()
    running.succeeded()
    assert running.kept == job.steps() == [4, 8, 12]
    assert len(running.result["kept"]) == 4
    assert all(job.store.verify(job.store.get(step)) == [] for step in (4, 8, 12))
    assert running.weights == uninterrupted
    assert job.local_folders() == [["checkpoint-12"], ["checkpoint-12"]]


def test_a_step_saved_twice_makes_two_checkpoints_with_their_own_bytes(job, proxy):
    def add_a_file(control):
        Path("out/checkpoint-6", "second" if twice else "first").write_text("x")

    def save_again(control):
        twice.append(True)
        control.should_save = True

    twice = []
    held = proxy.hold("PUT", "trainer_state.json", times=1)

    def work():
        again = On("epoch_end", 6, save_again), On("epoch_end", 6, lambda control: note("again"))
        train(build(save_steps=6, max_steps=7), *again, On("save", 6, add_a_file, on_rank=0))

    running = job.submit(work)
    running.wait_for(lambda: running.notes("again"))
    held.release()

    assert running.succeeded().kept == [6, 6, 7]
    assert job.damage() == []
    first, second, _ = ({entry.path for entry in found.contents.files} for found in job.store.list())
    assert (first - second, second - first) == ({"first"}, {"second"})


@pytest.mark.cluster
def test_a_commit_is_reported_though_no_later_save_follows(job):
    def look(control):
        note("listed", len(ray.train.get_all_reported_checkpoints()))

    def work():
        settle = On("step_begin", 8, lambda control: (wait_for_commit(8), time.sleep(0.5)))
        train(build(save_steps=8), On("step_begin", 7, look), settle, On("step_begin", 10, look))

    assert job.run(work).notes("listed", rank=0) == [0, 1]


def test_an_upload_that_fails_on_one_rank_stops_all_with_its_cause(job, proxy):
    def work():
        try:
            train(build(), RayTrainReportCallback(timeout=2))
        except Exception as error:
            note("error", f"{type(error).__name__}: {error}")

    proxy.inject("500", "PUT", "rng_state_1.pth", when=lambda request: "step00000008" in request.path, times=None)
    errors = job.run(work).notes("error")

    assert len(errors) == 2
    assert all(error.startswith("StorageError") and "rng_state_1.pth" in error for error in errors)
    assert job.steps() == [4]


@pytest.mark.cluster
def test_an_exception_in_training_lets_the_pending_save_commit_and_the_next_attempt_reports_it(
    job, proxy, uninterrupted
):
    def explode(control):
        note("raising")
        raise ZeroDivisionError("the user's own fault")

    held = proxy.hold("PUT", "optimizer.pt")
    running = job.submit(lambda: train(build(), On("step_begin", 5, explode, on_rank=1)))
    running.wait_for(lambda: running.notes("raising"))
    time.sleep(1)
    held.release()

    assert "the user's own fault" in running.failed().error
    assert job.steps() == [4]
    assert not job.store.listed_by_ray()
    again = job.run(lambda: train(build()))
    assert again.kept == [4, 8, 12]
    assert again.weights == uninterrupted


def test_a_file_rewritten_in_mid_upload_is_never_committed(job, proxy):
    def rewrite(control):
        wait_for_signal("uploading")
        state = Path("out/checkpoint-4/trainer_state.json")
        state.write_text(json.dumps(json.loads(state.read_text())).ljust(state.stat().st_size))
        note("rewritten")

    held = proxy.hold("PUT", "optimizer.pt")
    running = job.submit(lambda: train(build(), On("step_begin", 4, rewrite, on_rank=0)))
    held.wait()
    job.signal("uploading")
    running.wait_for(lambda: running.notes("rewritten"))
    held.release()

    assert "while it was being uploaded" in running.failed().error
    assert job.steps() == []


@pytest.mark.cluster
def test_background_off_commits_before_the_next_step(job):
    def look(control):
        note("listed", len(ray.train.get_all_reported_checkpoints()))

    done = job.run(
        lambda: train(build(max_steps=5), RayTrainReportCallback(background=False), On("step_begin", 4, look))
    )
    assert done.notes("listed") == [1, 1]


def test_a_rank_that_never_comes_is_named(job):
    hang = On("save", 4, lambda control: wait_for_signal("never"), on_rank=1)
    failed = job.fail(lambda: train(build(), RayTrainReportCallback(timeout="2s"), hang))
    assert "Rank 1 did not come to store step 4" in failed.error


def test_an_exception_is_logged_at_once_and_not_held_for_a_store_that_is_down(job, proxy):
    def explode(control):
        raise ZeroDivisionError("the user's own fault")

    proxy.inject("503", "PUT", "optimizer.pt", times=None)
    running = job.submit(lambda: train(build(), On("step_begin", 5, explode, on_rank=1)))  # timeout is 15 minutes
    running.wait_for(lambda: running.lines("the user's own fault"))
    assert running.process.poll() is None

    assert "the user's own fault" in running.failed().error
    assert running.lines("was not committed")
    assert job.steps() == []


def test_a_save_that_failed_before_training_raised_is_logged(job, proxy):
    def explode(control):
        wait_for_signal("refused")
        raise ZeroDivisionError

    refusal = proxy.inject("403", "PUT", "optimizer.pt", times=None)
    running = job.submit(lambda: train(build(), On("step_begin", 4, explode)))
    refusal.wait()
    job.signal("refused")

    assert "ZeroDivisionError" in running.failed().error
    assert any("AccessDenied" in line for line in running.lines("was not committed"))
