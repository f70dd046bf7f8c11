"""Many cases in one job: each has a run of its own in a folder, and stops after its save."""

import os
from pathlib import Path

import torch.distributed as dist

from harness.jobs.cues import digest, note, wipe
from harness.jobs.worker import On
from ray_ckpt_bridge import RayTrainReportCallback, prepare_trainer
from ray_ckpt_bridge.cluster.hosts.local import LocalHost
from ray_ckpt_bridge.cluster.run import hosted_by
from tests.local_runs import Stopped, stop

SHORT = {"max_steps": 8}


def attempt(name, make, stop_at=None):
    """On an empty disk. Returns the Trainer."""
    trainer = make(**SHORT)
    trainer.callback_handler.callbacks += [
        On("step_begin", stop_at or -1, stop),
        RayTrainReportCallback(background=False),
    ]
    with hosted_by(LocalHost(Path(os.environ["JOB_FOLDER"], "runs", name))):
        try:
            prepare_trainer(trainer, state=getattr(make, "state", dict)()).train()
        except Stopped:
            assert stop_at
    dist.barrier()
    wipe()
    return trainer


def begin(cases, unsaved=()):
    """Some cases count their saves, so the plain Trainer saves too, but for those that it cannot."""
    for name, make in cases.items():
        plain = make(**SHORT, output_dir="plain", save_strategy="no" if name in unsaved else "steps")
        plain.train()
        note("plain", [name, digest(plain.model)])
        attempt(name, make, stop_at=5)
        wipe("plain")


def finish(cases):
    for name, make in cases.items():
        trainer = attempt(name, make)
        note("resumed", [name, digest(trainer.model), trainer._initial_global_step])


def outcome(done, name):
    [(weights, began)] = {(weights, began) for case, weights, began in done.notes("resumed") if case == name}
    assert began > 0
    return weights
