"""State that the Trainer does not save. Many cases share one job, which is killed once.

Each case has a run of its own in a folder, and stops after its save. The last case of a job uses the job's own run.
"""

import argparse
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import TrainerCallback

from harness.jobs import stateful_recipes
from harness.jobs.cues import digest, first_time, note, rank, wipe
from harness.jobs.job import Job
from harness.jobs.recipes import build, fsdp, gpt2, lora, rows, scored
from harness.jobs.stateful_recipes import RECIPES, with_callback
from harness.jobs.worker import On, crash_at, note_uninterrupted, train
from ray_ckpt_bridge import CheckpointStore, ConfigurationError
from tests.hf.jobs.attempts import SHORT, attempt, begin, finish, outcome


class Named:
    """A counter and a generator that only a closure holds."""

    def __call__(self, **changes):
        counts, noise = {"steps": 0}, torch.Generator().manual_seed(1)
        self.state, trainer = lambda: {"counts": counts, "noise": noise}, build(**changes)

        def nudge(control):
            counts["steps"] += 1
            trainer.model.transformer.ln_f.bias.data += counts["steps"] * torch.rand((), generator=noise) / 100

        trainer.add_callback(On("step_end", None, nudge))
        return trainer


def attached(how, **changes):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model = gpt2()
    if how == "add_adapter":
        model.add_adapter(config, "mine")
    elif how == "mixed":
        model = peft.get_peft_model(model, config, mixed=True)
    else:
        model = peft.inject_adapter_in_model(config, model)
    return build(model, remove_unused_columns=False, **changes)


class Teacher(TrainerCallback):
    def __init__(self):
        self.teacher = gpt2()
        self.teacher.lm_head.weight.data += int.from_bytes(os.urandom(2), "big")

    def on_train_begin(self, args, state, control, **kwargs):
        self.login = "made-up"

    def on_step_end(self, args, state, control, **kwargs):
        self.access_token = f"made-up-{state.global_step}"


class Configured(torch.optim.SGD):
    def __init__(self, weights):
        super().__init__(weights, lr=0.1, momentum=0.9)
        self.param_groups[0]["config"] = argparse.Namespace()


def with_foreign_state(files, **changes):
    """Only a full state dict is read with `weights_only`."""
    return build(extras={"optimizer_cls_and_kwargs": (Configured, {})}, **fsdp(1, f"{files}_STATE_DICT"), **changes)


class Sharded(TrainerCallback):
    """Averages the model into a copy of which each rank holds some rows."""

    def __init__(self):
        from torch.distributed.fsdp import fully_shard

        self.copy = fully_shard(gpt2())

    @torch.no_grad()
    def on_step_end(self, args, state, control, model, **kwargs):
        for mine, weight in zip(self.copy.parameters(), model.parameters(), strict=True):
            mine.to_local().lerp_(weight.chunk(dist.get_world_size())[rank()], 0.5)
            weight.lerp_(mine.full_tensor(), 0.1)

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 4:
            note("copy", digest(self.copy))


ALONE = {
    **RECIPES,
    "mid-epoch": partial(RECIPES["assorted"], data=rows(12)),
    "end-of-epoch": partial(RECIPES["assorted"], data=rows(8)),
    "frozen-reference": partial(stateful_recipes.dpo, sync_ref_model=False),
    "late-optimizer": partial(with_callback, stateful_recipes.LateOptimizer),
    "named": Named(),
    "lora": lambda **changes: build(lora(), **changes),
    **{how: partial(attached, how) for how in ("add_adapter", "mixed", "injected")},
}
TOGETHER = {name: RECIPES[name] for name in ("grpo", "learned-loss", "adalora")}
TOGETHER["sharded"] = partial(with_callback, Sharded)


@pytest.fixture(scope="module")
def together(nodes, s3, tmp_path_factory):
    def work():
        if is_first := first_time("begin"):
            begin(TOGETHER)
            if rank() == 0:
                runs = Path(os.environ["JOB_FOLDER"], "runs")
                shutil.copytree(runs / "sharded", runs / "resized")
        note_uninterrupted(RECIPES["synced-reference"])
        wipe()
        train(RECIPES["synced-reference"](), crash_at(9, committed=8))
        assert not is_first
        wipe()
        finish(TOGETHER)
        begin(foreign := {"foreign shards": partial(with_foreign_state, "SHARDED")})
        finish(foreign)
        with pytest.raises(ConfigurationError) as refusal:
            attempt("foreign", partial(with_foreign_state, "FULL"))
        note("refused", str(refusal.value))

    nodes.wipe()
    return Job(nodes, s3, tmp_path_factory.mktemp("together")).run(work, max_failures=1)


