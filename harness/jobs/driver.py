"""The driver of one test job, as a user would write it. `job.py` starts it with a file of settings."""

import importlib
import json
import os
import pickle
import sys
import time
from contextlib import suppress
from pathlib import Path

import ray
import ray.train
from ray.train.torch import TorchTrainer

from harness.cluster import SLOTS


def describe(checkpoint):
    return checkpoint and os.path.basename(checkpoint.path)


def build(spec):
    def loop():
        os.environ.update(JOB_FOLDER=spec["folder"], JOB_RUN=spec["run"], JOB_SUBMISSION=spec["submission"])
        if not spec["snapshots"]:  # or a resume's step would depend on the clock
            with suppress(ImportError):
                importlib.import_module("ray_ckpt_bridge.engine.options")._snapshot_every = lambda value: None
        spec["work"]()

    config = ray.train.RunConfig(
        name=spec["name"],
        storage_path=spec["storage"],
        storage_filesystem=spec["filesystem"] and spec["filesystem"](),
        failure_config=ray.train.FailureConfig(max_failures=spec["max_failures"]),
        checkpoint_config=ray.train.CheckpointConfig(**spec["retention"]),
    )
    if spec["prepare"]:
        from ray_ckpt_bridge import prepare_run

        config = prepare_run(config, **({} if spec["prepare"] is True else spec["prepare"]))
    resources = {"CPU": 1, "slot": SLOTS // spec["per_node"], **({"GPU": 1} if spec["gpu"] else {})}
    scaling = ray.train.ScalingConfig(
        num_workers=spec["workers"], use_gpu=spec["gpu"], resources_per_worker=resources, **spec["scaling"]
    )
    datasets = spec["datasets"] and spec["datasets"]()
    split = spec["dataset_config"] and spec["dataset_config"]()
    return TorchTrainer(loop, scaling_config=scaling, run_config=config, datasets=datasets, dataset_config=split)


def main(path):
    spec = pickle.loads(path.read_bytes())
    address = os.environ["RAY_ADDRESS"]
    ray.init(address=address, _node_ip_address=address.partition(":")[0], runtime_env=spec.get("runtime_env"))
    try:
        result = spec["launch"](lambda: build(spec)) if spec["launch"] else build(spec).fit()
        outcome = result and {
            "metrics": result.metrics,
            "checkpoint": describe(result.checkpoint),
            "kept": [(describe(checkpoint), metrics) for checkpoint, metrics in result.best_checkpoints or ()],
            "after": spec["after"] and spec["after"](result),
        }
    except Exception as error:
        outcome = {"error": f"{type(error).__name__}: {error}\n{error.__cause__ or ''}"}
    path.with_suffix(".json").write_text(json.dumps(outcome or {}, default=str))
    time.sleep(0.4)  # the workers' last lines are still on their way
    ray.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
