"""What would give a wrong model is refused before the first step, and the nearest healthy job is not."""

from functools import partial

import pytest
import torch
from transformers import MixtralConfig, MixtralForCausalLM

from harness.jobs.cues import digest
from harness.jobs.recipes import build, gpt2, in_fp16, lora, scored
from ray_ckpt_bridge import ConfigurationError, ResumeError, restore
from ray_ckpt_bridge.cluster.hosts.host import Retention
from ray_ckpt_bridge.cluster.hosts.local import LocalHost
from tests.local_runs import Stopped, at, stop


def mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    return MixtralForCausalLM(MixtralConfig(vocab_size=64, num_hidden_layers=1, num_local_experts=2, **sizes))


def test_the_callback_alone_does_not_let_a_resume_drop_converted_weights(run):
    run.train(partial(build, mixtral(), max_steps=1), prepared=False)

    with pytest.raises(ConfigurationError, match="converts its weights"):
        run.train(partial(build, mixtral(), max_steps=2), prepared=False, resume_from_checkpoint=restore)
    loaded = MixtralForCausalLM.from_pretrained(folder := restore(run.folder))
    run.train(partial(build, loaded, max_steps=2), prepared=False, resume_from_checkpoint=folder)

    assert run.steps == [1, 2]


def test_the_callback_alone_does_not_let_retention_delete_the_best_model(run, monkeypatch):
    make = partial(scored, {2: 1.0}, max_steps=4, load_best_model_at_end=True)
    monkeypatch.setattr(LocalHost, "retention", Retention(1))
    with pytest.raises(ConfigurationError, match="could delete the checkpoint"):
        run.train(make, at("step_begin", None, stop), prepared=False)

    monkeypatch.setattr(LocalHost, "retention", Retention(1, "eval_score", "min"))
    assert run.train(make, prepared=False).state.global_step == 4


def test_the_callback_alone_brings_back_a_loss_scale_that_the_trainer_forgets(run, tmp_path, monkeypatch):
    make = partial(in_fp16, max_steps=6, save_steps=2)
    (plain := make(output_dir=str(tmp_path / "plain"))).train()
    monkeypatch.setattr("ray_ckpt_bridge.hf.transformers_api.FORGETS_THE_SCALER", True)
    monkeypatch.setattr("transformers.Trainer._save_scaler", lambda *args: None)

    with pytest.raises(Stopped):
        run.train(make, at("step_begin", 3, stop), prepared=False)

    assert digest(run.train(make, prepared=False, resume_from_checkpoint=restore).model) == digest(plain.model)


def test_an_adapter_resumes_only_on_its_own_base(run):
    run.train(partial(build, lora(), max_steps=1))
    torch.nn.init.normal_((other := gpt2()).transformer.wte.weight)
    with pytest.raises(ResumeError, match="base model under the adapter"):
        run.train(partial(build, lora(other), max_steps=2))
    run.train(partial(build, lora(), max_steps=2))
    assert run.steps == [1, 2]
