"""From 2 workers to 3, to 2 and to 1, three steps each: the rows and the weights are an uninterrupted run's.

One job takes all the cases of a family, each as a `train()` call that starts from that case's step in the job before.
"""

import random
from collections import Counter
from functools import cache
from types import SimpleNamespace

import numpy
import pytest
import torch

from harness.jobs import data_recipes
from harness.jobs.cues import note
from harness.jobs.job import Job
from harness.jobs.recipes import fsdp, gpt2, lora, rows, zero
from harness.jobs.resizing import TOLERANCE, by_step, distance, keep_weights, noting_rows, steady
from harness.jobs.stateful_recipes import Drifting
from harness.jobs.worker import On
from ray_ckpt_bridge import prepare_trainer

WORKERS = (2, 3, 2, 1)
BEST = {"scores": {6: 1.0}, "load_best_model_at_end": True}  # which 3 workers saved, and 1 loads


def adapted():
    return lora(gpt2(dropout=0.0), lora_dropout=0.0)


def drifting(**changes):
    """Trains a norm beside the adapter, and changes frozen weights in the first job."""
    model = adapted()
    model.base_model.model.transformer.h[0].ln_1.requires_grad_()
    return steady(model, extras={"callbacks": [Drifting()]}, **changes, **BEST)


def partly_frozen(workers):
    """Its frozen weights are built differently by each later job, so they must come from the checkpoint."""
    model = gpt2(dropout=0.0)
    model.transformer.wpe.weight.requires_grad_(False).data += (workers != 2) * 0.5
    return model


def losing_the_optimizer():
    trainer = steady()
    trainer.add_callback(On("step_begin", 3, lambda control: forget(trainer)))
    return trainer


def forget(trainer):
    if trainer.args.world_size == 3:
        trainer.optimizer.optimizer.state.clear()


def in_fsdp(version, kind, model=lambda: None):
    return lambda workers: steady(model(), **fsdp(version, f"{kind}_STATE_DICT"), **BEST)


class Counted(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows(60))

    def __len__(self):
        return 60


def lengthy():
    """Rows of several lengths, padded to one, with the length that a sampler groups by."""
    import datasets

    ids = [row["input_ids"].tolist() for row in rows(240)]
    return datasets.Dataset.from_dict({"input_ids": ids, "labels": ids, "length": [row[0] for row in ids]})


def eight(**changes):
    """No accumulation gives 3 workers a batch of 8."""
    return steady(gradient_accumulation_steps=2, **changes)


FAMILIES = {
    "ddp": {
        "ddp": lambda workers: steady(**BEST),
        "ddp, lora": lambda workers: steady(adapted(), **BEST),
        "lost optimizer": lambda workers: losing_the_optimizer(),
        "epochs with a short last step": lambda workers: steady(data=rows(52), max_steps=-1, num_train_epochs=2.4),
        "drop_last": lambda workers: steady(data=rows(50), dataloader_drop_last=True),
        "grouped by length": lambda workers: steady(
            data=lengthy(), train_sampling_strategy="group_by_length", remove_unused_columns=False, max_steps=24
        ),
        "stream": lambda workers: steady(data=data_recipes.stream(60)),
        "shuffled stream": lambda workers: steady(data=data_recipes.stream(60).shuffle(seed=0, buffer_size=8)),
        "stream with a length": lambda workers: steady(data=Counted()),
        "no divisor": lambda workers: eight(max_steps=-1, num_train_epochs=3),
        "no divisor, by steps": lambda workers: eight(max_steps=18),
        "no divisor, stream": lambda workers: eight(max_steps=18, data=data_recipes.stream(400)),
        "on purpose": lambda workers: steady(per_device_train_batch_size=3 if workers == 3 else 2),
        "on purpose, stream": lambda workers: steady(
            per_device_train_batch_size=5 if workers == 1 else 2, data=data_recipes.stream(400)
        ),
    },
    "fsdp": {
        "fsdp1-full": in_fsdp(1, "FULL"),
        "fsdp1-sharded": in_fsdp(1, "SHARDED"),
        "fsdp2-full": in_fsdp(2, "FULL"),
        "fsdp2-sharded": in_fsdp(2, "SHARDED"),
        "fsdp2-sharded, lora": lambda workers: drifting(**fsdp(2, "SHARDED_STATE_DICT")),
        "fsdp2-full, lora": in_fsdp(2, "FULL", adapted),
        "fsdp1-full, lora": in_fsdp(1, "FULL", adapted),
        "fsdp1-sharded, lora": lambda workers: drifting(**fsdp(1, "SHARDED_STATE_DICT")),
    },
    "zero": {
        "zero1": lambda workers: steady(partly_frozen(workers), **zero(1), **BEST),
        "zero2": lambda workers: steady(**zero(2), **BEST),
        "zero2, lora": lambda workers: steady(adapted(), **zero(2), **BEST),
        "zero3": lambda workers: steady(partly_frozen(workers), **zero(3), **BEST),
        "zero3, lora": lambda workers: drifting(**zero(3)),
    },
}
FAMILY = {name: family for family, cases in FAMILIES.items() for name in cases}
RECOUNTED = [name for name in FAMILY if name.startswith(("no divisor", "on purpose"))]


