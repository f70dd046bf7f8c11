"""What a prepared Trainer keeps of its callbacks and its model, leaves out, and refuses."""

import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import TrainerCallback

from harness.jobs.cues import digest
from harness.jobs.recipes import build, gpt2, lora
from harness.jobs.stateful_recipes import with_callback
from ray_ckpt_bridge import CheckpointStore, ConfigurationError
from ray_ckpt_bridge.state.tracking import graph
from tests.hf.in_process import attempt, committed


class Curriculum(TrainerCallback):
    """Ordinary state, among clock readings, a hook and a credential."""

    def __init__(self):
        self.began = self.handle = self.api_key = None
        self.is_hooked, self.decayed, self.task_key, self.tokens_since_eval = False, False, "easy", 0

    def on_train_begin(self, args, state, control, **kwargs):
        self.host, self.deadline = "node-1", time.monotonic() + 3600

    def on_step_begin(self, args, state, control, model, **kwargs):
        if not self.is_hooked:
            self.is_hooked, self.api_key = True, "made-up"
            self.handle = model.transformer.ln_f.register_forward_hook(lambda module, inputs, output: output * 1.5)

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 1:
            self.began, self.decayed, self.task_key, self.tokens_since_eval = time.time(), True, "hard", 489.0
            model._is_decayed = True
        flags = [self.decayed, self.task_key == "hard", self.tokens_since_eval == 489, hasattr(model, "_is_decayed")]
        model.transformer.ln_f.bias.data += sum(flags) / 100


def test_ordinary_state_resumes_exactly_and_the_log_names_the_rest_once(tmp_path, caplog):
    make = partial(with_callback, Curriculum)
    whole = attempt(tmp_path / "whole", make)
    [line] = [line for line in caplog.messages if "Left out" in line]
    assert line.endswith(
        "Curriculum.is_hooked (booleans that may mean that such an object exists); Curriculum.began, "
        "Curriculum.deadline (clock readings); Curriculum.api_key (credentials); Curriculum.handle (objects that "
        "cannot be saved); Curriculum.host (text that the set-up gives)."
    )
    attempt(tmp_path, make, stop_at=3)
    resumed = attempt(tmp_path, make)
    assert (resumed._initial_global_step, digest(resumed.model)) == (2, digest(whole.model))


class ByWeight(TrainerCallback):
    """One dict is filled in the set-up, and two in training."""

    def __init__(self):
        self.counts, self.by_module = {}, {}

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.average = {weight: torch.zeros_like(weight) for weight in model.parameters()}

    def on_step_end(self, args, state, control, model, **kwargs):
        visits = self.by_module[model.lm_head] = self.by_module.get(model.lm_head, 0) + 1
        for weight in model.parameters():
            self.counts[weight] = self.counts.get(weight, 0) + visits
            weight.data += self.average[weight].lerp_(weight.data, 0.5) / self.counts[weight] / 100


def test_dicts_that_are_keyed_by_weights_or_modules_resume_exactly(tmp_path, caplog):
    def make(**changes):
        return build(gpt2(layers=6), extras={"callbacks": [ByWeight()]}, **changes)

    whole = attempt(tmp_path / "whole", make)
    attempt(tmp_path, make, stop_at=3)
    assert digest(attempt(tmp_path, make).model) == digest(whole.model)
    assert "Left out" not in caplog.text


def test_an_alias_of_a_frozen_weight_is_not_stored(tmp_path):
    def quantized(**changes):
        """As bitsandbytes' 8-bit layer, it puts its weight into `state.CB` in its first forward pass."""
        model = lora()
        for layer in (each for each in model.modules() if type(each).__name__ == "Conv1D"):
            layer.state = SimpleNamespace(CB=None)
            layer.register_forward_pre_hook(lambda layer, inputs: setattr(layer.state, "CB", layer.weight.data))
        return build(model, **changes)

    attempt(tmp_path, quantized, stop_at=3, background=False)
    [file] = Path(CheckpointStore(str(tmp_path / "run")).get(2).uri).glob("*/_state/*")
    assert torch.load(file, weights_only=True)["tensors"] == {}
    assert attempt(tmp_path, quantized)._initial_global_step == 2


def test_a_costly_attribute_is_named_once_before_the_first_step(tmp_path, caplog, monkeypatch):
    class Probing(TrainerCallback):
        def __init__(self):
            self.rows = [{"ids": torch.ones(1)} for _ in range(300)]

        def on_train_begin(self, args, state, control, **kwargs):
            assert "Probing.rows holds more than 500 values one by one" in caplog.text

    monkeypatch.setitem(graph.BUDGET, "values one by one", 500)
    attempt(tmp_path, partial(with_callback, Probing))
    assert caplog.text.count("holds more than") == 1


def test_a_scheduler_that_a_resume_could_not_make_is_refused(tmp_path):
    class Late(TrainerCallback):
        def on_step_end(self, args, state, control, optimizer, **kwargs):
            if state.global_step == 3:
                self.schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5)

    with pytest.raises(ConfigurationError, match=r"Step 4 was not stored.*Late\.schedule"):
        attempt(tmp_path, partial(with_callback, Late))
    assert committed(tmp_path) == [2]


def test_a_model_that_is_loaded_when_first_needed_is_not_refused(tmp_path, caplog):
    class Judging(TrainerCallback):
        judge = None

        def on_step_end(self, args, state, control, **kwargs):
            self.judge = self.judge or SimpleNamespace(model=gpt2(), client=iter([]))

    attempt(tmp_path, partial(with_callback, Judging))
    assert committed(tmp_path) == [2, 4]
    assert caplog.text.count("will not bring back Judging.judge") == 1
