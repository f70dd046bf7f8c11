"""Under FSDP and ZeRO, what PEFT's own files leave out of an adapted model. One job takes all cases of a family."""

import os
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from harness.jobs import stateful_recipes
from harness.jobs.cues import digest, note, rank, whole_state
from harness.jobs.job import Job
from harness.jobs.recipes import build, fsdp, lora, scored, zero
from harness.jobs.stateful_recipes import RECIPES, Drifting
from harness.jobs.worker import On
from ray_ckpt_bridge import CheckpointStore, ResumeError
from tests.hf.jobs.attempts import attempt, begin, finish, outcome


def adalora(**changes):
    """With smoothing the Trainer computes the loss. AdaLoRA's own cannot be computed from shards."""
    from peft import AdaLoraConfig

    config = AdaLoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True, total_step=8)
    return stateful_recipes.adapted(config, label_smoothing_factor=0.1, **changes)


def prompt_tuning(**changes):
    from peft import PromptTuningConfig

    return stateful_recipes.adapted(PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), **changes)


def with_lora(*adapters):
    return lambda **changes: build(lora(adapters=adapters), **changes)


def zero3():
    """Its small weights stay gathered, as they do by default."""
    settings = zero(3)
    settings["deepspeed"]["zero_optimization"]["stage3_param_persistence_threshold"] = 100
    return settings


KINDS = {
    "two adapters": with_lora("first", "second"),
    "norms": RECIPES["lora-with-norms"],
    "drifting": stateful_recipes.drifting_base,
    "switched": stateful_recipes.switched_lora,
    "adalora": adalora,
    "p-tuning": RECIPES["p-tuning"],
}
LAYOUTS = {
    "fsdp1-full": partial(fsdp, 1, "FULL_STATE_DICT"),
    "fsdp1-sharded": partial(fsdp, 1, "SHARDED_STATE_DICT"),
    "fsdp2-full": partial(fsdp, 2, "FULL_STATE_DICT"),
    "fsdp2-sharded": partial(fsdp, 2, "SHARDED_STATE_DICT"),
    "zero2": partial(zero, 2),
    "zero3": zero3,
}


# FSDP's two kinds of state load an adapter by the same code, so most cases take one of them under each version.
ELSEWHERE = {"fsdp1-full": (1, 3), "fsdp1-sharded": (2, 4), "fsdp2-full": (3, 4), "fsdp2-sharded": (1, 2)}
PAIRS = [(layout, kind) for layout in LAYOUTS for at, kind in enumerate(KINDS) if at not in ELSEWHERE.get(layout, ())]


def laid_out(layout, make):
    return lambda **changes: make(**LAYOUTS[layout](), **changes)


def with_a_best(drift_at, **changes):
    """Step 4 is the best. After training, the loss shows whether the forward pass sees the loaded weights."""
    model = lora()
    model.base_model.model.transformer.ln_f.weight.requires_grad_()
    trainer = scored({4: 1.0}, model=model, load_best_model_at_end=True, **changes)
    trainer.add_callback(Drifting(drift_at))
    trainer.add_callback(On("step_end", 4, lambda _: setattr(trainer, "weights_at_4", digest(trainer.model))))
    return trainer


def try_layout(layout):
    cases = {f"{layout}, {kind}": laid_out(layout, make) for kind, make in KINDS.items() if (layout, kind) in PAIRS}
    begin(cases, unsaved=[f"{layout}, p-tuning"])  # where a plain Trainer hangs or fails
    finish(cases)

    trainer = attempt(f"{layout}, best", laid_out(layout, partial(with_a_best, (2, 6))))
    [then] = [log["eval_loss"] for log in trainer.state.log_history if log["step"] == 4 and "eval_loss" in log]
    note(f"{layout} best", [[then, trainer.weights_at_4], [trainer.evaluate()["eval_loss"], digest(trainer.model)]])

    if "sharded" not in layout:  # where save_model writes nothing
        trainer = attempt(f"{layout}, prompt", laid_out(layout, prompt_tuning))
        trainer.save_model(folder := os.path.join(os.environ["JOB_FOLDER"], layout))
        [trained] = [each for name, each in whole_state(trainer.model).items() if "prompt_encoder" in name]
        if rank() == 0:
            saved = load_file(f"{folder}/adapter_model.safetensors")["prompt_embeddings"]
            note(f"{layout} prompt", torch.equal(saved, trained))


def try_the_limits(layout):
    attempt("late drift", laid_out(layout, partial(with_a_best, (6,))))
    attempt("unchanged", laid_out(layout, with_lora("mine")), stop_at=5)
    if layout.startswith("fsdp"):
        with pytest.raises(ResumeError) as refusal:
            attempt("unchanged", laid_out(layout, KINDS["norms"]))
        note("refused", str(refusal.value))


@pytest.fixture(scope="module")
def tried(nodes, s3, tmp_path_factory):
    @cache
    def run(family):
        def work():
            for layout in (layouts := [layout for layout in LAYOUTS if layout.startswith(family)]):
                try_layout(layout)
            try_the_limits(layouts[-1])

        nodes.wipe()
        return Job(nodes, s3, tmp_path_factory.mktemp(family)).submit(work).wait(800)

    def succeeded(layout):
        done = run(layout[:4])
        assert not done.error, done.error
        return done

    return succeeded


@pytest.mark.parametrize(("layout", "kind"), PAIRS)
def test_a_resume_is_exact(tried, layout, kind):
    done, name = tried(layout), f"{layout}, {kind}"
    assert outcome(done, name) == dict(done.notes("plain"))[name]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_best_model_is_the_one_that_was_evaluated(tried, layout):
    first, second = tried(layout).notes(f"{layout} best")
    assert first[0] == first[1] == second[1]


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if "sharded" not in layout])
def test_pefts_own_file_holds_the_learned_prompt(tried, layout):
    assert tried(layout).notes(f"{layout} prompt") == [True]


@pytest.mark.parametrize("family", ["fsdp", "zero"])
def test_the_one_warning_is_of_frozen_weights_that_changed_after_the_best_step(tried, family):
    [warning] = tried(family).lines("WARNING")
    assert "The best checkpoint does not hold base_model.model.transformer.h.0.mlp.c_fc" in warning


@pytest.mark.parametrize("family", ["fsdp", "zero"])
def test_frozen_weights_that_never_changed_are_not_stored(tried, family):
    def names(run):
        folder = Path(CheckpointStore(str(tried(family).job.folder / "runs" / run)).get(4).uri)
        return {name for file in folder.glob("*/_state/*") for name in torch.load(file, weights_only=True)["slices"]}

    assert all(".lora_" in name for name in names("unchanged"))
    drifted = names(f"{'zero3' if family == 'zero' else 'fsdp2-full'}, drifting")
    assert {name.split(".")[-2] for name in drifted if ".lora_" not in name} == {"c_fc", "ln_f", "wpe"}


def test_a_trained_weight_that_the_checkpoint_lacks_is_an_error(tried):
    for refusal in (refusals := tried("fsdp").notes("refused")):
        assert "did not restore these trainable weights" in refusal and "ln_f" in refusal
    assert len(refusals) == 2
