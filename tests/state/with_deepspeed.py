"""In a process of its own, as DeepSpeed changes much: what a `Checkpointer` says of an engine's parts."""

import json
import sys
from functools import partial
from pathlib import Path

import deepspeed
import torch

from harness.jobs.loops import network
from ray_ckpt_bridge import Checkpointer, ConfigurationError
from ray_ckpt_bridge.state import objects
from tests.state.test_stored_code import MakesAFolder

CONFIGS = {
    "zero1": {"zero_optimization": {"stage": 1, "reduce_bucket_size": 10_000}},
    "zero2": {"zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000}},
    "zero3": {"zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000}},
    "bf16": {"bf16": {"enabled": True}},
    "plain": {},
}


def initialize(name, model, optimizer):
    config = {"train_micro_batch_size_per_gpu": 4, **CONFIGS[name]}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def fresh():
    return (model := network()), torch.optim.AdamW(model.parameters())


def refusal(call):
    try:
        call()
    except ConfigurationError as error:
        return str(error)


def beside_a_trainer(critic):
    objects.refuse_what_deepspeed_trains(objects.within({"critic": critic}), "Name that engine")


def main(folder):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # only inference uses it, and it must be compiled
    said = {}
    for name in CONFIGS:
        engine = initialize(name, *(parts := fresh()))
        schedule = deepspeed.runtime.lr_schedules.WarmupLR(parts[1])
        states = {
            "model": {"model": parts[0]},
            "optimizer": {"optimizer": parts[1]},
            "layer in a list": {"parts": {"layers": [parts[0][0]]}},
            "its optimizer": {"optimizer": engine.optimizer},
            "others": {"schedule": schedule, **dict(zip(["model", "optimizer"], fresh(), strict=True))},
        }
        for case, state in states.items():
            said[f"{name}: {case}"] = refusal(lambda state=state: Checkpointer(folder / "run", state).close())
        said[f"{name}: beside a Trainer"] = refusal(partial(beside_a_trainer, parts[0]))
        said[f"{name}: its optimizer beside a Trainer"] = refusal(partial(beside_a_trainer, engine.optimizer))
        if name == "zero3":
            engine.save_checkpoint(folder / name, "global_step1", {"own": MakesAFolder(folder / "made by stored code")})

    for call in ("save", "resume"):
        model, optimizer = fresh()
        with Checkpointer(folder / call, {"model": model}) as checkpoints:
            checkpoints.save(0) if call == "resume" else None
        checkpoints = Checkpointer(folder / call, {"model": model})
        engine = initialize("zero2", model, optimizer)
        said[f"made before: {call}"] = refusal(checkpoints.resume if call == "resume" else partial(checkpoints.save, 1))
    (folder / "said.json").write_text(json.dumps(said))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