def last_turn(name):
    """A plain Trainer too fails on one worker with LoRA under FSDP1."""
    return len(WORKERS) - (name in ("fsdp1-full, lora", "fsdp1-sharded, lora"))


def train_case(name, make, turn, folder, start):
    """Turn 0 is a plain Trainer's run. The last one trains to the end, and those before it take 3 steps."""
    trainer = noting_rows(make(WORKERS[max(0, turn - 1)]), f"{name} {turn}")
    trainer.args.output_dir = f"{folder}/plain/{name}" if turn == 0 else f"out/{name} {turn}"
    notes_its_best = turn == 0 and trainer.args.load_best_model_at_end  # it cannot load an adapter under FSDP1

    def step_ended(control):
        if 0 < turn < last_turn(name) and trainer.state.global_step == 3 * turn + 1:
            control.should_training_stop = True
        elif trainer.state.global_step == trainer.state.max_steps:
            keep_weights(trainer.model, folder / f"{name} {turn} last")
        elif notes_its_best and trainer.state.global_step in BEST["scores"]:
            keep_weights(trainer.model, folder / f"{name} 0 end")

    def note_the_draws(control):
        note(f"{name} draws", [random.random(), numpy.random.rand(), torch.rand(()).item()])

    trainer.add_callback(On("step_end", None, step_ended))
    trainer.add_callback(On("evaluate", None, lambda control: note(f"{name} evaluated", trainer.state.global_step)))
    if name == "ddp" and turn == 2:
        trainer.add_callback(On("step_begin", 3, note_the_draws))
    (prepare_trainer(trainer) if turn else trainer).train(start)
    if not notes_its_best:
        keep_weights(trainer.model, folder / f"{name} {turn} end")
    note(f"{name} {turn} end", [trainer.state.epoch, type(trainer.model_wrapped).__name__])


@pytest.fixture(scope="module")
def resized(nodes, s3, tmp_path_factory):
    @cache
    def chain(family):
        folder, jobs, starts = tmp_path_factory.mktemp(family), [], {}
        cases = FAMILIES[family]
        for turn, workers in enumerate(WORKERS, 1):

            def work(turn=turn, starts=starts):
                for name, make in cases.items():
                    if turn == 1:
                        train_case(name, make, 0, folder, None)
                    if turn <= last_turn(name):
                        train_case(name, make, turn, folder, starts.get(name))

            nodes.wipe()
            job = Job(nodes, s3, folder / str(turn))
            jobs.append(job.submit(work, workers=workers, per_node=1 + (workers > 2)).wait(800))
            if jobs[-1].error:
                break
            saved = {found.contents.stage: found.name for found in job.store.list() if found.step == 3 * turn}
            starts = {name: s3.uri(f"{job.prefix}/run/{saved.get(stage)}") for stage, name in enumerate(cases)}
        return folder, jobs

    def outcome(name):
        folder, jobs = chain(FAMILY[name])
        assert not jobs[-1].error, jobs[-1].error
        last = last_turn(name)
        jobs = jobs[:last]
        steps = [
            batch
            for turn, done in enumerate(jobs, 1)
            for batch in done.notes(f"{name} {turn}")
            if turn == last or batch[0] <= 3 * turn
        ]
        return SimpleNamespace(
            jobs=jobs,
            plain=jobs[0].notes(f"{name} 0"),
            steps=steps,
            ends=[jobs[0].notes(f"{name} 0 end")[0], jobs[-1].notes(f"{name} {last} end")[0]],
            distance=lambda at: distance(folder / f"{name} 0 {at}", folder / f"{name} {last} {at}"),
        )

    return outcome


