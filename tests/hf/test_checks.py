"""Settings under which a save or a resume would go wrong are named before the first step."""

from types import SimpleNamespace

import pytest

from harness.jobs.recipes import arguments
from ray_ckpt_bridge.hf import checks, transformers_api

DECOUPLED = {"checkpoint": {"writer": {"type": "python", "decoupled": True}}}


@pytest.mark.parametrize(
    ("config", "setting"),
    [
        ({}, None),
        ({"checkpoint": {"writer": None}, "zero_optimization": {"offload_optimizer": None}}, None),
        ({"checkpoint": {"writer": {"type": "fast"}}}, None),
        (DECOUPLED, "checkpoint.writer.decoupled"),
        ({**DECOUPLED, "zero_optimization": {"offload_optimizer": {"super_offload": True}}}, None),
        ({"datastates_ckpt": {}}, "datastates_ckpt"),
        ({"datastates_ckpt": False}, None),
    ],
)
def test_the_writers_of_deepspeed_that_return_early_are_known(config, setting):
    args = SimpleNamespace(hf_deepspeed_config=SimpleNamespace(config=config))
    assert transformers_api.late_writer(args) == setting


@pytest.mark.parametrize(("forgets", "fp16"), [(True, True), (True, False), (False, True)])
def test_the_callback_alone_warns_where_the_loss_scale_is_lost(tmp_path, monkeypatch, forgets, fp16):
    warnings, args = [], arguments(output_dir=str(tmp_path))
    args.fp16 = fp16
    monkeypatch.setattr(transformers_api, "FORGETS_THE_SCALER", forgets)
    monkeypatch.setattr(checks.logger, "warning", warnings.append)

    checks.check_callback_alone(args, None, [0])

    assert any("loss scale" in warning for warning in warnings) == (forgets and fp16)
