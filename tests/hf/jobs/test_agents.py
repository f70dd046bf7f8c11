"""The agents of real jobs: how long they live, and what a resume then reads from the store."""

import json
import os
import shutil
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from accelerate.utils import clear_environment

from harness.agents import lie, process_of, with_agents
from harness.jobs.cues import node_number, note, rank, wait_for_signal
from harness.jobs.recipes import build, gpt2
from harness.jobs.worker import On, crash_at, note_uninterrupted, train, train_alone
from harness.s3 import wait_until
from ray_ckpt_bridge import RayTrainReportCallback, restore
from ray_ckpt_bridge.cluster.disks import redacting
from ray_ckpt_bridge.cluster.run import current_run


def fetched(proxy):
    return sum(request.bytes_out for request in proxy.requests("GET", "/checkpoint/"))


def large(steps, **changes):
    model = gpt2()
    model.transformer.wpe = torch.nn.Embedding(200_000, 16)
    return build(model, max_steps=steps, save_steps=1, lr_scheduler_type="constant", **changes)


def note_the_agent():
    find_workers = current_run().agent.site.start.args[-1]
    wait_until(lambda: find_workers() == "here", "the controller to say that this node has a worker", 30)
    note("agent", [node_number(), process_of(current_run().agent).pid])


def wait_for_their_end(agents):
    def have_ended():
        return not any(psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie" for _, pid in agents)

    return wait_until(have_ended, "the agents to end", 30)


@pytest.mark.cluster
def test_agents_outlive_a_restart_share_its_download_and_end_with_fit(job, proxy):
    def work():
        note_the_agent()
        shutil.rmtree("out", ignore_errors=True)
        note_uninterrupted(partial(large, 2, save_strategy="no"))
        train(large(2), crash_at(1, committed=1))

    def after(result):  # the driver and its controller are still there
        rows = map(json.loads, Path(folder, "notes-0").read_text().splitlines())
        return wait_for_their_end([value for kind, _, value in rows if kind == "agent"])

    folder = job.folder
    done = job.run(work, max_failures=1, after=after)
    agents = [*map(tuple, done.notes("agent"))]
    assert (len(agents), len({*agents}), done.result["after"]) == (4, 2, True)
    assert (done.weights, done.lines("WARNING")) == (done.expected, [])
    assert fetched(proxy) == job.store.get(1).size


@pytest.mark.cluster
def test_agents_end_with_a_driver_that_is_killed(job):
    running = job.submit(lambda: (note_the_agent(), wait_for_signal("never")), per_node=2)
    running.wait_for(lambda: len(running.notes("waiting")) == 2)
    assert len({*map(tuple, running.notes("agent"))}) == 1
    running.kill()
    assert wait_for_their_end(running.notes("agent"))


def test_a_node_that_has_the_checkpoint_gives_it_and_one_that_lies_costs_only_time(job, proxy):
    first = job.run(lambda: (note_uninterrupted(partial(large, 4, save_strategy="no")), train(large(1))))
    size = job.store.latest().size

    def resumed(work, wiped):
        job.cluster.wipe(*wiped)
        proxy.log.clear()
        return job.run(lambda: (with_agents(), work())), fetched(proxy) / size

    given, read = resumed(lambda: train(large(2)), wiped=[2])
    assert read < 0.01 and given.lines("did not come intact") == given.lines("agent failed") == []
    lied_to, read = resumed(lambda: (rank() or lie(), train(large(3))), wiped=[2])
    assert 0.99 < read < 1.01 and lied_to.lines("did not come intact")
    restored, read = resumed(lambda: train_alone(large(4), resume_from_checkpoint=restore()), wiped=[1, 2])
    assert 0.99 < read < 1.01
    assert (restored.steps, restored.weights) == ([4], first.expected)


@pytest.mark.parametrize("has_agents", [True, False])
def test_an_upload_keeps_its_credentials_while_accelerate_empties_the_environment(job, has_agents):
    """It does so for a moment when it wraps a model for DDP, for one. Here that lasts for a whole upload."""

    def work():
        if has_agents:
            secret = os.environ.pop("AWS_SECRET_ACCESS_KEY")  # a script may set it after the agent has started
            with_agents()
            os.environ["AWS_SECRET_ACCESS_KEY"] = secret
        is_empty, copies, trainer = threading.Event(), redacting.copies, build(max_steps=5)
        redacting.copies = lambda *arguments: is_empty.wait() and copies(*arguments)

        def upload(control):
            with clear_environment():
                os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
                is_empty.set()
                trainer._session.engine._background.wait()

        train(trainer, RayTrainReportCallback(timeout=20), On("step_begin", 4, upload))

    done = job.run(work)
    assert (job.steps(), done.lines("WARNING")) == ([4, 5], [])