@pytest.fixture(scope="module")
def alone(nodes, s3, tmp_path_factory, together):
    def best_of_p_tuning(**changes):
        return scored({2: 1.0}, model=RECIPES["p-tuning"]().model, load_best_model_at_end=True, **changes)

    def work():
        folder = os.path.join(os.environ["JOB_FOLDER"], "older")
        if is_first := first_time("begin"):
            begin(ALONE, unsaved=["mixed"])  # for its tied weights
            attempt("twice", RECIPES["merged-lora"], stop_at=5)
            attempt("twice", partial(RECIPES["merged-lora"], save_steps=2), stop_at=7)
            attempt("teacher", partial(with_callback, Teacher), stop_at=5)
            attempt("gone", RECIPES["anchor"], stop_at=5)
            older = build(extras={"callbacks": [stateful_recipes.Anchor()]}, max_steps=4, output_dir=folder)
            older.train()
        wipe()
        train(RECIPES["anchor"](), crash_at(9, committed=8), resume_from_checkpoint=f"{folder}/checkpoint-4")
        assert not is_first
        wipe()
        finish({**ALONE, "twice": RECIPES["merged-lora"]})
        note("allowed", [each.__name__ for each in torch.serialization.get_safe_globals()])
        attempt("teacher", partial(with_callback, Teacher), stop_at=5)
        attempt("gone", build, stop_at=5)
        attempt("resized", partial(TOGETHER["sharded"], per_device_train_batch_size=4), stop_at=5)
        (plain := best_of_p_tuning(**SHORT)).train()
        wipe()
        note("best", [digest(plain.model), digest(attempt("best", best_of_p_tuning).model)])

    nodes.wipe()
    job = Job(nodes, s3, tmp_path_factory.mktemp("alone"))
    shutil.copytree(together.job.folder / "runs/resized", job.folder / "runs/resized")
    return job.run(work, workers=1, max_failures=1)


def state_files(store, step):
    return {each.path: each.size for each in store.get(step).contents.files if each.path.startswith("_state/")}


def own_store(done, name):
    return CheckpointStore(str(done.job.folder / "runs" / name))


@pytest.mark.parametrize("name", ALONE)
def test_one_worker_resumes_exactly(alone, name):
    assert outcome(alone, name) == dict(alone.notes("plain"))[name]


@pytest.mark.parametrize("name", TOGETHER)
def test_two_workers_resume_exactly(together, name):
    assert outcome(together, name) == dict(together.notes("plain"))[name]
    assert not together.lines("may differ")


def test_under_fsdp_a_class_in_the_optimizer_is_refused_only_where_it_would_not_load(together):
    assert outcome(together, "foreign shards") == dict(together.notes("plain"))["foreign shards"]
    assert all("optimizer.bin" in each and "argparse.Namespace" in each for each in together.notes("refused"))
    assert together.notes("refused")
    assert not [found for found in own_store(together, "foreign").list() if found.usable]


def test_what_changed_before_an_earlier_resume_is_still_saved(alone):
    assert outcome(alone, "twice") == dict(alone.notes("plain"))["merged-lora"]


def test_a_model_that_all_ranks_hold_is_stored_once(together):
    assert together.weights == together.expected
    weights = sum(weight.nbytes for weight in gpt2().parameters())
    sizes = state_files(together.job.store, 8)
    assert sizes["_state/rank_0.pt"] > weights > 4 * sizes["_state/rank_1.pt"]


def test_constants_secrets_and_what_the_adapter_file_holds_are_not_stored(alone):
    assert state_files(own_store(alone, "teacher"), 4) == {}
    for name in ("frozen-reference", "lora"):
        [file] = Path(own_store(alone, name).get(4).uri).glob("*/_state/*")
        assert torch.load(file, weights_only=True)["tensors"] == {}


def test_shards_are_split_anew_for_another_number_of_workers(alone, together):
    assert len({*together.notes("copy"), *alone.notes("copy")}) == 1
    assert alone.notes("copy")


def test_an_optimizers_classes_are_allowed_only_while_it_loads(alone):
    assert not {"Projector", "scalar"} & {*alone.notes("allowed")[0]}


def test_the_best_model_is_the_plain_trainers(alone):
    [(plain, prepared)] = alone.notes("best")
    assert plain == prepared


def test_the_log_names_just_what_will_not_or_did_not_come_back(alone):
    expected = [
        "Teacher.access_token (credentials); Teacher.login (text that the set-up gives)",
        "Anchor.anchor is saved from now on",
        "Teacher.teacher never changed in training and was not saved, but holds other values",
        "holds Anchor, for which this job has no place",
    ]
    assert [len(alone.lines(text)) for text in expected] == [1] * 4
    assert len(alone.lines("may differ")) == 3
    assert not alone.lines("will not bring back")
