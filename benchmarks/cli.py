"""How long `ray-ckpt` takes to answer, as a whole process: `--help`, `ls` of 1,000 checkpoints, `report` of 2,000.

Run it as `python -m benchmarks.cli`, with `minio` on PATH.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from harness.s3 import AWS_ENV, S3Server
from ray_ckpt_bridge.core import manifest as manifests
from ray_ckpt_bridge.core import names
from ray_ckpt_bridge.core.manifest import FileEntry, Manifest, block_size_for
from ray_ckpt_bridge.store.records import ray_list
from ray_ckpt_bridge.store.records.ray_list import RayList

TARGETS = {"help": 0.5, "ls": 3.0, "report": 5.0}  # seconds
# What DDP on 8 ranks saves of a model with 125M parameters. Sizes decide how many hashes a manifest has.
SIZES = {
    "model.safetensors": 500_000_000,
    "optimizer.pt": 1_000_000_000,
    **dict.fromkeys(["config.json", "scheduler.pt", "trainer_state.json", "training_args.bin"], 5_000),
    **{f"rng_state_{rank}.pth": 15_000 for rank in range(8)},
}


def measure(checkpoints: int = 1000, repeats: int = 7) -> dict[str, Any]:
    """Seconds for each command: the median and the extremes of `repeats` runs that follow one warm-up."""
    if not shutil.which("minio"):
        raise SystemExit("This benchmark needs `minio` on PATH.")
    with tempfile.TemporaryDirectory() as folder:
        env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | AWS_ENV
        # An installed package has its bytecode; a checkout may not. The warm-up compiles it.
        env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{folder}/bytecode"}
        results = {"help": _timed(["--help"], env, repeats, lines=1)}
        with S3Server(folder, "minio") as server:
            _fill(server, "run", checkpoints)
            results["ls"] = _timed(["ls", server.uri("run")], env, repeats, lines=checkpoints + 1)
            _fill(server, "long", 2 * checkpoints)  # with no history, so that the report must read manifests
            results["report"] = _timed(["report", server.uri("long"), "--json"], env, repeats, lines=10)
    return {
        "checkpoints": checkpoints,
        "repeats": repeats,
        "cores": os.cpu_count(),
        "load_average": round(os.getloadavg()[0], 2),
        **{name: {**result, "target_s": TARGETS[name]} for name, result in results.items()},
    }


def _fill(server: S3Server, prefix: str, count: int) -> None:
    """Manifests and Ray's list, which is all that `ls` reads."""
    claim = names.Claim(1, "0123456789abcdef")
    files = [
        FileEntry(path, size, 0, block_size_for(size), ["0" * 32] * -(-size // block_size_for(size)))
        for path, size in SIZES.items()
    ]
    commits = []
    for number in range(1, count + 1):
        step = 100 * number
        metrics = {"loss": 1 / number, "eval_loss": 2 / number, "learning_rate": 1e-4, "epoch": number / count}
        manifest = Manifest(
            step,
            files,
            world_size=8,
            layout="ddp",
            resumable=True,
            ranking={"key": "eval_loss", "mode": "min"},
            metrics=metrics,
            metric_steps=dict.fromkeys(metrics, step),
            arguments={f"argument_{index}": index for index in range(30)},
        )
        commits.append((str(names.SaveName(claim, number, step)), manifest))
    objects = {f"{name}/{names.MANIFEST}": manifests.dumps(manifest) for name, manifest in commits}
    objects |= {ray_list.FILE: RayList.of(commits).dumps(), f"{names.ATTEMPTS}/{claim}": b"."}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: server.write(f"{prefix}/{key}", objects[key]), objects))


def _timed(arguments: list[str], env: dict[str, str], repeats: int, lines: int) -> dict[str, float]:
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "ray_ckpt_bridge.cli", *arguments], env=env, capture_output=True)
        seconds.append(round(time.perf_counter() - start, 3))
        if done.returncode or done.stderr or done.stdout.count(b"\n") < lines:
            raise RuntimeError(f"`ray-ckpt {arguments[0]}` gave no full answer: {done.stderr.decode()}")
    return {"median_s": statistics.median(seconds[1:]), "min_s": min(seconds[1:]), "max_s": max(seconds[1:])}


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
