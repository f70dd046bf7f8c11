"""Outages, deaths and double starts."""

import os
import signal
import time

import pytest

from harness.jobs.cues import node_number, note, wait_for_signal
from harness.jobs.recipes import build
from harness.jobs.worker import On, train
from harness.s3 import BUCKET
from ray_ckpt_bridge import RayTrainReportCallback


def work():
    note("process", [os.getpid(), node_number()])
    train(build())


@pytest.mark.cluster
def test_rays_controller_outlives_an_outage_just_after_a_save(job, proxy, uninterrupted):
    held = proxy.hold(path="checkpoint_manager_snapshot.json", when=lambda request: request.method in ("PUT", "POST"))
    running = job.submit(work, prepare=True, retention={"num_to_keep": 1})
    held.wait()
    proxy.down()
    held.release()
    time.sleep(15)  # longer than Arrow's own retries last
    proxy.up()

    assert running.succeeded().weights == uninterrupted
    assert running.kept == job.steps() == [12]
    assert running.lines("Waiting for the store")


def test_a_hostile_network_changes_nothing(begun, proxy, uninterrupted):
    faults = [
        *(proxy.inject(fault, "GET", "/checkpoint/", times=2) for fault in ("reset", "short", "flip", "503")),
        *(proxy.inject(fault, "PUT", "/checkpoint/", times=2) for fault in ("reset", "500", "503", "stall")),
        proxy.inject("lost_reply", "PUT", "manifest.json"),
    ]
    done = begun.run(lambda: train(build(), RayTrainReportCallback(timeout=10)))

    assert all(rule.hits for rule in faults)
    assert done.steps == [9, 10, 11, 12]
    assert done.weights == uninterrupted
    assert begun.damage() == []


STAGES = {  # the rank that dies, and the request that is in flight
    "upload": (1, "PUT", "step00000012", "optimizer.pt"),
    "commit": (0, "PUT", "step00000012", "manifest.json"),
    "choice": (0, "GET", "step00000008", "manifest.json"),
    "download": (1, "GET", "step00000008", "optimizer.pt"),
}


def death(stage, victim):
    """Ray has a part in it if a node goes, or if its controller dies with a report still to come."""
    is_rays = victim == "node" or (victim == "driver" and stage in ("upload", "commit"))
    return pytest.param(stage, victim, marks=[pytest.mark.cluster] * is_rays)


@pytest.mark.parametrize(
    ("stage", "victim"), [death(stage, victim) for stage in STAGES for victim in ("worker", "node", "driver")]
)
def test_a_death_at_any_stage_loses_nothing(begun, proxy, uninterrupted, victim, stage):
    rank, method, folder, file = STAGES[stage]
    held = proxy.hold(method, folder, when=lambda request: request.path.endswith(file))
    running = begun.submit(work, max_failures=1)
    held.wait()
    pid, node = running.notes("process", rank=rank)[0]
    if victim == "worker":
        os.kill(pid, signal.SIGKILL)
    elif victim == "node":
        begun.cluster.kill(node)
    else:
        running.kill()
    proxy.down()
    held.release()
    proxy.up()
    begun.cluster.heal()
    done = begun.run(work) if victim == "driver" else running.succeeded()

    assert done.notes("process", rank=rank)[-1][0] != pid
    assert done.weights == uninterrupted
    assert set(begun.steps()) == set(done.kept) == {4, 8, 12}
    assert begun.damage() == []
    assert list(begun.cluster.folder.glob("node*/out/_ray-ckpt"))
    assert not list(begun.cluster.folder.glob("node*/out/_ray-ckpt/scratch/*/*"))


@pytest.mark.cluster
def test_what_a_node_killed_in_mid_upload_leaves_is_collected(job, proxy, uninterrupted):
    def add_a_large_file(control):
        with open("out/checkpoint-8/large", "wb") as file:
            file.truncate(12 << 20)

    def with_parts():
        note("node", node_number())
        train(build(), On("save", 8, add_a_large_file, on_rank=1))

    held = proxy.hold("PUT", "large", skip=1)
    running = job.submit(with_parts, max_failures=1)
    held.wait()
    key = proxy.requests("PUT", "large")[0].path.removeprefix(f"/{BUCKET}/")

    def open_uploads():
        return job.s3.client.list_multipart_uploads(Bucket=BUCKET, Prefix=key).get("Uploads", [])

    assert open_uploads()
    job.cluster.kill(running.notes("node", rank=1)[0])
    held.release()
    job.cluster.heal()

    assert running.succeeded().weights == uninterrupted
    assert open_uploads() == []
    assert [(found.step, found.status) for found in job.store.list()] == [(step, "committed") for step in (4, 8, 12)]


@pytest.mark.cluster
def test_of_two_drivers_on_one_name_the_older_stops_for_good(job):
    def older():
        note("started")
        pause = On("step_begin", 5, lambda control: wait_for_signal("go on"))
        train(build(output_dir="older"), RayTrainReportCallback(background=False), pause)

    one = {"workers": 1, "per_node": 2}
    first = job.submit(older, max_failures=-1, **one)
    first.wait_for(lambda: first.notes("waiting"))
    second = job.run(lambda: train(build(output_dir="newer")), **one)
    job.signal("go on")

    assert "has taken over" in first.failed().error
    assert len(first.notes("started")) == 1
    assert second.steps == list(range(5, 13))
    assert [(found.step, found.contents.attempt) for found in job.store.list()] == [(4, 1), (8, 2), (12, 2)]
    assert job.store.listed_by_ray() == [found.name for found in job.store.list()]


@pytest.mark.cluster
def test_a_missing_bucket_stops_prepare_run_before_any_worker_starts(job):
    failed = job.fail(work, prepare=True, storage=job.storage.replace(f"//{BUCKET}/", "//no-such-bucket/"))
    assert "Create the bucket" in failed.error
    assert failed.notes("process") == []
