"""Trainers for which any number of workers gives the same training: no dropout, and 12 rows to a step on two."""

import os
import zlib

import torch

from harness.jobs.cues import note, rank, whole_state
from harness.jobs.recipes import gpt2, scored

# Adam would blow the rounding noise of a gradient that should be zero up to a whole step.
STEADY = {"gradient_accumulation_steps": 3, "adam_epsilon": 1e-3, "weight_decay": 0.1, "warmup_steps": 2}
TOLERANCE = 1e-4


def impatiently(make_trainer):
    """Ray still counts a node that has just gone, and would wait a minute for it."""
    os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = "5"
    return make_trainer().fit()


ELASTIC = {
    "workers": (1, 2),
    "scaling": {"elastic_resize_monitor_interval_s": 0.5},
    "prepare": True,
    "launch": impatiently,
}


def steady(model=None, scores=None, **changes):
    model = gpt2(dropout=0.0) if model is None else model
    return scored(scores or {}, model=model, **{**STEADY, "save_steps": 3, "eval_steps": 3, **changes})


def row_ids(batch):
    return [zlib.crc32(row.cpu().numpy().tobytes()) for row in batch["input_ids"]]


def noting_rows(trainer, name="rows"):
    """Note each batch as its step, the learning rate and its rows."""

    class Noting(type(trainer)):
        def training_step(self, model, inputs, *args):
            note(name, [self.state.global_step + 1, self.optimizer.param_groups[0]["lr"], row_ids(inputs)])
            return super().training_step(model, inputs, *args)

    trainer.__class__ = Noting
    return trainer


def by_step(notes):
    """The sorted rows of all ranks in each step."""
    steps = {}
    for step, _, rows in notes:
        steps[step] = sorted([*steps.get(step, []), *rows])
    return dict(sorted(steps.items()))


def keep_weights(model, file):
    weights = {name: weight.detach().clone() for name, weight in whole_state(model).items()}
    if rank() == 0:
        torch.save(weights, file)


def distance(first, second):
    first, second = torch.load(first), torch.load(second)
    assert first.keys() == second.keys()
    return max(float((first[name] - second[name]).abs().max()) for name in first)
