"""Run the rendered `local` overlay as KubeRay and the kubelet would, through an eviction and a job retry."""

import json
import re
import time

from ray_ckpt_bridge import CheckpointStore
from tests.deploy.pods import LOCAL, Pods, s3_pod
from tests.deploy.rendering import render


def exported(s3, name):
    run = CheckpointStore(s3.format(f"checkpoints/runs/default-{name}"))
    return {entry.path: entry.blocks for entry in run.export().latest().contents.files}["model.safetensors"]


def main():
    objects = render(LOCAL)
    with s3_pod(objects) as s3, Pods(objects) as pods:
        pods.execute("keyless", AWS_ACCESS_KEY_ID=None, AWS_SECRET_ACCESS_KEY=None)
        pods.expect("keyless", "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        assert "RayTrainWorker" not in pods.output("keyless")

        pods.execute("undisturbed", RUN_NAME="undisturbed")
        pods.expect("undisturbed", "Finished: ")

        pods.submit("first")
        pods.expect("first", "Starting from step 0")
        noticed = r"(?s)being preempted.*?Saved step (\d+)"
        began = time.monotonic()
        pods.evict(2, lambda: re.search(noticed, pods.output("first")))
        took = time.monotonic() - began
        saved = int(pods.expect("first", noticed)[1])
        pods.heal()
        resumed = int(pods.expect("first", r"Resuming from step (\d+)")[1])
        assert resumed >= saved > 0
        later = int(pods.expect("first", r"(?s)Resuming from.*?Saved step (\d+)")[1])

        pods.retry()
        pods.submit("retry")
        assert int(pods.expect("retry", r"Resuming from step (\d+)")[1]) >= later
        assert "Finished: " in pods.printed("retry")
        assert "no step is taken" not in pods.output("retry")
        assert exported(s3, "finetune") == exported(s3, "undisturbed")
        print(json.dumps({"seconds from SIGTERM to commit": round(took, 1), "saved": saved, "resumed": resumed}))


if __name__ == "__main__":
    main()
