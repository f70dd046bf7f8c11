"""Fine-tune on two local Ray nodes, kill one, resume, and compare with a run that was left alone."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from harness.cluster import ROOT, Cluster, kill_tree
from harness.proxy import FaultProxy
from harness.s3 import AWS_ENV, S3Server

STEPS, SAVE_STEPS, KILLED_AFTER = 8, 4, 7
BEGAN = time.monotonic()


def say(text):
    print(f"[{time.monotonic() - BEGAN:4.0f} s] {text}", flush=True)


def finetune(cluster, storage, name, model, save_steps, on_line=lambda line: None):
    command = [sys.executable, ROOT / "examples/finetune.py", f"--storage-path={storage}", f"--name={name}"]
    command += [f"--model={model}", f"--steps={STEPS}", f"--save-steps={save_steps}", "--cpus-per-worker=4"]
    command += ["--logging-steps=1", "--snapshot-every=1s"]  # on two cores, 1% allows only one in minutes
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    job = subprocess.Popen(command, cwd=cluster.disk(0), env=cluster.env, **options)
    log = []
    try:
        for line in job.stdout:
            log.append(line)
            on_line(line)
        job.wait()
    finally:
        kill_tree(job)
    if job.returncode:
        sys.exit(f"{''.join(log[-60:])}\nThe run {name!r} failed.")
    return "".join(log)


def finetune_and_kill_a_node(cluster, s3, model):
    with FaultProxy(s3.port) as proxy:
        # Ray forwards a worker's log late, and a small model would finish before the kill.
        last_save = proxy.hold("PUT", f"step{STEPS:08d}")

        losses, said = defaultdict(set), []  # by process. Ray may forward a line twice.

        def kill_between_two_saves(line):
            if "[ray-ckpt] " in line:
                said.append(line.partition("[ray-ckpt] ")[2].strip())
                say(f"  {said[-1]}")
            for process, logged in re.findall(r"pid=(\d+).* ({'loss'.*?})", line):  # not a report's metrics
                losses[process].add(logged)
            is_saved = any(each.startswith(f"Saved step {SAVE_STEPS}:") for each in said)
            if is_saved and max(map(len, losses.values()), default=0) >= KILLED_AFTER and "killed" not in said:
                said.append("killed")
                cluster.kill(1)
                last_save.release()
                say("Killed node 1 and wiped its disk; an empty node takes its place")
                cluster.heal()

        log = finetune(cluster, s3.uri("runs", proxy.port), "disturbed", model, SAVE_STEPS, kill_between_two_saves)
    if not (resumed := re.search(r"Resuming from step (\d+),", log)):
        sys.exit("FAILED: the run did not resume.")
    reached = max(int(resumed[1]), *map(len, [*losses.values()][:2]))
    say(
        f"The node went after step {reached}, and cost {reached - int(resumed[1])} step(s). With checkpoints alone "
        f"it would have cost {reached - SAVE_STEPS}"
    )


def weights(uri, folder):
    from transformers import AutoModelForCausalLM, logging

    from ray_ckpt_bridge import restore

    logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(restore(uri, folder, export="model")).state_dict()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a model on the Hub, or 'tiny' for no download"
    )
    model = parser.parse_args().model.strip()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ENV)
    if Path(model).is_dir():
        model = str(Path(model).absolute())
    elif model != "tiny":
        from huggingface_hub import snapshot_download

        say(f"Downloading {model}")
        model = snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.model", "model*.safetensors"])

    with tempfile.TemporaryDirectory() as folder, S3Server(folder, "moto") as s3, Cluster(warm=False) as cluster:
        say(f"Started an S3 server and two Ray nodes that share no folder. Training {STEPS} steps, undisturbed")
        finetune(cluster, s3.uri("runs"), "undisturbed", model, STEPS)
        cluster.wipe()
        say("Training the same again, and killing a node after the first save")
        finetune_and_kill_a_node(cluster, s3, model)
        expected, actual = (
            weights(s3.uri(f"runs/{name}"), Path(folder, name)) for name in ("undisturbed", "disturbed")
        )
        if differing := [name for name in expected if not expected[name].equal(actual[name])]:
            sys.exit(f"FAILED: {len(differing)} of {len(expected)} tensors differ from the undisturbed run's.")
        say(f"Loaded both models from S3 with from_pretrained: all {len(expected)} tensors match, bit for bit")


if __name__ == "__main__":
    main()
