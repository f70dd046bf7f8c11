"""Attempts of a Trainer in this process, on a run that is a folder."""

import shutil
from contextlib import suppress

from transformers import TrainerCallback

from harness.jobs.recipes import build
from ray_ckpt_bridge import CheckpointStore, RayTrainReportCallback, prepare_trainer
from ray_ckpt_bridge.cluster.hosts.local import LocalHost
from ray_ckpt_bridge.cluster.run import hosted_by


class Stopped(Exception):
    pass


def stopping_at(step):
    def on_step_begin(args, state, control, **kwargs):
        if state.global_step == step:
            raise Stopped

    callback = TrainerCallback()
    callback.on_step_begin = on_step_begin
    return callback


def attempt(folder, make=build, *, stop_at=None, prepared=True, state=None, resume=None, **options):
    """Four steps with a save after every second, on an empty disk. Returns the Trainer."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    trainer = make(output_dir=str(folder / "out"), max_steps=4, save_steps=2)
    trainer.callback_handler.callbacks += [stopping_at(stop_at), RayTrainReportCallback(**options)]
    with hosted_by(LocalHost(folder / "run")), suppress(Stopped):
        (prepare_trainer(trainer, state=state) if prepared else trainer).train(resume)
    return trainer


def committed(folder):
    return sorted(found.step for found in CheckpointStore(str(folder / "run")).list() if found.usable)
