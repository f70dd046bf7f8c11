"""What a test job does about snapshots: take them at known steps, look at what the agents hold, and damage it."""

import os
import shutil
import threading
from contextlib import suppress

import psutil

from harness.agents import process_of
from harness.jobs.cues import die, note
from harness.s3 import wait_until
from ray_ckpt_bridge.cluster.held import holders
from ray_ckpt_bridge.cluster.run import current_run
from ray_ckpt_bridge.core import interval
from ray_ckpt_bridge.engine.engine import Engine


def only_at(steps, *, wait=True):
    """In the place of the clock: at the first chance in each of these steps. Training waits until it is kept."""
    real, left = Engine.snapshot, set(steps)

    def snapshot(engine, step, *arguments):
        engine._triggers.wants_a_snapshot |= step in left
        left.discard(step)
        real(engine, step, *arguments)
        if wait and engine._snapshots and (running := engine._snapshots._running):
            running.done.result()

    Engine.snapshot, interval.Interval.is_due = snapshot, lambda self, now: False


def _listings(site):
    addresses = [each for key, each in site.notes({}).items() if key.startswith("agent ") and each]
    return holders.ask_all([holders.peer_at(each, site.secret()) for each in addresses], "list")


def held():
    """By name, what all agents of this job hold, with the addresses for each key."""
    return {name: each.holders for name, each in holders.merged(_listings(current_run().agent.site)).items()}


def note_when_uploads_are_stopped():
    """From a thread, once no agent is to finish an upload any more."""
    site = current_run().agent.site

    def are_stopped():
        return not any(is_open for listing in _listings(site).values() for _, is_open, _ in listing.values())

    threading.Thread(target=lambda: (wait_until(are_stopped, "the stop"), note("stopped")), daemon=True).start()


def memory_files(process):
    """An agent's, largest first."""
    found = []
    for name in os.listdir(folder := f"/proc/{process.pid}/fd"):
        with suppress(FileNotFoundError):
            if os.readlink(path := f"{folder}/{name}").startswith("/memfd:ray-ckpt"):
                found.append((os.path.getsize(path), path))
    return [path for _, path in sorted(found, reverse=True)]


def flip_a_bit(process=None):
    """In the middle of the largest file in an agent's memory."""
    for path in memory_files(process or process_of(current_run().agent))[:1]:
        with open(path, "r+b", buffering=0) as file:
            at = os.path.getsize(path) // 2
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)


def lose_the_agent():
    with suppress(psutil.NoSuchProcess):
        process_of(current_run().agent).kill()


def lose_this_node(folder="out"):
    """For a job without Ray."""
    lose_the_agent()
    shutil.rmtree(folder, ignore_errors=True)
    die()
