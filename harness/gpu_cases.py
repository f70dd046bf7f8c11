"""The cases of `make gpu-test` that run under Ray. Each has one worker, which takes a GPU if Ray gave it one."""

import os
import shutil
import site
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import pause, snapshots
from harness import gpu_devices
from harness.cluster import ROOT, Cluster
from harness.jobs.cues import note, wipe
from harness.jobs.job import Job
from harness.jobs.recipes import build, fsdp, in_fp16, lora
from harness.jobs.worker import On, crash_at, note_uninterrupted, train

PATIENCE = 300  # seconds for one job


def compiled(**settings):
    backend = "inductor" if torch.cuda.is_available() else "aot_eager"  # which needs no minutes of C++
    return build(torch_compile=True, torch_compile_backend=backend, **settings)


def sharded(**settings):
    return build(bf16=True, **fsdp(2, "SHARDED_STATE_DICT"), **settings)


CASES = {
    # name: (the Trainer, what must be seen of it after the resume)
    "bf16": (partial(build, bf16=True), {"torch.bfloat16"}),
    "fp16": (in_fp16, {"torch.float16", "a skipped step"}),
    "lora": (lambda **settings: build(lora(), bf16=True, **settings), {"torch.bfloat16", "PeftModel"}),
    "compiled": (compiled, {"OptimizedModule", "a compiled graph"}),
    "fsdp2": (sharded, {"torch.bfloat16", "FSDPModule"}),
}


def killed_and_resumed(name, on_gpu):
    def make():
        return CASES[name][0](use_cpu=not on_gpu, full_determinism=True)

    def note_skips(control):
        if trainer.accelerator.optimizer_step_was_skipped:
            seen.add("a skipped step")

    note_uninterrupted(make)
    wipe()
    trainer, seen = make(), set()
    if not trainer.args.torch_compile:  # a hook would break the graph
        layer = trainer.model.transformer.h[0].mlp.c_fc
        layer.register_forward_hook(lambda module, inputs, output: seen.add(str(output.dtype)))
    train(trainer, On("step_end", None, note_skips), crash_at(9, committed=8))
    seen.update(kind.__name__ for model in (trainer.model, trainer.model_wrapped) for kind in type(model).__mro__)
    seen.update(weight.device.type for weight in trainer.model.parameters())
    if torch._dynamo.utils.counters["stats"]["unique_graphs"]:
        seen.add("a compiled graph")
    note("seen", sorted(seen))


def lacking(name, on_gpu):
    """What this case alone needs, and does not find."""
    if name == "lora" and not find_spec("peft"):
        yield "peft"
    if name == "compiled" and on_gpu:
        if not find_spec("triton"):
            yield "triton"
        if not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
            yield "a C compiler"


def check_resume(name, on_gpu, run):
    missing = " and ".join(lacking(name, on_gpu))
    assert not missing, f"it needs {missing}, which this environment lacks"
    done = run(partial(killed_and_resumed, name, on_gpu), max_failures=1)
    [seen] = done.notes("seen")
    absent = {*CASES[name][1], "cuda" if on_gpu else "cpu"}.difference(seen)
    assert not absent, f"the job showed no sign of {absent}"
    assert done.steps == [*range(1, 10), *range(9, 13)], f"the steps were {done.steps}"
    assert done.weights == done.expected, "the weights differ from those of a plain Trainer that never stopped"
    assert not done.lines("WARNING"), done.lines("WARNING")
    assert not done.lines("Training waits while"), "its saves were not staged"
    assert not done.job.damage(), done.job.damage()
    return "killed after step 9, resumed from the staged step 8, and ended with identical weights"


TIMES = ("pause", "trainers_write", "step_to_commit", "bare_copy", "async_save")


def time_pause(mode, megabytes, run):
    done = run(partial(pause.pause_job, mode, megabytes * pause.MB), retention={"num_to_keep": 1})
    assert not done.lines("Training waits while"), done.lines("Training waits while")
    figures = pause.pauses(done, ranks=1)
    medians = ", ".join(f"{name} {figure['median']} s" for name, figure in figures.items() if name in TIMES)
    return f"for a save of {megabytes} MB: {medians}"


def time_snapshots(megabytes, run):
    ours, none = (
        snapshots.step_times(run(partial(snapshots.real_steps, mode, megabytes * pause.MB, seconds), snapshots=True))
        for mode, seconds in [("ours", 180), ("none", 40)]
    )
    assert "snapshots at" in ours, "it took no snapshot"
    return f"for {megabytes} MB they cost {snapshots.cost(ours, none)}: {ours}, and without them {none}"


class LocalStorage:
    """Takes an S3 server's place in a `Job`."""

    def __init__(self, folder):
        self.folder = folder

    def new_prefix(self):
        return uuid.uuid4().hex[:10]

    def uri(self, prefix):
        return f"{self.folder}/{prefix}"


def two_nodes(on_gpu):
    """Both have the same card, so that two cases run at once. CUDA does not survive a fork, so workers start cold."""
    if not on_gpu:
        return Cluster()
    env = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUSERBASE": site.getuserbase(),  # the nodes have another HOME
    }
    return Cluster(warm=False, gpus=1, env=env)


def run_all(on_gpu):
    """Returns the names of the cases that failed."""
    failed = gpu_devices.run_all(on_gpu)
    with two_nodes(on_gpu) as cluster, tempfile.TemporaryDirectory() as folder:

        def failure(name, check):
            job = Job(cluster, LocalStorage(folder), Path(folder, name))

            def run(work, **settings):
                submission = job.submit(work, workers=1, gpu=on_gpu, **settings)
                return submission.succeeded(PATIENCE, quietly=True)

            try:
                print(f"{name}: {check(run)}", flush=True)
            except Exception as error:
                logs = "".join(submission.log[-6000:] for submission in job.submissions)
                print(f"{logs}{name}: FAILED: {type(error).__name__}: {error}", flush=True)
                return name
            finally:
                job.close()

        with ThreadPoolExecutor(len(cluster.nodes)) as pool:
            failed += list(pool.map(failure, CASES, [partial(check_resume, name, on_gpu) for name in CASES]))
        # One at a time, with the bytes of a billion weights. On the CPU this only shows that the benchmark runs.
        for mode, megabytes in [("floor", 4000), ("ours", 4000)] if on_gpu else [("ours", 6)]:
            cluster.wipe()
            failed.append(failure(f"pause-{mode}", partial(time_pause, mode, megabytes)))
        if on_gpu:
            failed.append(failure("snapshots", partial(time_snapshots, 4000)))
    return list(filter(None, failed))
