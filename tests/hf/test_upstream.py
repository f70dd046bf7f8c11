"""Fails when a private part of the Trainer that we wrap goes away, or is no longer called."""

import inspect
import re

import pytest
from transformers import Trainer

from harness.jobs.recipes import arguments, gpt2
from ray_ckpt_bridge.hf import transformers_api
from ray_ckpt_bridge.hf.resume import fingerprint
from ray_ckpt_bridge.hf.trainer import PreparedTrainer

OUR_OWN = {
    "_end_without_a_step",
    "_load_again",
    "_loader",
    "_observe",
    "_loads_plainly",
    "_sharing_prompts",
    "_override",
    "_swap_arguments",
    "_write_checkpoint",
    "train",
}
WRAPPED = [name for name, value in vars(PreparedTrainer).items() if callable(value)]


@pytest.mark.parametrize("name", sorted(set(WRAPPED) - OUR_OWN))
def test_the_trainer_calls_what_we_wrap(name):
    assert re.search(rf"self\.{name}\b", inspect.getsource(Trainer))


def test_a_model_that_is_saved_as_it_is_needs_no_conversion():
    assert not transformers_api.converts_on_save(gpt2())


def test_the_arguments_that_matter_most_are_recorded(tmp_path):
    recorded = fingerprint.arguments(arguments(output_dir=str(tmp_path)), range(5))
    assert {"learning_rate": 0.01, "lr_scheduler_type": "linear", "dataset_rows": 5}.items() <= recorded.items()


def test_only_the_evaluation_on_start_skips_the_scheduler():
    assert inspect.getsource(Trainer).count("skip_scheduler=True") == 1
