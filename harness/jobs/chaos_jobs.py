"""The jobs of `make chaos`. Each is `job(steps, save_steps, before_step, ours)`, and notes its steps and weights."""

import os
from contextlib import nullcontext
from functools import partial

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from harness.jobs import data_recipes, lightning_recipes, loops, resizing, stateful_recipes
from harness.jobs.cues import digest, note
from harness.jobs.recipes import build, fsdp, scored, zero
from harness.jobs.worker import On, train
from ray_ckpt_bridge import Checkpointer, RayTrainReportCallback

TIMEOUT = 20


def with_a_best(max_steps, save_steps):
    """Every fourth save is the best until the next such, and the last is the best of all."""
    scores = {step: -step - 10 * (step % 12 == 3) for step in range(max_steps)} | {max_steps: -2 * max_steps}
    return scored(
        scores, max_steps=max_steps, save_steps=save_steps, eval_steps=save_steps, load_best_model_at_end=True
    )


def trainer_job(make, steps, save_steps, before_step, ours):
    trainer = make(max_steps=steps, save_steps=save_steps)
    if ours:
        gate = On("step_begin", None, lambda control: before_step(trainer.state.global_step))
        return train(trainer, RayTrainReportCallback(timeout=TIMEOUT), gate)
    # A plain Trainer can load its best model only from a folder that the ranks share.
    trainer.args.output_dir = f"{os.environ['JOB_FOLDER']}/shared"
    return train(trainer, prepare=None)


def resized_job(settings, *arguments, **options):
    def make(**length):
        return resizing.noting_rows(resizing.steady(learning_rate=1e-3, **settings(), **length))

    resizing.keep_weights(trainer_job(make, *arguments, **options).model, f"{os.environ['JOB_FOLDER']}/weights")


def loop_job(wrap, steps, save_steps, before_step, ours):
    state = loops.loop_state(wrap)
    with Checkpointer("out", state, timeout=TIMEOUT) if ours else nullcontext() as checkpoints:
        before_step(step := checkpoints.resume() if ours else 0)
        for step, _, _ in loops.steps_of(state, step, epochs=steps) if step < steps else ():  # noqa: B020
            note("step", step)
            if ours and (checkpoints.due(step) or step % save_steps == 0):
                checkpoints.save(step)
            if step == steps:
                break
            before_step(step)
    note("weights", digest(state["model"]))
    dist.barrier()


def lightning_job(recipe, steps, save_steps, before_step, ours):
    recipe(steps, save_steps, before_step, ours, **({"timeout": TIMEOUT} if ours else {}))


LAYOUTS = {
    **{
        f"fsdp{version}-{kind.lower()}": partial(fsdp, version, f"{kind}_STATE_DICT")
        for version in (1, 2)
        for kind in ("FULL", "SHARDED")
    },
    **{f"zero{stage}": partial(zero, stage) for stage in (1, 2, 3)},
}
GROUPS = {
    "main": {"main": partial(trainer_job, with_a_best)},
    "layouts": {
        name: partial(trainer_job, lambda settings=settings, **length: build(**settings(), **length))
        for name, settings in LAYOUTS.items()
    },
    "resizes": {
        f"resized {name}": partial(resized_job, LAYOUTS.get(name, dict)) for name in ("ddp", "fsdp2-sharded", "zero3")
    },
    "loops": {"loop ddp": partial(loop_job, DistributedDataParallel), "loop fsdp2": partial(loop_job, loops.fsdp2)},
    "lightning": {
        f"lightning {name}": partial(lightning_job, each) for name, each in lightning_recipes.RECIPES.items()
    },
    "recipes": {
        name: partial(trainer_job, make) for name, make in (data_recipes.RECIPES | stateful_recipes.RECIPES).items()
    },
}
JOBS = {name: job for group in GROUPS.values() for name, job in group.items()}
