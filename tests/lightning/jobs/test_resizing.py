"""Lightning on another number of workers trains the same rows at the same steps."""

import os
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from harness.jobs.cues import note, wait_for_signal, whole_state
from harness.jobs.lightning_recipes import Net, Rows, build, fit
from harness.jobs.resizing import ELASTIC
from ray_ckpt_bridge.cluster.ray import resizing
from ray_ckpt_bridge.lightning import RayTrainReportCallback
from tests.local_runs import LocalRun, Stopped, lightning_at, stop


class Steady(Net):
    """No dropout. It notes each batch's rows."""

    def __init__(self):
        super().__init__()
        del self.layers[2]

    def training_step(self, batch):
        note(self.trainer.noted_as, [self.global_step, self.current_epoch, batch[0].tolist()])
        return self.loss(batch)


class Manual(Steady):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


def rows(count, batch=lambda: 4):
    return lambda: DataLoader(Rows(count, noise=0), batch(), shuffle=True)


# On two workers a step has 16 rows. 46 leave the last step of an epoch with short batches.
CASES = {
    "ddp": ("ddp", {"data": rows(46)}),
    "fsdp": ("fsdp-sharded", {"data": rows(48)}),
    "its own batch for each size": ("ddp", {"data": rows(48, lambda: 6 // dist.get_world_size())}),
    "manual": ("ddp", {"data": rows(48), "module": Manual}),
}
DEEPSPEED = {"zero2": ("zero2", {"data": rows(48)}), "zero3": ("deepspeed", {"data": rows(48)})}


def train(name, strategy, parts, stop_at=None, *, plain=False):
    run = LocalRun(Path(os.environ["JOB_FOLDER"], name), Path("disk").absolute())
    ours = [RayTrainReportCallback(None, False, 99, every_n_train_steps=stop_at, background=False)]
    failing = [lightning_at("train_batch_start", stop_at, stop)] if stop_at else []
    settings = {"max_epochs": 3, "default_root_dir": run.disk, "accumulate_grad_batches": 1 if name == "manual" else 2}
    trainer = build(strategy, *([] if plain else [*ours, *failing]), **settings)
    trainer.noted_as = f"{name} plain" if plain else name
    with suppress(Stopped), run.attempt():
        fit(trainer, **{"module": Steady, **parts})
        state = whole_state(trainer.strategy.model if "fsdp" in strategy else trainer.lightning_module)
        note("weights", [trainer.noted_as, torch.cat([each.flatten() for each in state.values()]).tolist()])


@pytest.mark.cluster
def test_a_live_resize_trains_the_same_rows_at_the_same_steps(job, cluster):
    def until_ray_asks(module):
        note("alone")
        assert resizing.asked.wait(120)
        time.sleep(0.6)

    def work():
        def train(name, *callbacks):
            trainer = build("ddp", *callbacks, max_epochs=3)
            trainer.noted_as = name
            fit(trainer, Steady, data=rows(48))
            note(f"weights {name}", trainer.lightning_module.layers[0].weight.flatten().tolist())

        if dist.get_world_size() == 2 and not job_has_begun.exists():
            train("plain")
            dist.barrier()
            job_has_begun.touch()
            hold = lightning_at("train_batch_start", 2, lambda module: wait_for_signal("never"))
        else:
            hold = lightning_at("train_batch_start", 3 if dist.get_world_size() == 1 else -1, until_ray_asks)
        note("workers", dist.get_world_size())
        train("rows", RayTrainReportCallback(every_n_train_steps=2), hold)

    job_has_begun = job.folder / "begun"
    running = job.submit(work, max_failures=3, **ELASTIC)
    running.wait_for(lambda: running.notes("waiting") and job.steps() == [2])
    cluster.kill(2)
    running.wait_for(lambda: running.notes("alone"))
    cluster.heal()
    done = running.succeeded()

    assert done.notes("workers", rank=0) == [2, 1, 2]
    assert by_step([done], "rows") == by_step([done], "plain")
    assert done.notes("weights rows")[0] == pytest.approx(done.notes("weights plain")[0], abs=1e-4)


def by_step(jobs, name):
    found = defaultdict(list)
    for step, _, batch in (each for done in jobs for each in done.notes(name)):
        found[step] += batch
    return {step: sorted(each) for step, each in found.items()}


@pytest.mark.parametrize("cases", [CASES, DEEPSPEED], ids=["torch", "deepspeed"])
def test_two_then_three_then_one_worker_end_as_two_would(job, cases):

    def until(step, **options):
        return lambda: [train(name, *case, step, **options) for name, case in cases.items()]

    first = job.run(lambda: [until(None, plain=True)(), until(1)()])
    jobs = [first, job.run(until(5), workers=3, per_node=2), job.run(until(None), workers=1)]

    weights = dict(first.notes("weights") + jobs[-1].notes("weights"))
    for name in cases:
        for epoch in range(3):
            seen = Counter(row for done in jobs for _, at, batch in done.notes(name) if at == epoch for row in batch)
            assert (name, set(seen.values())) == (name, {1})
        if name != "manual":
            assert (name, by_step(jobs, name)) == (name, by_step([first], f"{name} plain"))
            assert weights[name] == pytest.approx(weights[f"{name} plain"], abs=1e-4), name
    assert len(jobs[1].lines("The global batch stays 16 rows, now with 3 worker(s) and accumulate_grad_batches=2")) == 2
    assert [line for done in jobs for line in done.lines("WARNING") if "cannot accumulate" not in line] == []
