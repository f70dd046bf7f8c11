"""What needs no cluster. Each framework's `jobs/test_stored_runs.py` resumes its runs on Ray."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from harness.jobs.cues import whole_state
from ray_ckpt_bridge import CheckpointStore, restore
from tests.release import stored_runs
from tests.release.stored_runs import assert_uninterrupted, copy_to_folder

STEPS = {
    "trainer-ddp": [4, 8],
    "trainer-fsdp": [8],
    "trainer-zero3": [8],
    "lightning": [4, 8],
    "loop": [4, 8],
    "nan-trainer": [4, 8, 12, 16],
    "nan-loop": [4, 8, 12, 16],
}


@pytest.fixture
def stored(s3):
    def copy(name):
        stored_runs.copy_to_store(name, s3, prefix := s3.new_prefix())
        return CheckpointStore(s3.uri(f"{prefix}/{name}"))

    return copy


@pytest.mark.parametrize("name", stored_runs.jobs.JOBS)
def test_each_opens_and_is_intact(name, stored):
    store = stored(name)
    found = [each for each in store.list() if each.status == "committed"]
    assert [each.step for each in found] == STEPS[name]
    torn = [each.status for each in store.list() if each.status != "committed"]
    assert torn == (["incomplete"] if name == "trainer-ddp" else [])
    assert sorted(store.listed_by_ray()) == [each.name for each in found]
    assert [problem for each in (*found, *store.kept()) for problem in store.verify(each)] == []


def test_the_best_model_the_kept_checkpoint_and_the_export_load(stored, tmp_path):
    store = stored("trainer-ddp")

    def weights(**choice):
        folder = restore(store, tmp_path / next(iter(choice)), weights_only=True, **choice)
        return whole_state(AutoModelForCausalLM.from_pretrained(folder))

    assert_uninterrupted(weights(best=True), "trainer-ddp", step=4)
    assert_uninterrupted(weights(kept="step-6"), "trainer-ddp", step=6)
    assert_uninterrupted(weights(export="model"), "trainer-ddp", step=3)


@pytest.mark.parametrize("name", ["trainer-fsdp", "trainer-zero3", "loop"])
def test_shards_merge_into_the_weights_of_their_step(name, stored, tmp_path):
    merged = load_file(Path(restore(stored(name), tmp_path, weights_only=True), "model.safetensors"))
    merged.pop("lm_head.weight", None)  # tied to the embeddings
    prefix = "module." if name == "loop" else ""
    assert_uninterrupted({prefix + key: each for key, each in merged.items()}, name, step=8)


@pytest.mark.parametrize("name", ["nan-trainer", "nan-loop"])
def test_a_run_that_went_to_nan_resumes_once_those_checkpoints_are_removed(name, tmp_path):
    store = CheckpointStore(run := copy_to_folder(name, tmp_path))
    for step in (12, 16):
        folder = restore(store, tmp_path / str(step), step=step, weights_only=True)
        assert any(torch.isnan(each).any() for each in load_file(Path(folder, "model.safetensors")).values())
        store.remove(step, force=True)

    steps, weights = stored_runs.resume_in_process(run)

    assert steps == [*range(9, 21)]
    assert_uninterrupted(weights, name)
