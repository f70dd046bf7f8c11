"""An `Accelerator`, a DeepSpeed engine and `ZeroRedundancyOptimizer` in `state`; and any loop on other workers."""

import os
from collections import Counter
from contextlib import nullcontext, suppress
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from harness.device import ON_GPU
from harness.jobs import loops
from harness.jobs.cues import digest, note, rank, whole_state
from ray_ckpt_bridge import Checkpointer, ConfigurationError, restore
from tests.local_runs import LocalRun, Stopped

ROWS = 22


def rows():
    """Each begins with its number."""
    return [torch.cat([torch.tensor([at]), row]) for at, row in enumerate(loops.rows(ROWS))]


def loss_of(model, batch):
    return (model(batch[:, 1:5]) - batch[:, 5:]).square().mean()


def network():
    del (model := loops.network())[1]  # the batch norm, as a last batch may have one row
    return model


def accelerated(*, whole=True, accumulation=1, **options):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=not ON_GPU, gradient_accumulation_steps=accumulation, **options)
    optimizer = torch.optim.AdamW((model := network()).parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    prepared = model, optimizer, schedule, loader = accelerator.prepare(
        model, optimizer, schedule, DataLoader(rows(), 2, shuffle=True)
    )

    def step(batch):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

    state = {"accelerator": accelerator} if whole else dict(zip("abcd", prepared, strict=True))
    return state, model, loader, step


def deepspeed_engine(stage, accumulation=1):
    import deepspeed

    buckets = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000, "stage3_prefetch_bucket_size": 10_000}
    config = {
        "zero_optimization": {"stage": stage, **buckets, "stage3_param_persistence_threshold": 0},
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": accumulation,
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.05, "warmup_num_steps": 20}},
    }
    optimizer = torch.optim.AdamW((model := network()).parameters(), lr=0.05)
    engine, wrapped, loader, _ = deepspeed.initialize(
        model=model, optimizer=optimizer, training_data=rows(), config=config
    )
    loader.num_local_io_workers = 0

    def step(batch):
        engine.backward(loss_of(engine, batch))
        engine.step()

    return {"engine": engine, "optimizer": wrapped}, model, loader, step


def plain(optimizer=lambda weights: torch.optim.AdamW(weights, lr=0.05), loader=None):
    optimizer = optimizer((model := DistributedDataParallel(network())).parameters())

    def step(batch):
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    loader = loader() if loader else DataLoader(data := rows(), 2, sampler=DistributedSampler(data))
    return {"model": model, "optimizer": optimizer}, model, loader, step


def zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return plain(lambda weights: ZeroRedundancyOptimizer(weights, torch.optim.AdamW, lr=0.05))


def uneven_batches():
    """A batch sampler of the user's own, which fills each batch to another size."""
    order, size = torch.randperm(ROWS, generator=torch.Generator().manual_seed(2)).tolist(), dist.get_world_size()
    batches = [
        order[start:stop]
        for start, stop in zip(
            [0, 1, 4, 6, 7, 9, 12, 13, 15, 18, 19, 21], [1, 4, 6, 7, 9, 12, 13, 15, 18, 19, 21, 22], strict=True
        )
    ]
    return DataLoader(rows(), batch_sampler=batches[rank() :: size])


WAYS = {
    "an Accelerator": accelerated,
    "prepared objects": lambda: accelerated(whole=False),
    "an Accelerator amid accumulation": lambda: accelerated(accumulation=2),
    "ZeroRedundancyOptimizer": zero_redundancy,
    "uneven batches": lambda: plain(loader=uneven_batches),
}
ENGINES = {f"ZeRO-{stage}": lambda stage=stage: deepspeed_engine(stage) for stage in (0, 2, 3)}


