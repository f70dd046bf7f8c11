"""A load must fill the model's own parameters."""

import pytest
import torch

from harness.jobs.recipes import gpt2, lora
from ray_ckpt_bridge import ResumeError
from ray_ckpt_bridge.state.load_checks import every_weight_restored


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["ln_f"]}], ids=str)
@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile], ids=["plain", "compiled"])
def test_a_16_bit_adapter_is_loaded_into_its_own_parameters(tmp_path, dtype, options, wrap):
    saved, model = (lora(**options).to(dtype) for _ in range(2))
    for weight in saved.parameters():
        weight.data += weight.requires_grad
    saved.save_pretrained(tmp_path)
    held, wrapped = list(model.parameters()), wrap(model)

    with every_weight_restored(wrapped, "folder"):
        wrapped.load_adapter(tmp_path, "default", is_trainable=True)

    torch.testing.assert_close(held, list(saved.parameters()), rtol=0, atol=0)
    assert list(map(id, model.parameters())) == list(map(id, held))
    assert "load_adapter" not in vars(model)


def replace(model):
    model.load_state_dict(gpt2().state_dict(), assign=True)


def cast(model):
    model.load_state_dict(gpt2().state_dict())
    model.transformer.ln_f.half()


@pytest.mark.parametrize(("load", "named"), [(replace, "transformer.wte.weight"), (cast, "transformer.ln_f.weight")])
def test_a_load_that_replaces_or_casts_a_parameter_is_an_error(load, named):
    model = gpt2()
    with pytest.raises(ResumeError, match="replaced these parameters") as raised, every_weight_restored(model, "x"):
        load(model)
    assert named in str(raised.value)
