"""What recording the steps after a save costs the training thread, in one process with no Ray."""

import logging
import statistics
import tempfile
import time

import torch

from harness.jobs.recipes import gpt2, rows
from ray_ckpt_bridge import Checkpointer

from .report import summary

SAVES, STEPS = 10, 8


def measure():
    """A step's time varies by more than the cost, so the clock runs around the hooks and `due()` alone."""
    torch.set_num_threads(1)
    logging.getLogger("ray_ckpt_bridge").setLevel(logging.WARNING)
    model, batch = gpt2(256, 2), torch.stack([row["input_ids"] for row in rows(64)])
    optimizer, marks = torch.optim.AdamW(model.parameters()), {}
    forward = model.forward

    def timed_forward(**inputs):
        began = time.perf_counter()
        output = forward(**inputs)
        marks["forward"] = time.perf_counter() - began
        return output

    model.forward = timed_forward
    steps, costs = [], {"recorded": [], "other": []}
    with tempfile.TemporaryDirectory() as folder, Checkpointer(folder, {"m": model, "o": optimizer}) as checkpoints:
        for step in range(checkpoints.resume(), (SAVES + 1) * STEPS):
            began = time.perf_counter()
            loss = model(input_ids=batch, labels=batch).loss
            hooks = time.perf_counter() - began - marks["forward"]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            ended = time.perf_counter()
            checkpoints.due()
            if step >= STEPS:
                costs["recorded" if step % STEPS < 3 else "other"].append(hooks + time.perf_counter() - ended)
                steps.append(ended - began)
            if (step + 1) % STEPS == 0:
                checkpoints.save(step + 1)
                checkpoints.wait()
    usual = statistics.median(steps)
    shares = {f"{kind} steps, % of a step": summary([100 * each / usual for each in costs[kind]]) for kind in costs}
    return {"step": summary(steps), **shares}
