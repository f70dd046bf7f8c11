"""The agent as a Ray actor. It imports little, as it starts beside the workers."""

import os
import threading
from collections.abc import Callable

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from . import calls


def start(node_id: str, address: str, find_workers: Callable[[], calls.Workers]) -> None:
    """Returns at once. The actor is detached, or it would die with this worker."""
    here = NodeAffinitySchedulingStrategy(node_id, soft=False)
    actor = ray.remote(CheckpointAgent).options(num_cpus=0, lifetime="detached", scheduling_strategy=here)
    actor.remote(address, os.getpid(), find_workers)


class CheckpointAgent:
    """It takes no Ray calls: a new gRPC channel can crash a worker that is changing its environment (ray#62028)."""

    def __init__(self, address: str, worker: int, find_workers: Callable[[], calls.Workers]) -> None:
        actor = ray.get_runtime_context().current_actor

        def live() -> None:
            try:
                calls.listen(address, worker, find_workers)
            finally:
                threading.Timer(10, os._exit, [0]).start()
                ray.kill(actor)  # Ray reports any other exit as a failure

        threading.Thread(target=live, daemon=True).start()
