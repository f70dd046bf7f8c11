"""A Trainer in a test job: callbacks that act on cue, and ways to train that note the outcome."""

import torch.distributed as dist
from transformers import TrainerCallback

from harness.jobs.cues import (
    die,
    digest,
    first_time,
    note,
    rank,
    wait_for_commit,
    wait_for_record,
    wipe,
)
from ray_ckpt_bridge import RayTrainReportCallback, prepare_trainer


class On(TrainerCallback):
    """`On("step_end", 5, action)` calls `action(control)` at that event; a step or rank of None means any."""

    def __init__(self, event, step, action, on_rank=None):
        def handle(args, state, control, **kwargs):
            if step in (None, state.global_step) and on_rank in (None, rank()):
                action(control)

        setattr(self, f"on_{event}", handle)


def crash_at(step, committed=None, recorded=False):
    """Kill the last rank once, as it begins the step after `step`, when `committed` is in the store."""

    def crash(control):
        if rank() == dist.get_world_size() - 1 and first_time(f"crash{step}"):
            if committed:
                wait_for_commit(committed)
                if recorded:
                    wait_for_record(committed)
            die()

    return On("step_begin", step, crash)


class Steps(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        note("step", state.global_step)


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
