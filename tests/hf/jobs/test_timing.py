"""Saves that no schedule of steps asked for: on a preemption notice, and by the clock."""

import re
import time
import urllib.request
from contextlib import suppress

import pytest
import ray

from harness.jobs.cues import node_number, note, rank, wait_for_signal
from harness.jobs.recipes import build
from harness.jobs.worker import On, note_uninterrupted, train
from harness.s3 import wait_until
from ray_ckpt_bridge import RayTrainReportCallback


@pytest.mark.cluster
def test_a_preemption_repeats_no_step_from_before_its_notice(job, uninterrupted):
    def work():
        note("node", [ray.get_runtime_context().get_node_id(), node_number()])
        slow = On("step_end", None, lambda control: time.sleep(0.3))
        waits = (
            On("step_begin", 2, lambda _: wait_for_signal("drained")),
            On("step_begin", 9, lambda _: wait_for_signal("gone")),
        )
        train(build(save_steps=100), slow, *waits)

    running = job.submit(work, max_failures=1)  # to Ray, a node that goes before its deadline has failed
    saved = running.preempt(notice="drained", loss="gone")

    assert running.succeeded().weights == uninterrupted
    assert saved >= 3
    assert running.steps == [*range(1, 10), *range(saved + 1, 13)]
    assert len(running.lines("being preempted")) == 1


def test_saves_by_the_clock_fall_on_the_same_step_on_all_ranks_and_leave_the_result_alone(job):
    def trainer():
        return build(save_strategy="no", eval_strategy="epoch")

    def work():
        note_uninterrupted(trainer)
        uneven = On("step_end", None, lambda control: time.sleep(0.3 * rank()))
        made = trainer()
        saves = On("save", None, lambda control: note("saved", made.state.global_step))
        train(made, RayTrainReportCallback(save_every="1s"), uneven, saves)

    done = job.run(work)

    assert done.notes("saved", rank=0) == done.notes("saved", rank=1) == job.steps() == done.kept
    assert len(done.kept) >= 2
    assert done.weights == done.expected


@pytest.mark.cluster
def test_metrics_reach_rays_prometheus_endpoint(begun, proxy):
    begun.s3.delete(begun.key(8, "checkpoint/scheduler.pt"))
    proxy.inject("503", "PUT", "optimizer.pt")

    def work():
        note("worker", ray.get_runtime_context().get_worker_id())
        train(build())
        wait_for_signal("scraped")

    running = begun.submit(work, runtime_env={"env_vars": {"RAY_metrics_report_interval_ms": "200"}})
    running.wait_for(lambda: running.notes("waiting"))

    def scrape():
        found = {}
        for node in begun.cluster.nodes:
            address = f"http://{begun.cluster.ip(node)}:{begun.cluster.metrics_ports[node]}/metrics"
            request = urllib.request.Request(
                address, headers={"Authorization": f"Bearer {begun.cluster.env['RAY_AUTH_TOKEN']}"}
            )
            text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read().decode()
            for name, labels, value in re.findall(r"^ray_ckpt_(\w+)\{(.*)\} (\S+)$", text, re.MULTILINE):
                if 'run="run"' in labels and any(f'"{worker}"' in labels for worker in running.notes("worker")):
                    name = " ".join([name, *re.findall(r'outcome="(\w+)"', labels)])
                    found[name] = found.get(name, 0) + float(value)
        return {name: found.get(name) for name in expected}

    new = begun.store.list()[-2:]
    expected = {
        "saved_bytes_total": sum(each.size for each in new),
        "last_commit_timestamp_seconds": new[-1].contents.created.timestamp(),
        **dict.fromkeys(["pause_seconds_count", "upload_seconds_count"], 2),
        **dict.fromkeys(["resume_checks_total exact", "retries_total", "fallbacks_total"], 1),
    }
    # Ray takes in a worker's metrics one by one, so a scrape may find only some of them.
    with suppress(TimeoutError):  # the assertion shows what differs
        wait_until(lambda: scrape() == expected, "the metrics", 60)
    assert scrape() == expected
    begun.signal("scraped")
    running.succeeded()