@pytest.mark.parametrize("name", [name for name in FAMILY if name not in (*RECOUNTED, "lost optimizer")])
def test_each_step_trains_the_same_rows_and_the_weights_agree(resized, name):
    run = resized(name)
    plain, actual = by_step(run.plain), by_step(run.steps)
    if name == "epochs with a short last step":  # 4 rows cannot be shared by 3 workers
        assert Counter(actual[5]) - Counter(plain[5]) and set(actual[5]) - set(plain[5]) <= set(plain[1])
        actual[5] = [row for row in actual[5] if row in plain[5]]
    else:
        assert run.distance("last") < TOLERANCE
        assert run.distance("end") < TOLERANCE
    assert actual == plain
    assert {(step, rate) for step, rate, _ in run.steps} == {(step, rate) for step, rate, _ in run.plain}
    assert run.jobs[-1].notes(f"{name} evaluated", rank=0) == [
        step for step in plain if step > 3 * last_turn(name) - 3 and step % 3 == 0
    ]
    assert run.ends[0][1] == run.ends[1][1] or FAMILY[name] == "ddp"


@pytest.mark.parametrize("family", ["fsdp", "zero"])
def test_a_kept_batch_is_logged_and_nothing_is_warned_of(resized, family):
    for turn, done in enumerate(resized(next(iter(FAMILIES[family]))).jobs[1:], 2):
        assert len(done.lines("The global batch stays 12 rows")) == sum(
            turn <= last_turn(name) for name in FAMILIES[family]
        )
        assert done.lines("WARNING") == []


def test_a_lost_optimizer_would_show(resized):
    assert resized("lost optimizer").distance("last") > 10 * TOLERANCE


def test_a_new_rank_has_random_state_of_its_own(resized):
    *old, new = resized("ddp").jobs[1].notes("ddp draws")
    assert len(old) == 2
    assert not {*new} & {draw for rank in old for draw in rank}


@pytest.mark.parametrize("name", RECOUNTED)
def test_another_batch_trains_every_row_once_an_epoch_on_the_same_schedule(resized, name):
    run = resized(name)
    plain, actual = by_step(run.plain), by_step(run.steps)
    expected = [row for step in plain.values() for row in step]
    trained = [row for step in actual.values() for row in step]
    assert list(actual) == list(range(1, len(actual) + 1))
    assert len({len(step) for step in actual.values()}) > 1
    assert not Counter(expected) - Counter(trained)
    # A stream's last step may go past the end, and an epoch's last is filled up for 3 workers.
    assert len(trained) - len(expected) < (len(actual[len(actual)]) if "stream" in name else 3)
    assert len(set(trained)) == len(trained) or "stream" not in name

    rates, seen = {step: rate for step, rate, _ in run.plain}, 0
    for step, rate in sorted({(step, rate) for step, rate, _ in run.steps}):
        assert rate == rates[1 + seen // len(plain[1])]
        seen += len(actual[step])
    assert run.ends[0][0] == run.ends[1][0] or "stream" in name


def test_one_warning_gives_both_batches(resized):
    done = resized("no divisor").jobs[1]
    assert len(done.lines("The global batch goes from 8 to 6 rows")) == 3
    assert done.lines("diverged") == done.lines("Arguments changed") == []