def train(make, name=None, stop_at=None, seen=None):
    """Two epochs. With a `name` it is an attempt on that run, and `stop_at` is the step that it saves and stops at."""
    torch.manual_seed(0)
    state, model, loader, step = make()
    torch.manual_seed(rank())
    run = name and LocalRun(Path(os.environ["JOB_FOLDER"], name), Path("disk").absolute())
    with (
        suppress(Stopped),
        run.attempt() if run else nullcontext(),
        Checkpointer(run.disk, state, on_divergence="raise") if run else nullcontext() as ours,
    ):
        done = ours.resume() if ours else 0
        note("loaded", [name, digest(model)])
        for epoch in ours.epochs(2) if ours else range(2):
            getattr(getattr(loader, "sampler", getattr(loader, "data_sampler", None)), "set_epoch", id)(epoch)
            for batch in ours.batches(loader) if ours else loader:
                step(batch)
                done += 1
                if seen:
                    note(seen, [epoch, batch[:, 0].int().tolist()])
                if done == stop_at:
                    ours.save(done)
                    ours.wait()
                    note("saved", [name, digest(model)])
                    raise Stopped
    return model


@pytest.mark.parametrize("ways", [WAYS, ENGINES], ids=["torch", "deepspeed"])
def test_they_resume_exactly_and_give_each_row_once_on_other_workers(job, ways):

    def on_two():
        for name, make in ways.items():
            for stop_at in (3, 6):
                train(make, name, stop_at)
            note("exact", [name, digest(train(make, name)) == digest(train(make))])
            train(make, f"resized {name}", 2, seen=name)

    def on(stop_at):
        return lambda: [train(make, f"resized {name}", stop_at, seen=name) for name, make in ways.items()]

    done = [job.run(on_two), job.run(on(3), workers=3, per_node=2), job.run(on(None), workers=1)]

    assert dict(done[0].notes("exact")) == dict.fromkeys(ways, True)
    assert done[0].lines("WARNING") == done[0].lines("Training waits") == []
    for before, after in pairwise(done):
        loaded = dict(after.notes("loaded"))
        assert loaded == {name: dict(before.notes("saved"))[name] for name in loaded}
    for name in ways:
        seen = Counter(row for each in done for epoch, batch in each.notes(name) if epoch == 0 for row in batch)
        assert (name, seen) == (name, Counter(range(ROWS)))
    assert not [line for each in done for line in each.lines("diverged")]

    for name in ("ZeRO-3", "an Accelerator"):
        if name in ways:
            weights = load_file(
                Path(restore(job.folder / name / "run", job.folder / "w", weights_only=True), "model.safetensors")
            )
            assert weights.keys() == network().state_dict().keys()


def test_a_resize_keeps_the_partitioned_optimizers_state(job):
    def moments(stop_at):
        state, model, loader, step = zero_redundancy()
        with Checkpointer("out", state) as ours:
            if not ours.resume():
                step(next(iter(loader)))
                ours.save(1)
        names = {weight: name for name, weight in model.named_parameters()}
        for weight, own in state["optimizer"].optim.state.items():
            note("moments", [names[weight], own["exp_avg"].tolist(), float(own["step"])])

    first, again = job.run(lambda: moments(1)), job.run(lambda: moments(None), workers=3, per_node=2)

    assert sorted(again.notes("moments")) == sorted(first.notes("moments"))
    assert len(first.notes("moments")) == len(whole_state(network()))


def test_an_engine_amid_accumulation_is_not_due_and_refuses_a_save(job):

    def work():
        state, _, loader, step = deepspeed_engine(2, accumulation=2)
        with (
            pytest.raises(ConfigurationError, match="midst of accumulating"),
            Checkpointer("out", state, save_every="0.001s") as ours,
        ):
            for done, batch in enumerate(ours.batches(loader), 1):
                step(batch)
                note("due", ours.due(done))
                if done == 5:
                    ours.save(done)

    due = job.run(work).notes("due", rank=0)
    assert (any(due[::2]), any(due[1::2])) == (False, True)
