"""The history of jobs whose workers and nodes die."""

import os
import signal
import socket
import time
from contextlib import suppress

import psutil
import pytest
import ray

from harness.jobs.cues import die, first_time, node_number, note, wait_for_commit, wait_for_signal
from harness.jobs.recipes import build
from harness.jobs.worker import On, train
from ray_ckpt_bridge import CheckpointStore
from tests.engine.test_trackers import curve


def ends(job):
    return [(each["outcome"], each["first_step"], each["last_step"]) for each in job.store.report().attempts]


def once(step, on_rank, action):
    def act(control):
        if first_time(f"at{step}"):
            wait_for_commit(step // 4 * 4)
            action()

    return On("step_begin", step, act, on_rank)


def fail():
    raise ValueError("a bad row")


def vanish():
    """As the others see a kill. After a real one, the driver of local ranks would leave them no time to write."""
    for connection in psutil.Process().net_connections("tcp"):
        with suppress(OSError):
            socket.fromfd(connection.fd, connection.family, connection.type).shutdown(socket.SHUT_RDWR)
    os.kill(os.getpid(), signal.SIGSTOP)


def test_the_other_ranks_say_how_far_a_killed_rank_0_came_and_what_they_raised(job):
    job.run(lambda: train(build(), once(6, 0, vanish), once(9, 1, fail)), max_failures=2)
    report = job.store.report()
    assert ends(job) == [("lost worker", 1, 6), ("error", 5, 9), ("finished", 9, 12)]
    assert report.attempts[1]["cause"] == "ValueError: a bad row"
    assert (report.steps_repeated, report.attempts[0]["nodes"]) == (3, ["node1", "node2"])


def test_a_lone_worker_that_is_killed_leaves_what_it_had_written(job):
    def die_later():
        while CheckpointStore(uri).report().attempts[0]["last_step"] < 6:
            time.sleep(0.1)
        die()

    uri = job.uri
    job.run(lambda: train(build(), once(6, 0, die_later)), workers=1, max_failures=1)
    assert ends(job) == [("unknown", 1, 6), ("finished", 5, 12)]
    assert not job.store.report().attempts[0]["last_step_is_exact"]


@pytest.mark.cluster
def test_ray_tells_of_a_lost_node_and_of_an_error_before_training(job):
    def wait():
        note("node", node_number())
        wait_for_signal("never")

    def work():
        if any(each.step == 8 for each in CheckpointStore(uri).list()):
            raise OSError("no such data set")
        train(
            build(),
            On("step_begin", 6, lambda control: ray.train.get_all_reported_checkpoints()),
            once(6, 1, wait),
            once(9, 0, fail),
        )

    uri = job.uri
    running = job.submit(work, prepare=True, max_failures=2)
    running.wait_for(lambda: running.notes("waiting"))
    assert job.store.report().status == "running"
    job.cluster.kill(*running.notes("node"))
    job.cluster.heal()
    running.failed()

    report = job.store.report()
    assert [each["cause"] for each in report.attempts] == ["lost node", "ValueError: a bad row"]
    assert (report.status, report.cause) == ("failed", "OSError: no such data set")


def test_the_trackers_go_on_after_a_kill_on_fewer_workers(job, tmp_path):
    import mlflow

    database = f"sqlite:///{tmp_path}/mlflow.db"

    def work():
        os.environ["MLFLOW_TRACKING_URI"] = database
        train(build(report_to=["mlflow", "tensorboard"], logging_steps=1), once(6, 0, lambda: time.sleep(1) or die()))
        mlflow.flush_async_logging()

    job.fail(work)
    job.cluster.wipe()
    job.run(work, workers=1)

    client = mlflow.MlflowClient(database)
    [found] = client.search_runs(["0"])
    assert (found.info.status, found.data.tags["ray_ckpt.now.gradient_accumulation_steps"]) == ("FINISHED", "4")
    for name in job.store.remote.children("tensorboard"):
        (tmp_path / name).write_bytes(job.store.remote.read(f"tensorboard/{name}", 1 << 20))
    assert [step for step, _ in curve(tmp_path, "train/loss")] == [*range(1, 13)]
