"""How long a resume takes to reach its first step in a `datasets` stream, at one position and at ten times that.

Run it as `python -m benchmarks.seeking`. It is one process with no cluster, and its run is a local folder.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

from transformers import PrinterCallback, TrainerCallback

from harness.jobs.data_recipes import stream
from harness.jobs.recipes import build, gpt2
from ray_ckpt_bridge import prepare_trainer
from ray_ckpt_bridge.cluster.hosts.local import LocalHost
from ray_ckpt_bridge.cluster.run import hosted_by

from .report import summary

POSITIONS, ROWS_A_STEP = (200, 2000), 8


class FirstStep(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        raise InterruptedError


def trainer(folder, steps, on_read=None):
    data = stream(10 * ROWS_A_STEP * max(POSITIONS), shard_rows=1000, on_read=on_read)
    sizes = {"per_device_train_batch_size": ROWS_A_STEP, "gradient_accumulation_steps": 1}
    made = build(gpt2(), data, output_dir=str(folder / "out"), max_steps=steps, save_steps=10**6, **sizes)
    made.remove_callback(PrinterCallback)
    return made


def train(made, folder):
    (folder / "run").mkdir(exist_ok=True)
    with hosted_by(LocalHost(folder / "run")):
        prepare_trainer(made).train()


def until_the_first_step(folder, position, prepared):
    """Seconds from the call of train(), and rows read."""
    read = []
    made = trainer(folder, 2 * position, lambda: read.append(1))
    made.add_callback(FirstStep())
    began = time.perf_counter()
    try:
        train(made, folder) if prepared else made.train(str(folder / f"out/checkpoint-{position}"))
    except InterruptedError:
        return time.perf_counter() - began, len(read)
    raise RuntimeError("The resume took no step.")


def measure(repeats=5):
    results = {"plain": {}, "ours": {}}
    with tempfile.TemporaryDirectory() as root:
        folders = {position: Path(root, str(position)) for position in POSITIONS}
        for position, folder in folders.items():
            folder.mkdir()
            train(trainer(folder, position), folder)
        for name, result in results.items():
            rounds = [
                [until_the_first_step(folder, position, name == "ours") for position, folder in folders.items()]
                for _ in range(repeats)
            ]
            medians = []
            for position, runs in zip(POSITIONS, zip(*rounds, strict=True), strict=True):
                seconds, rows = zip(*runs, strict=True)
                result[position] = {"seconds": summary(seconds), "rows_read": max(rows)}
                medians.append(statistics.median(seconds))
            result["ratio"] = round(medians[1] / medians[0], 2)
    return results


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
