"""LoRA on a base that bitsandbytes has quantized. `test_quantized.py` runs it with that library installed."""

from functools import partial

import pytest
import torch
from transformers import BitsAndBytesConfig

from harness.jobs.recipes import build, gpt2, lora
from ray_ckpt_bridge import ResumeError
from tests.local_runs import LocalRun


@pytest.mark.parametrize("bits", [4, 8])
def test_it_resumes_only_on_its_own_base_and_stores_none_of_that(tmp_path, bits):
    def adapted(name, steps, **arguments):
        config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
        model = type(base).from_pretrained(tmp_path / name, quantization_config=config, device_map="cpu")
        return build(lora(model), max_steps=steps, **arguments)

    run, base = LocalRun(tmp_path), gpt2(width=256, layers=2)
    base.save_pretrained(tmp_path / "base")
    torch.nn.init.normal_(base.transformer.h[0].mlp.c_fc.weight)
    base.save_pretrained(tmp_path / "other")

    run.train(partial(adapted, "base", 1))
    with pytest.raises(ResumeError, match="base model under the adapter"):
        run.train(partial(adapted, "other", 2))
    run.train(partial(adapted, "base", 2))

    assert run.steps == [1, 2]
    assert run.store.latest().size < base.num_parameters() / 4
