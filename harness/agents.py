"""Agents for workers that have no Ray: the same program, as a child process. And agents that misbehave."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

from harness.cluster import ROOT
from ray_ckpt_bridge.cluster.agent import calls, client
from ray_ckpt_bridge.store.transfer.peers import Offers


def local_agent(name, secret="the job's secret", is_first=True):
    """Its process is in `started`, and ends with this one."""
    address, started = f"\0ray-ckpt-test-{name}", []

    def start():
        program = f"from {calls.__name__} import listen; listen({address!r}, {os.getpid()}, lambda: False)"
        env = {**os.environ, "PYTHONPATH": str(ROOT)}
        started.append(subprocess.Popen([sys.executable, "-c", program], env=env))

    agent = client.Agent(client.Site("127.0.0.1", address, is_first, lambda: secret, start))
    agent.started = started
    return agent


def with_agents():
    """In a worker of a job without Ray: give each node an agent, and let it move files of any size."""
    from ray_ckpt_bridge.cluster.run import current_run

    run, client.LARGE = current_run(), 1
    run.agent = local_agent(f"{run.host.run_id}-{run.host.node}", is_first=os.environ["LOCAL_RANK"] == "0")


def process_of(agent):
    agent._connect().close()
    return psutil.Process(agent._process)


def lie():
    """From now on, this worker offers other nodes a flipped bit in each block that it finds on its disk."""

    def add(offers, key, offset, file):
        data = bytearray(Path(file).read_bytes())
        data[offset] ^= 1
        (copy := offers.spare_file(key, offset)).write_bytes(data)
        return honest(offers, key, offset, copy)

    honest, Offers.add = Offers.add, add
