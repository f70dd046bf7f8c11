"""A checkpoint that is copied out of the store, file by file, loads where this package cannot be imported."""

import shutil
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.jobs.cues import digest
from harness.jobs.lightning_recipes import Net
from harness.jobs.recipes import build
from ray_ckpt_bridge.lightning import RayTrainReportCallback


@pytest.fixture
def copy_and_uninstall(run, tmp_path, monkeypatch):
    def copy(step):
        found = run.store.get(step)
        folder = shutil.copytree(run.folder / found.name / found.contents.folder, tmp_path / "copy")
        for name in [name for name in sys.modules if name.partition(".")[0] == "ray_ckpt_bridge"]:
            monkeypatch.setitem(sys.modules, name, None)
        return folder

    return copy


def test_transformers_loads_the_model_and_resumes(run, tmp_path, copy_and_uninstall):
    trained = run.train(build).model
    last = shutil.copytree(run.folder / run.store.get(12).name / "checkpoint", tmp_path / "last")
    folder = copy_and_uninstall(8)

    assert digest(AutoModelForCausalLM.from_pretrained(last)) == digest(trained)
    assert torch.load(folder / "training_args.bin", weights_only=False).max_steps == 12
    (plain := build(output_dir=str(tmp_path / "plain"))).train(resume_from_checkpoint=str(folder))
    assert digest(plain.model) == digest(trained)


def test_lightning_loads_the_module(run, copy_and_uninstall):
    trained = run.fit(Net, RayTrainReportCallback(every_n_train_steps=2), max_steps=4)
    assert digest(Net.load_from_checkpoint(copy_and_uninstall(4) / "checkpoint.ckpt")) == trained
