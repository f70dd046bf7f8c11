"""Settings under which a save or a resume would go wrong are named before the first step."""

from types import SimpleNamespace

import pytest

from ray_ckpt_bridge.hf import transformers_api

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
