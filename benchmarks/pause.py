"""How long training stands still for a save, under each callback."""

import json
import math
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
from torch.distributed.checkpoint.state_dict import get_state_dict
from transformers import Trainer, TrainerCallback

from harness.agents import process_of
from harness.jobs.cues import note, rank
from harness.jobs.job import Job
from harness.jobs.recipes import build, fsdp, gpt2, zero
from harness.machines import Machines, store
from ray_ckpt_bridge import CheckpointStore, RayTrainReportCallback, prepare_trainer
from ray_ckpt_bridge.cluster.run import current_run
from ray_ckpt_bridge.core import interval
from ray_ckpt_bridge.upstream import safetensors_api, serialization_api
from ray_ckpt_bridge.upstream.torch_api import innermost

from .ballast import weigh_down
from .report import summary
from .transfer import touch_memory

SAVES = 5
MB = 1_000_000
LINK = 1e9 / 8  # bytes a second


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

    def __init__(self, trainer, idle):
        self.trainer, self.idle, self.ended = trainer, idle, None

    def on_step_begin(self, args, state, control, **kwargs):
        if self.ended:
            note("gap", [time.monotonic() - self.ended, getattr(self.trainer, "wrote", 0.0)])
            self.trainer.wrote = 0.0
        if state.global_step % 3 == 0 and state.global_step:
            self.idle()
            note("peak", memory("VmHWM"))

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step % 3 == 0:
            if rank() == 0:
                touch_memory(2000 * MB)
            Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
            note("resident", memory("VmRSS"))
        dist.barrier()
        self.ended = time.monotonic()


def memory(kind):
    return int(re.search(rf"{kind}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / MB


def in_zero(stage):
    settings = zero(stage)
    buckets = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")
    settings["deepspeed"]["zero_optimization"] |= dict.fromkeys(buckets, 10_000_000)
    return settings


LAYOUTS = {
    "ddp": dict,
    "fsdp": partial(fsdp, 2, "SHARDED_STATE_DICT"),
    "fsdp-full": partial(fsdp, 2, "FULL_STATE_DICT"),
    "zero2": partial(in_zero, 2),
    "zero3": partial(in_zero, 3),
}


def real_model(size, layout, **changes):
    """A Trainer of a GPT-2 whose weights and AdamW moments have about that size. 600 MB are 4 layers of width 1,024."""
    model = gpt2(1024, round(size / 151 / MB)) if size >= 151 * MB else gpt2(2 * round(math.sqrt(size / 2304)), 4)
    settings = {"use_cpu": not torch.cuda.is_available(), "gradient_accumulation_steps": 1, "learning_rate": 1e-4}
    return build(model, **LAYOUTS[layout](), **{**settings, **changes})


def slow_down_the_writes():
    """To the link's speed: each tensor, or each megabyte of weights, is written when its time has come."""
    write_records, due = serialization_api.write_records, 0.0

    def wait(size):
        nonlocal due
        due = max(due, time.monotonic() - 0.05) + size / LINK
        time.sleep(max(0, due - time.monotonic()))

    class Slow(dict):
        def __getitem__(self, name):
            wait((storage := super().__getitem__(name)).nbytes)
            return storage

    def write(weights, metadata, to):
        with open(to, "wb") as file:
            for piece in safetensors_api.pieces(weights, metadata):
                for at in range(0, len(piece), MB):
                    wait(len(piece[at : at + MB]))
                    file.write(piece[at : at + MB])

    serialization_api.write_records = lambda records, storages, to: write_records(records, Slow(storages), to)
    safetensors_api.write = write


def pause_job(mode, size, layout="ddp"):
    """Ours is timed from outside only, as a Trainer that overrides its save is not staged."""
    is_ours = mode in ("ours", "unstaged", "slow-disk")
    interval.FIRST = math.inf  # the agents hold each checkpoint, as by default, and no snapshot falls into a gap
    if mode == "slow-disk":
        slow_down_the_writes()
    length = {"max_steps": 3 * SAVES + 2, "save_steps": 3, "save_total_limit": 1}
    trainer = real_model(size, layout, kind=Trainer if is_ours else Timed, **length)
    idle = {"ray-async": ray.train.get_all_reported_checkpoints}.get(mode, lambda: time.sleep(2))
    trainer.add_callback(Clock(trainer, (lambda: wait_for_upload(trainer)) if is_ours else idle))
    trainer.add_callback(StopBeforeTheLastSave())
    if mode.startswith("ray"):
        trainer.add_callback(RayAsync() if mode == "ray-async" else rays.RayTrainReportCallback())
    if is_ours:
        trainer.add_callback(RayTrainReportCallback(staged=mode != "unstaged"))
    with suppress(Enough):
        (prepare_trainer(trainer) if is_ours else trainer).train()
    if is_ours and current_run().agent.site:
        note("agent", process_of(current_run().agent).memory_full_info().uss / MB)
    if mode == "ours" and layout != "fsdp-full":
        time_the_rivals(trainer, layout)


def time_the_rivals(trainer, layout):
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
        model, optimizer = trainer.model, innermost(trainer.optimizer)
        if layout == "fsdp":
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        elif layout == "ddp":
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        else:  # each rank has its own part of the moments, and of the fp32 weights
            own = [optimizer.state_dict()["state"], [group["params"][0].data for group in optimizer.param_groups]]
            state = {"model": model.state_dict(), f"rank {rank()}": own}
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
        found["logged_pause"] = summary([float(paused) for paused, _ in saves])
        found["step_to_commit"] = summary([float(paused) + float(stored) for paused, stored in saves])
    peaks = [peak - before for peak, before in zip(done.notes("peak", 0), done.notes("resident", 0), strict=False)]
    found["MB that a save adds to rank 0"] = summary(peaks, 0)
    if agents := done.notes("agent"):
        found |= {"agent MB": round(max(agents)), "checkpoint MB": round(done.job.store.latest().size / MB)}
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


def main(path, *only):
    results = {}
    polling = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "2"}  # Ray's default
    with store() as s3, Machines(polling) as machines, tempfile.TemporaryDirectory() as folder:

        def run(work, **settings):
            machines.remove_outputs()
            job = Job(machines, s3, tempfile.mkdtemp(dir=folder))
            with redirect_stdout(None):
                return job.submit(work, retention={"num_to_keep": 1}, snapshots=True, **settings).succeeded(timeout=900)

        cases = [(mode, 600, layout) for layout in ("ddp", "fsdp", "zero2", "fsdp-full") for mode in ("floor", "ours")]
        cases += [(mode, 600, "ddp") for mode in ("slow-disk", "unstaged", "ray", "ray-async")]
        for mode, size, layout in [*cases, ("ours", 60, "ddp")]:
            name = mode + "-60MB" * (size == 60) + f"-{layout}" * (layout != "ddp")
            if only and name not in only:
                continue
            done = run(partial(pause_job, mode, size * MB, layout))
            results[name] = pauses(done)
            print(name, results[name], flush=True)
            s3.delete(done.job.prefix)

        if not only:
            before = sent(1) + sent(2)
            done = run(replicas_job, workers=4, per_node=2)
            results["sent_over_size"] = round((sent(1) + sent(2) - before) / done.job.store.latest().size, 3)
    Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    from benchmarks import pause  # so that workers import the jobs by name

    pause.main(*sys.argv[1:])
