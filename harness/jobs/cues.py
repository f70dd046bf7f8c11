"""What any test job does inside a worker: note things for the test, wait for it, and break on cue."""

import gzip
import hashlib
import json
import os
import shutil
import signal
from pathlib import Path

import ray
import torch
import torch.distributed as dist

from harness.jobs.job import run_in
from harness.s3 import wait_until
from ray_ckpt_bridge import CheckpointStore


def rank():
    return int(os.environ["RANK"])


def node_number():
    """This worker's node, as `Nodes` numbers them."""
    return int(ray.util.get_node_ip_address()[-1]) if ray.is_initialized() else int(os.environ["NODE_RANK"]) + 1


def _shared(name):
    return Path(os.environ["JOB_FOLDER"], name)


def note(kind, value=True):
    with open(_shared(f"notes-{os.environ['JOB_SUBMISSION']}"), "a") as notes:
        notes.write(json.dumps([kind, rank(), value]) + "\n")


def first_time(name):
    """True once for each rank, across all attempts and submissions."""
    marker = _shared(f"once-{name}-{rank()}")
    return not marker.exists() and marker.touch() is None


def wait_for_signal(name):
    note("waiting", name)
    wait_until(_shared(f"signal-{name}").exists, f"the signal {name}", 240)


def wait_for_commit(step):
    store = run_in(CheckpointStore(os.environ["JOB_RUN"]))
    wait_until(lambda: any(found.usable and found.step == step for found in store.list()), f"the commit of {step}")


def wait_for_record(step, steps=1):
    """Until this rank's record of the steps after the newest save of `step` is stored."""
    store = run_in(CheckpointStore(os.environ["JOB_RUN"]))

    def is_there():
        found = store.latest()
        data = found and found.step == step and store.remote.read(f"{found.name}/.next-steps-{rank()}.json.gz", 1 << 20)
        return data and len(json.loads(gzip.decompress(data))) >= steps

    wait_until(is_there, f"the record of the steps after {step}")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def wipe(folder="out"):
    shutil.rmtree(folder, ignore_errors=True)
    dist.barrier()


def digest(model):
    """Of all weights, gathered from their shards."""
    sha = hashlib.sha256()
    for _, tensor in sorted(whole_state(model).items()):
        sha.update(tensor.detach().cpu().float().contiguous().numpy().tobytes())
    return sha.hexdigest()


def whole_state(model):
    if hasattr(model, "_orig_mod"):  # imported only then, as the released package runs these jobs too
        from ray_ckpt_bridge.upstream.torch_api import uncompiled

        model = uncompiled(model)

    def named():
        return {name.replace("_fsdp_wrapped_module.", ""): p for name, p in model.named_parameters()}

    if type(model).__name__ == "FullyShardedDataParallel":
        with type(model).summon_full_params(model):
            return {name: p.clone() for name, p in named().items()}
    if any(hasattr(p, "ds_id") for p in model.parameters()):
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return {name: p.clone() for name, p in named().items()}
    with torch.no_grad():
        return {name: p.full_tensor() if hasattr(p, "full_tensor") else p for name, p in named().items()}
