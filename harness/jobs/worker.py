"""What test jobs do inside a worker: note things for the test, wait for it, and break on cue."""

import hashlib
import json
import os
import shutil
import signal
from pathlib import Path

import ray.train
import torch
import torch.distributed as dist
from transformers import TrainerCallback

from harness.jobs.job import run_in
from harness.s3 import wait_until
from ray_ckpt_bridge import CheckpointStore, RayTrainReportCallback, prepare_trainer


def rank():
    return ray.train.get_context().get_world_rank()


def node_number():
    """This worker's node, as `Cluster` numbers them."""
    return int(ray.util.get_node_ip_address()[-1])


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


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def wipe(folder="out"):
    shutil.rmtree(folder, ignore_errors=True)
    dist.barrier()


class On(TrainerCallback):
    """`On("step_end", 5, action)` calls `action(control)` at that event; a step or rank of None means any."""

    def __init__(self, event, step, action, on_rank=None):
        def handle(args, state, control, **kwargs):
            if step in (None, state.global_step) and on_rank in (None, rank()):
                action(control)

        setattr(self, f"on_{event}", handle)


def crash_at(step, committed=None):
    """Kill the last rank once, as it begins the step after `step`, when `committed` is in the store."""

    def crash(control):
        if rank() == dist.get_world_size() - 1 and first_time(f"crash{step}"):
            if committed:
                wait_for_commit(committed)
            die()

    return On("step_begin", step, crash)


class Steps(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        note("step", state.global_step)


def digest(model):
    """Of all weights, gathered from their shards."""
    sha = hashlib.sha256()
    for _, tensor in sorted(whole_state(model).items()):
        sha.update(tensor.detach().float().contiguous().numpy().tobytes())
    return sha.hexdigest()


def whole_state(model):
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


def train(trainer, *callbacks, prepare=prepare_trainer, **options):
    """Train, and note each step, the wrapper in use and the final weights."""
    trainer.callback_handler.callbacks += [Steps(), *callbacks]
    trainer = prepare(trainer) if prepare else trainer
    trainer.train(**options)
    note("wrapper", [kind.__name__ for kind in type(trainer.model_wrapped).__mro__])
    note("weights", digest(trainer.model))
    return trainer


def train_alone(trainer, *callbacks, **options):
    """With only the callback swapped."""
    return train(trainer, *callbacks, RayTrainReportCallback(), prepare=None, **options)


def note_uninterrupted(make, *callbacks):
    """In the first attempt only: train a plain Trainer to its end, and note its weights as the ones to expect."""
    if first_time("uninterrupted"):
        trainer = make()
        trainer.callback_handler.callbacks += callbacks
        trainer.train()
        note("expected", digest(trainer.model))
        dist.barrier()
        wipe()
