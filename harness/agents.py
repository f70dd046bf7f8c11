"""Agents for workers that have no Ray: the same program, as a child process. And agents that misbehave."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from ray_ckpt_bridge.cluster.agent import calls, client
from ray_ckpt_bridge.store.transfer.peers import Offers


def local_agent(name, secret="the job's secret", is_first=True, *, driver=None, node="", zone="", notes=dict):
    """Its process is in `started`. It ends with its workers, or else with the process `driver`."""
    address, started = f"\0ray-ckpt-test-{name}", []

    def start():
        where = f"'starting' if {driver} and is_running({driver}) else 'ended'"
        program = f"from {calls.__name__} import *; listen({address!r}, {os.getpid()}, lambda: {where})"
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        started.append(subprocess.Popen([sys.executable, "-c", program], env=env, start_new_session=True))

    agent = client.Agent(client.Site("127.0.0.1", address, is_first, lambda: secret, start, node, zone, notes))
    agent.started = started
    return agent


def with_agents(node=None, zone="", job=None):
    """In a worker of a job without Ray: give each node an agent, and let it move files of any size."""
    from ray_ckpt_bridge.cluster.run import current_run

    run, client.LARGE = current_run(), 1
    host, is_first = run.host, os.environ["LOCAL_RANK"] == "0"
    node, job = node or host.node, job or host.run_id
    file = Path(os.environ["JOB_FOLDER"], f"controller-{job}.json")

    def notes(new):
        with open(file, "a") as lines:
            lines.write(f"{json.dumps(new)}\n" * bool(new))
        return {key: each for line in file.read_text().splitlines() for key, each in json.loads(line).items()}

    options = {"driver": os.getppid(), "node": node, "zone": zone, "notes": notes}
    run.agent = local_agent(f"{job}-{node}", is_first=is_first, **options)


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
