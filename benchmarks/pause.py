"""How long training stands still for a save, under each callback."""

import json
import os
import re
import shutil
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path

import ray.train
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ray.train.huggingface import transformers as rays
from transformers import Trainer, TrainerCallback

from harness.jobs.cues import note, rank
from harness.jobs.job import Job
from harness.jobs.recipes import build, fsdp, gpt2, zero
from harness.machines import Machines, store
from ray_ckpt_bridge import CheckpointStore, RayTrainReportCallback, prepare_trainer
from ray_ckpt_bridge.upstream.fsdp_api import own_shard
from ray_ckpt_bridge.upstream.torch_api import innermost

from .report import summary

SAVES = 5
MB = 1_000_000


class Ballast(torch.nn.Module):
    """Weights that are saved but not trained: two cores could not train a model of this size in useful time."""

    def __init__(self, size):
        super().__init__()
        self.weights = torch.nn.ParameterList(
            torch.nn.Parameter(torch.rand(size // 40_000, 1000), False) for _ in range(10)
        )


def weigh_down(optimizer, size):
    weight, state = next(iter(innermost(optimizer).state.items()))
    state["ballast"] = torch.rand(size // 4, device=weight.device)


def ballast_of(optimizer):
    return [state["ballast"] for state in innermost(optimizer).state.values() if "ballast" in state]


def stir(tensors):
    """Change every block, as training would, so that all of them must be sent."""
    for tensor in tensors:
        own_shard(tensor).view(-1)[::100_000] += 1


class RayAsync(TrainerCallback):
    """Ray's callback, changed to its ASYNC upload mode. The copy is needed, as the Trainer rotates its folders."""

    def on_save(self, args, state, control, **kwargs):
        folder = tempfile.mkdtemp(dir="/scratch")
        shutil.copytree(f"{args.output_dir}/checkpoint-{state.global_step}", f"{folder}/checkpoint")
        mode = ray.train.CheckpointUploadMode.ASYNC
        ray.train.report({}, ray.train.Checkpoint.from_directory(folder), checkpoint_upload_mode=mode)


class Timed(Trainer):
    wrote = 0.0

    def _save_checkpoint(self, *args, **kwargs):
        began = time.monotonic()
        super()._save_checkpoint(*args, **kwargs)
        self.wrote = time.monotonic() - began


class Clock(TrainerCallback):
    """Three steps to a save. The first lasts as long as the last upload, as saves are minutes apart in real runs."""

    def __init__(self, trainer, ballast, idle):
        self.trainer, self.ballast, self.idle, self.ended = trainer, ballast, idle, None

    def on_step_begin(self, args, state, control, **kwargs):
        if self.ended:
            note("gap", [time.monotonic() - self.ended, getattr(self.trainer, "wrote", 0.0)])
            self.trainer.wrote = 0.0
        if state.global_step % 3 == 0 and state.global_step:
            self.idle()

    def on_step_end(self, args, state, control, optimizer, **kwargs):
        if self.ballast and state.global_step == 1:
            weigh_down(optimizer, self.ballast)
        stir([*self.trainer.model.ballast.parameters(), *ballast_of(optimizer)])
        dist.barrier()
        self.ended = time.monotonic()


LAYOUTS = {  # the settings, and the shares of the size that are weights and each rank's optimizer state
    "ddp": (dict, 1 / 3, 2 / 3),
    "fsdp": (lambda: fsdp(2, "SHARDED_STATE_DICT", ["GPT2Block", "Ballast"]), 1, 0),
    "zero2": (lambda: zero(2), 1 / 6, 1 / 3),  # which stores the weights twice
}


def pause_job(mode, size, layout="ddp"):
    """Ours is timed from outside only, as a Trainer that overrides its save is not staged."""
    settings, weights, moments = LAYOUTS[layout]
    model, is_ours = gpt2(), mode in ("ours", "unstaged")
    model.ballast = Ballast(int(size * weights))
    settings = {**settings(), "use_cpu": not torch.cuda.is_available(), "kind": Trainer if is_ours else Timed}
    trainer = build(model, max_steps=3 * SAVES + 2, save_steps=3, save_total_limit=1, **settings)
    idle = {"ray-async": ray.train.get_all_reported_checkpoints}.get(mode, lambda: time.sleep(2))
    trainer.add_callback(Clock(trainer, int(size * moments), (lambda: wait_for_upload(trainer)) if is_ours else idle))
    trainer.add_callback(StopBeforeTheLastSave())
    if mode.startswith("ray"):
        trainer.add_callback(RayAsync() if mode == "ray-async" else rays.RayTrainReportCallback())
    if is_ours:
        trainer.add_callback(RayTrainReportCallback(staged=mode == "ours"))
    with suppress(Enough):
        (prepare_trainer(trainer) if is_ours else trainer).train()
    if mode == "ours":
        time_the_rivals(trainer)


def time_the_rivals(trainer):
    """A bare copy of the bytes that this rank has stored, and torch's async_save of the weights and the optimizer."""
    files = CheckpointStore(os.environ["JOB_RUN"]).latest().contents.files
    size, device = sum(entry.size for entry in files if entry.rank == rank()), trainer.args.device
    source = torch.ones(size, dtype=torch.uint8, device=device)
    target = torch.ones(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    group = dist.new_group(backend="gloo")

    def timed(name, action):
        dist.barrier()
        began = time.monotonic()
        outcome = action()
        note(name, time.monotonic() - began)
        return outcome

    def save_async():
        state = {"model": trainer.model.state_dict(), "optimizer": ballast_of(trainer.optimizer)}
        return dcp.async_save(state, checkpoint_id="out/async", process_group=group)

    for _ in range(SAVES):
        timed("bare_copy", lambda: target.copy_(source))
        timed("async_save", save_async).result()
        shutil.rmtree("out/async")


def wait_for_upload(trainer):
    while not trainer._session.engine._background.has_ended:
        time.sleep(0.05)
    time.sleep(2)  # Ray takes one report in 2 s


class Enough(Exception):
    pass


class StopBeforeTheLastSave(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 3 * SAVES + 1:
            dist.barrier()
            raise Enough


def pauses(done, ranks=2):
    """From the second save on: the slowest rank's gap after that step, plus its gap after the next, where we report."""

    def slowest(name, part=lambda value: value):
        return [max(map(part, step)) for step in zip(*(done.notes(name, rank) for rank in range(ranks)), strict=True)]

    gaps, writes = slowest("gap", lambda pair: pair[0]), slowest("gap", lambda pair: pair[1])
    first, *whole = [gaps[at] + gaps[at + 1] for at in range(2, 3 * SAVES, 3)]
    found = {"first_pause": round(first, 3), "pause": summary(whole)}
    if any(writes):
        found["trainers_write"] = summary(writes[5 : 3 * SAVES : 3])
    if saves := re.findall(r"paused ([\d.]+) s, uploaded in ([\d.]+) s", done.log)[1:]:
        found["step_to_commit"] = summary([float(paused) + float(stored) for paused, stored in saves])
    return found | {name: summary(slowest(name)[1:]) for name in ("bare_copy", "async_save") if done.notes(name)}


def sent(node):
    """Bytes that a machine has put on its link."""
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.partition(":")[2].split()[0]) for line in lines if f"veth{node}:" in line)


def replicas_job():
    class Fill(TrainerCallback):
        def on_step_end(self, args, state, control, optimizer, **kwargs):
            weigh_down(optimizer, 200 * MB)

    prepare_trainer(build(max_steps=1, save_on_each_node=True, extras={"callbacks": [Fill()]})).train()


def main(path):
    results = {}
    polling = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "2"}  # Ray's default
    with store() as s3, Machines(polling) as machines, tempfile.TemporaryDirectory() as folder:

        def run(work, **settings):
            for node in machines.nodes:
                shutil.rmtree(machines.disk(node) / "out", ignore_errors=True)
            job = Job(machines, s3, tempfile.mkdtemp(dir=folder))
            with redirect_stdout(None):
                return job.submit(work, retention={"num_to_keep": 1}, **settings).succeeded(timeout=900)

        cases = [(mode, 600, layout) for layout in LAYOUTS for mode in ("floor", "ours")]
        cases += [("ours", 60, "ddp"), *((mode, 600, "ddp") for mode in ("unstaged", "ray", "ray-async"))]
        for mode, size, layout in cases:
            done = run(partial(pause_job, mode, size * MB, layout))
            name = mode + "-60MB" * (size == 60) + f"-{layout}" * (layout != "ddp")
            results[name] = pauses(done)
            print(name, results[name], flush=True)
            s3.delete(done.job.prefix)

        before = sent(1) + sent(2)
        done = run(replicas_job, workers=4, per_node=2)
        results["sent_over_size"] = round((sent(1) + sent(2) - before) / done.job.store.latest().size, 3)
    Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    from benchmarks import pause  # so that workers import the jobs by name

    pause.main(sys.argv[1])
