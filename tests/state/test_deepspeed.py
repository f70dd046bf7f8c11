"""A real DeepSpeed engine on one rank, outside the Trainer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from harness.cluster import ROOT
from harness.jobs.loops import network
from harness.s3 import free_port
from ray_ckpt_bridge import CheckpointStore, ConfigurationError, restore
from tests.state.test_stored_code import MakesAFolder
from tests.store.saving import read_tree, save

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_SIZE": "1", "DS_ACCELERATOR": "cpu"}
    env |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    env = {"TORCH_EXTENSIONS_DIR": str(Path(sys.prefix, "torch_extensions")), **os.environ, **env}
    command = [sys.executable, "-m", "tests.state.with_deepspeed", folder := tmp_path_factory.mktemp("deepspeed")]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def said(folder):
    return json.loads((folder / "said.json").read_text())


@pytest.mark.parametrize("way", ["zero1", "zero2", "zero3", "bf16"])
def test_what_went_into_an_engine_is_refused_at_the_start(said, way):
    for case, name in {
        "model": "state['model']",
        "optimizer": "state['optimizer']",
        "layer in a list": "state['parts']['layers'][0]",
        "its optimizer": "state['optimizer']",
        "beside a Trainer": "state['critic']",
        "its optimizer beside a Trainer": "state['critic']",
    }.items():
        assert said[f"{way}: {case}"].startswith(name)
        assert "Name that engine" in said[f"{way}: {case}"]
    assert said[f"{way}: others"] is None


def test_an_engine_that_trains_the_weights_themselves_leaves_them_to_us(said):
    assert [said[f"plain: {case}"] for case in ("model", "optimizer", "its optimizer")] == [None] * 3


@pytest.mark.parametrize("call", ["save", "resume"])
def test_an_engine_that_is_made_after_the_checkpointer_is_found(said, call):
    assert "belongs to a DeepSpeed engine" in said[f"made before: {call}"]


def merged(files, tmp_path):
    save(CheckpointStore(tmp_path / "run").remote, tmp_path, files, layout="zero3")
    return load_file(Path(restore(tmp_path / "run", tmp_path / "to", weights_only=True), "model.safetensors"))


def test_a_merge_passes_over_the_scripts_own_objects(folder, tmp_path):
    weights = merged(read_tree(folder / "zero3"), tmp_path)
    torch.testing.assert_close(weights, dict(network().state_dict()), rtol=0, atol=0)
    assert not (folder / "made by stored code").exists()


@pytest.mark.parametrize("kind", ["model_states", "optim_states"])
def test_a_merge_refuses_code_in_the_place_of_a_shard(folder, tmp_path, kind):
    torch.save(MakesAFolder(tmp_path / "made"), tmp_path / "code")
    files = read_tree(folder / "zero3")
    files |= {path: (tmp_path / "code").read_bytes() for path in files if kind in path}
    with pytest.raises(ConfigurationError, match="without running code from it"):
        merged(files, tmp_path)
    assert not (tmp_path / "made").exists()
