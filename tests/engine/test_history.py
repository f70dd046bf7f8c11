"""What real jobs leave in a run's history, and what the report makes of it."""

import gzip
import threading
import time
from contextlib import suppress
from functools import partial

import pytest
import torch

from harness.jobs.lightning_recipes import Net
from harness.jobs.recipes import build
from harness.s3 import wait_until
from ray_ckpt_bridge import Checkpointer, NotFiniteError, StorageError
from ray_ckpt_bridge.lightning import RayTrainReportCallback
from ray_ckpt_bridge.store.backends.filesystem import FilesystemBackend
from ray_ckpt_bridge.store.records import periodic
from tests.local_runs import Stopped, at, lightning_at, spoil, stop


def loop(run, stop_at=None, *, says_steps=True, each_step=lambda step: None):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with run.attempt(), Checkpointer(run.disk, {"model": model, "optimizer": optimizer}) as checkpoints:
        for step in range(checkpoints.resume() + 1, 13):
            (loss := model(torch.randn(4, 2)).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            each_step(step)
            if checkpoints.due(step if says_steps else None) or step % 4 == 0:
                checkpoints.save(step, {"train_loss": loss})
            if step == stop_at:
                raise Stopped


def trainer(run, stop_at=-1):
    run.train(build, at("step_begin", stop_at, stop))


def lightning(run, stop_at=-1):
    callback = RayTrainReportCallback(every_n_train_steps=4)
    run.fit(Net, callback, lightning_at("train_batch_start", stop_at, stop), max_steps=12)


def brief(report, *keys):
    return [tuple(attempt[key] for key in keys) for attempt in report.attempts]


def stored(run):
    return b"".join(gzip.decompress(path.read_bytes()) for path in sorted((run.folder / "history").glob("*.gz")))


@pytest.mark.parametrize(("train", "losses"), [(trainer, [2, 4, 6]), (lightning, [1, 2, 3, 4, 5, 6, 7]), (loop, [4])])
def test_two_attempts_of_each_adapter(run, train, losses):
    with pytest.raises(Stopped):
        train(run, 7)
    failed = run.store.report()
    assert (failed.status, failed.cause, failed.steps_kept, failed.steps_repeated) == ("failed", "Stopped", 4, 0)

    train(run)
    report = run.store.report()

    assert brief(report, "first_step", "last_step", "last_step_is_exact", "check", "cause") == [
        (1, 7, True, None, "Stopped"),
        (5, 12, True, "exact", "finished"),
    ]
    first, second = report.attempts
    assert (report.status, report.steps_kept, report.steps_repeated) == ("finished", 12, 3)
    assert second["resumed_from"] == {"step": 4, "checkpoint": run.store.get(4).name}
    assert (first["workers"], len(first["nodes"]), first["versions"]["torch"]) == (1, 1, torch.__version__)
    assert [(save["step"], save["size"]) for each in report.attempts for save in each["saves"]] == [
        (found.step, found.size) for found in run.store.list()
    ]
    assert all(save["paused"] > 0 and save["uploading"] > 0 for save in second["saves"])
    assert [loss["step"] for loss in first["stages"][0]["losses"]] == losses
    assert all(seconds > 0 for seconds in report.time.values()), report.time
    assert sum(report.time.values()) == pytest.approx(report.wall_time)
    assert report.goodput == report.time["kept_steps"] / report.wall_time


def test_lightnings_loss_is_not_divided_by_the_accumulation(run):
    seen = []

    class Noting(Net):
        def training_step(self, batch):
            seen.append((loss := self.loss(batch)).item())
            return loss

    run.fit(Noting, RayTrainReportCallback(), max_steps=2, accumulate_grad_batches=3)
    [stage] = run.store.report().attempts[0]["stages"]
    assert [loss["value"] for loss in stage["losses"]] == pytest.approx(seen[2::3])


def test_a_loop_that_does_not_say_its_steps_is_known_up_to_its_last_save(run):
    with pytest.raises(Stopped):
        loop(run, 7, says_steps=False)
    assert brief(run.store.report(), "last_step", "last_step_is_exact") == [(4, False)]


def test_the_time_is_split_as_the_job_spent_it(run, monkeypatch):
    """By a clock that moves 100 s in each step, 30 s in each save, and 500 s between the attempts."""
    skipped, real_time, real_monotonic = [0], time.time, time.monotonic
    monkeypatch.setattr(time, "time", lambda: real_time() + skipped[0])
    monkeypatch.setattr(time, "monotonic", lambda: real_monotonic() + skipped[0])

    def skip(seconds, *ignored):
        skipped[0] += seconds

    def train(stop_at):
        with suppress(Stopped), run.attempt(), Checkpointer(run.disk, background=False) as checkpoints:
            for step in range(checkpoints.resume() + 1, 9):
                skip(100)
                checkpoints.due(step)
                if step % 4 == 0:
                    with checkpoints.writing(step):
                        skip(30)
                if step == stop_at:
                    raise Stopped

    train(7)
    skip(500)
    train(None)
    expected = {"kept_steps": 800, "repeated_steps": 300, "pauses": 60, "restores": 0, "restarts": 500, "other": 0}
    assert run.store.report().time == pytest.approx(expected, abs=14)


def test_a_notice_in_a_later_stage(run):
    def train(is_preempted):
        with run.attempt():
            with Checkpointer(run.disk) as checkpoints:
                if not checkpoints.resume():
                    checkpoints.save(30)
            with Checkpointer(run.disk) as checkpoints:
                step = checkpoints.resume() + 1
                if is_preempted:
                    run.give_notice()
                assert checkpoints.due(step) == is_preempted
                checkpoints.save(step)
                if is_preempted:
                    raise RuntimeError("Connection closed by peer")

    with pytest.raises(RuntimeError):
        train(True)
    train(False)
    report = run.store.report()
    assert brief(report, "cause", "first_step", "last_step") == [("preemption notice", 1, 1), ("finished", 2, 2)]
    assert (report.steps_kept, report.steps_repeated) == (32, 0)


def test_weights_that_stop_being_finite(run):
    with pytest.raises(NotFiniteError):
        run.train(partial(build, logging_nan_inf_filter=False), at("step_begin", 5, spoil))
    report = run.store.report()
    assert report.cause.startswith("NotFiniteError: Step 8 was not committed")
    assert [str(loss["value"]) for loss in report.attempts[0]["stages"][0]["losses"]][2] == "nan"


def test_an_error_after_training_fails_the_attempt_and_one_that_is_caught_does_not(run, other):
    with pytest.raises(KeyError), run.attempt():
        Checkpointer(run.disk).close()
        raise KeyError("export")
    with other.attempt():
        with suppress(Stopped), Checkpointer(other.disk):
            raise Stopped
        Checkpointer(other.disk).close()
    assert (run.store.report().cause, other.store.report().status) == ("KeyError: 'export'", "finished")


def test_a_running_job_is_seen_with_its_step(run):
    def look(step):
        if step == 7:
            wait_until(lambda: brief(run.store.report(), "cause", "last_step") == [("running", 6)], "step 6", 30)
            assert (run.store.report().status, run.store.report().steps_kept) == ("running", 6)
            raise Stopped

    with pytest.raises(Stopped):
        loop(run, each_step=look)


def test_no_credential_is_stored(run, monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", "s3cr3t-env")
    text = (
        f"no s3://me:s3cr3t-uri@bucket/x, hf_s3cr3t{'a' * 30}, password=s3cr3t-arg, https://h/p?sig=s3cr3t, s3cr3t-env!"
    )
    with pytest.raises(ValueError), run.attempt(), Checkpointer(run.disk):
        run.run.events.emit("novel", text, token="s3cr3t-fact", nested={"api_key": "s3cr3t-deep"})
        raise ValueError(text + "x" * 100_000)
    assert b"s3cr3t" not in stored(run) and b"novel" in stored(run) and len(stored(run)) < 5000
    assert run.store.report().cause.startswith("ValueError: no s3://bucket/x")


def test_a_months_events_stay_small_and_few_are_written_by_themselves(run, monkeypatch):
    """A million steps, nearly 3,000 saves, and 20,000 snapshots and unknown events."""
    monkeypatch.setattr("ray_ckpt_bridge.store.records.journal._MAX_WAITING", 10**5)  # a month passes between writes
    puts, put = [], FilesystemBackend.put
    monkeypatch.setattr(FilesystemBackend, "put", lambda self, key, body: puts.append(key) or put(self, key, body))
    with run.attempt(), Checkpointer(run.disk):
        events = run.run.events
        for step in range(50, 1_000_001, 50):
            events.history.step_ended(step)
            events.history.see_loss(step, 1 / step)
            events.emit("snapshot", step, paused=1e-6, stored=0.5, size=10)
            events.emit("novel", step, odd=object())
            if step % 350 == 0:
                events.emit("saved", step, paused=0.1, uploading=2.0, size=10, checkpoint=run.run.next_name(step))
    [attempt] = run.store.report().attempts
    assert (len(attempt["saves"]), attempt["snapshots"], attempt["last_step"]) == (2857, 20_000, 1_000_000)
    assert 500 < len(attempt["stages"][0]["losses"]) < 2000
    assert sum(path.stat().st_size for path in (run.folder / "history").iterdir()) < 200_000
    assert len(puts) < 500


@pytest.mark.parametrize("fault", ["hangs", "refuses"])
def test_training_goes_on_if_the_history_cannot_be_written(run, monkeypatch, caplog, tmp_path, fault):
    released, put = threading.Event(), FilesystemBackend.put

    def failing(self, key, body):
        if not key.startswith("history/"):
            return put(self, key, body)
        if fault == "hangs":
            released.wait()
        raise StorageError(self.uri(key), code="access-denied")

    monkeypatch.setattr(FilesystemBackend, "put", failing)
    monkeypatch.setattr(periodic, "PATIENCE", 0.1 if fault == "hangs" else 30)
    try:
        loop(run)
        own = [each for each in caplog.messages if str(tmp_path) in each]  # an earlier test's writer may still run
        assert sum("Could not store the run's history" in each for each in own) == (fault == "refuses")
    finally:
        released.set()
    assert brief(run.store.report(), "has_history", "last_step") == [(False, 12)]
