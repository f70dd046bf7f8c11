"""How long training stands still for a save, under each callback."""

import json
import re
import shutil
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path

import ray.train
import torch
import torch.distributed as dist
from ray.train.huggingface import transformers as rays
from transformers import Trainer, TrainerCallback

from harness.jobs.cues import note
from harness.jobs.job import Job
from harness.jobs.recipes import build, fsdp, gpt2
from harness.machines import Machines, store
from ray_ckpt_bridge import prepare_trainer

from .report import summary

SAVES = 5
MB = 1_000_000


class Ballast(torch.nn.Module):
    """Weights that are saved but not trained: two cores could not train a model of this size in useful time."""

    def __init__(self, size):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.nn.Parameter(torch.rand(size // 40), False) for _ in range(10))


def weigh_down(optimizer, size):
    weight, state = next(iter(optimizer.state.items()))
    state["ballast"] = torch.rand(size // 4, device=weight.device)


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
            note("gap", [time.monotonic() - self.ended, self.trainer.wrote])
            self.trainer.wrote = 0.0
        if state.global_step % 3 == 0 and state.global_step:
            self.idle()

    def on_step_end(self, args, state, control, optimizer, **kwargs):
        if self.ballast and state.global_step == 1:
            weigh_down(optimizer, self.ballast)
        dist.barrier()
        self.ended = time.monotonic()


def pause_job(mode, size, sharded):
    model = gpt2()
    model.ballast = Ballast(size if sharded else size // 3)
    settings = fsdp(2, "SHARDED_STATE_DICT", ["GPT2Block", "Ballast"]) if sharded else {}
    settings["use_cpu"] = not torch.cuda.is_available()
    trainer = build(model, kind=Timed, max_steps=3 * SAVES + 2, save_steps=3, save_total_limit=1, **settings)
    idle = {"ours": lambda: wait_for_upload(trainer), "ray-async": ray.train.get_all_reported_checkpoints}
    trainer.add_callback(Clock(trainer, 0 if sharded else size * 2 // 3, idle.get(mode, lambda: time.sleep(2))))
    trainer.add_callback(StopBeforeTheLastSave())
    if mode.startswith("ray"):
        trainer.add_callback(RayAsync() if mode == "ray-async" else rays.RayTrainReportCallback())
    with suppress(Enough):
        (prepare_trainer(trainer) if mode == "ours" else trainer).train()


def wait_for_upload(trainer):
    while not trainer._session.engine.background.landed:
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
    """For each save: the slowest rank's gap after that step, plus its gap after the next, where we report."""
    by_rank = [done.notes("gap", rank) for rank in range(ranks)]
    gaps, writes = ([max(pair[part] for pair in step) for step in zip(*by_rank, strict=True)] for part in (0, 1))
    whole = [gaps[at] + gaps[at + 1] for at in range(2, 3 * SAVES, 3)]
    written = writes[2 : 3 * SAVES : 3]
    return {
        "pause": summary(whole),
        "trainers_write": summary(written),
        "beyond_the_write": summary([pause - write for pause, write in zip(whole, written, strict=True)]),
        "pause_over_write": summary([pause / write for pause, write in zip(whole, written, strict=True)]),
    }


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

        cases = [(mode, 600, False) for mode in ("floor", "ray", "ray-async", "ours")]
        cases += [("ours", 60, False), *((mode, 600, True) for mode in ("floor", "ray", "ours"))]
        for mode, size, sharded in cases:
            done = run(lambda mode=mode, size=size, sharded=sharded: pause_job(mode, size * MB, sharded))
            name = mode + "-60MB" * (size == 60) + "-fsdp" * sharded
            results[name] = pauses(done)
            if uploads := re.findall(r"uploaded in ([\d.]+) s", done.log):
                results[name]["upload"] = summary([float(seconds) for seconds in uploads])
            print(name, results[name], flush=True)
            s3.delete(done.job.prefix)

        before = sent(1) + sent(2)
        done = run(replicas_job, workers=4, per_node=2)
        results["sent_over_size"] = round((sent(1) + sent(2) - before) / done.job.store.latest().size, 3)
    Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    from benchmarks import pause  # so that workers import the jobs by name

    pause.main(sys.argv[1])
