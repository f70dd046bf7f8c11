"""The driver of a test job that needs nothing of Ray. It forks gloo ranks, and starts them again when one fails.

Each rank works in its node's folder, and has the variables that Ray Train or torchrun would set.
"""

import faulthandler
import gc
import json
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import uuid
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
from pyarrow import fs as arrow

from harness.device import BACKEND, DEVICE, ON_GPU
from ray_ckpt_bridge import CheckpointStore
from ray_ckpt_bridge.cluster.hosts.local import LocalHost
from ray_ckpt_bridge.cluster.run import hosted_by

FORK = multiprocessing.get_context("fork")
GRACE = 0.3  # seconds that the other ranks have to fail too, as they have until Ray next looks
PATIENCE = timedelta(minutes=10)


class JobHost(LocalHost):
    goes_on, reports_alone = True, False  # so that the engine takes the paths that it takes under Ray

    def report(self, name, metrics):
        super().report(name, metrics)
        if self.rank == 0:
            last_metrics().write_text(json.dumps(metrics, default=str))


def last_metrics():
    return Path(os.environ["JOB_FOLDER"], f"metrics-{os.environ['JOB_SUBMISSION']}.json")


def open_run(spec):
    """The run's folder, and the filesystem that Ray would make for it."""
    storage = spec["storage"]
    filesystem, root = arrow.FileSystem.from_uri(storage) if "://" in storage else (arrow.LocalFileSystem(), storage)
    return f"{root.rstrip('/')}/{spec['name']}", filesystem


def join_the_group(spec, rank, ports):
    size, per_node = spec["workers"], spec["per_node"]
    node, local_rank = divmod(rank, per_node)
    os.chdir(Path.cwd().with_name(f"node{node + 1}"))
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, size, True, PATIENCE, wait_for_workers=False)
        for _ in range(1, size):
            ports.put(store.port)
    else:
        store = dist.TCPStore("127.0.0.1", ports.get(), size, False, PATIENCE)
    variables = {
        "RANK": rank,
        "WORLD_SIZE": size,
        "NODE_RANK": node,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": min(per_node, size - node * per_node),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": store.port,
        "ACCELERATE_TORCH_DEVICE": DEVICE,
        "RAY_CKPT_CACHE": Path.cwd() / "cache",
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    dist.init_process_group(BACKEND, store=store, rank=rank, world_size=size, timeout=PATIENCE)


def share_the_gpu():
    """gloo crashes in DTensor's kind of all-gather on a GPU (pytorch#152645), and not in the ordinary kind."""

    def gather(tensor, size, group):
        whole = tensor.new_empty(size * len(tensor), *tensor.shape[1:])
        group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group
        dist.all_gather_into_tensor(whole, tensor.contiguous(), group)
        return whole

    torch.library.impl("_c10d_functional::all_gather_into_tensor", "CUDA", gather)
    torch.use_deterministic_algorithms(True, warn_only=True)


def be_a_rank(spec, rank, ports, outcome):
    """Send None or the error, and then stay, as a Ray worker does: the others may still need this one's sockets."""

    def work():
        try:
            join_the_group(spec, rank, ports)
            if ON_GPU:
                share_the_gpu()
            host = JobHost(*open_run(spec))
            host.run_id, host.node = spec["run_id"], Path.cwd().name
            with hosted_by(host):
                spec["work"]()
        except BaseException:
            outcome.send(f"[Rank {rank}]\n{traceback.format_exc()}")
        else:
            outcome.send(None)

    faulthandler.enable()
    multiprocessing.current_process().name = "MainProcess"  # or a collator takes it for a loader's worker
    os.setpgid(0, 0)  # a loader's workers end with their rank
    threading.Thread(target=work, daemon=True).start()  # Ray does not train in the main thread either
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def errors_of(ranks):
    """Wait until all have returned, or one has failed."""
    errors, running, deadline = [], dict(ranks), float("inf")
    while running and time.monotonic() < deadline:
        ready = wait(running, timeout=0.02)
        if dead := [process.name for process in ranks.values() if process.exitcode is not None]:
            return [*errors, f"{', '.join(dead)} died."]
        for outcome in ready:
            del running[outcome]
            if error := outcome.recv():
                errors.append(error)
                deadline = min(deadline, time.monotonic() + GRACE)
    return errors


def attempt(spec):
    """Returns the errors of the ranks."""
    ports, pipes = FORK.SimpleQueue(), [FORK.Pipe(duplex=False) for _ in range(spec["workers"])]
    ranks = {
        ours: FORK.Process(target=be_a_rank, args=(spec, rank, ports, theirs), name=f"Rank {rank}")
        for rank, (ours, theirs) in enumerate(pipes)
    }
    for process in ranks.values():
        process.start()
    errors = errors_of(ranks)
    for process in ranks.values():
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
    for process in ranks.values():
        process.join()
    return errors


def main(path):
    spec = {**pickle.loads(path.read_bytes()), "run_id": uuid.uuid4().hex[:12]}
    os.environ.update(JOB_FOLDER=spec["folder"], JOB_RUN=spec["run"], JOB_SUBMISSION=spec["submission"])
    gc.freeze()
    for _ in range(1 + spec["max_failures"]):
        if not (errors := attempt(spec)):
            break
        print(*errors, sep="\n", flush=True)
        spec |= spec.get("resized", {})
    if errors:
        outcome = {"error": "\n".join(errors)}
    else:
        outcome = {
            "kept": [(name, None) for name in CheckpointStore(*open_run(spec)).listed_by_ray() or ()],
            "metrics": json.loads(last_metrics().read_text()) if last_metrics().exists() else None,
        }
    path.with_suffix(".json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
