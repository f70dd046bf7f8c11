"""What a manifest says of its base and its start, and an adapter on a machine that lacks its base."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from harness.s3 import BUCKET
from ray_ckpt_bridge import CheckpointStore, ConfigurationError, StorageError, restore
from ray_ckpt_bridge.cli import main
from ray_ckpt_bridge.core.manifest import Manifest
from ray_ckpt_bridge.engine import origins
from tests.store.saving import read_tree, save

BASE = {"config.json": b"{}", "model.safetensors": b"merged"}


@pytest.fixture
def sft(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_CKPT_CACHE", str(tmp_path / "cache"))
    store = CheckpointStore(tmp_path / "sft")
    save(store.remote, tmp_path, step=1)
    save(store.remote, tmp_path, BASE, parent_folder="exports/merged/", layout="export")
    return store


def adapter_on(folder, tmp_path, run=None):
    run = run or tmp_path / "dpo"
    config = json.dumps({"base_model_name_or_path": folder, "r": 8}).encode()
    files = {"adapter_config.json": config, "adapter_model.safetensors": b"lora"}
    save(CheckpointStore(run).remote, tmp_path, files, origin=origins.noted(None, None, folder))
    return run


def base_of(folder):
    return Path(json.loads(Path(folder, "adapter_config.json").read_text())["base_model_name_or_path"])


@pytest.mark.parametrize("fate", ["gone", "filled with another model"])
def test_an_adapter_comes_with_the_base_that_it_was_trained_on(sft, tmp_path, fate):
    trained_on = restore(sft.uri, tmp_path / "base", export="merged")
    dpo = adapter_on(trained_on, tmp_path)
    assert base_of(restore(dpo)) == Path(trained_on)

    save(sft.remote, tmp_path, BASE | {"model.safetensors": b"newer!"}, parent_folder="exports/merged/")
    shutil.rmtree(trained_on) if fate == "gone" else restore(sft.uri, trained_on, export="merged", overwrite=True)
    for folder in ("to", "to", "moved"):
        if folder == "moved":
            (tmp_path / "to").rename(tmp_path / folder)
        base = base_of(restore(dpo, tmp_path / folder))
        assert base == tmp_path / folder / "base_model"
        assert BASE.items() <= read_tree(base).items()


def test_a_base_that_was_stored_in_shards_comes_merged(sft, tmp_path):
    dcp.save({"model": {"w": torch.tensor([7])}}, checkpoint_id=tmp_path / "shards/pytorch_model_fsdp_0")
    save(sft.remote, tmp_path, read_tree(tmp_path / "shards"), step=2, configs={"config.json": "{}"})
    dpo = adapter_on(restore(sft.uri, tmp_path / "base", weights_only=True), tmp_path)
    shutil.rmtree(tmp_path / "base")
    for _ in range(2):
        base = base_of(restore(dpo, tmp_path / "to"))
        assert load_file(base / "model.safetensors")["w"] == 7
        assert (base / "config.json").read_text() == "{}"


def test_a_base_in_another_bucket_comes_from_the_adapters_endpoint(s3, tmp_path):
    s3.client.create_bucket(Bucket=(bucket := s3.new_prefix()))
    sft = s3.uri("sft").replace(BUCKET, bucket, 1)
    save(CheckpointStore(sft).remote, tmp_path, BASE)
    dpo = adapter_on(restore(sft, tmp_path / "base"), tmp_path, s3.uri(s3.new_prefix()))
    shutil.rmtree(tmp_path / "base")
    assert BASE.items() <= read_tree(base_of(restore(dpo, tmp_path / "to"))).items()


def test_a_base_that_retention_took_comes_from_its_kept_copy_or_is_missed_aloud(sft, tmp_path, caplog):
    dpo = adapter_on(restore(sft.uri, tmp_path / "base"), tmp_path)
    weights = (tmp_path / "base/model.safetensors").read_bytes()
    shutil.rmtree(tmp_path / "base")
    sft.keep(sft.get(1))
    sft.remove(1)
    assert (base_of(restore(dpo, tmp_path / "one")) / "model.safetensors").read_bytes() == weights
    sft.remove(kept="step-1")
    assert base_of(restore(dpo, tmp_path / "two")) == tmp_path / "base"
    assert "could not be fetched" in caplog.text


def test_without_its_stored_base_an_adapter_leads_only_to_the_right_weights(sft, tmp_path, caplog):
    dpo = adapter_on(restore(sft.uri, tmp_path / "base"), tmp_path)
    shutil.rmtree(sft.uri)
    assert base_of(restore(dpo, tmp_path / "one")) == tmp_path / "base"
    assert "could not be fetched" not in caplog.text

    (tmp_path / "base/model.safetensors").write_bytes(b"another model")
    for _ in range(2):
        assert base_of(restore(dpo, tmp_path / "two")) == tmp_path / "two/base_model"
    assert not (tmp_path / "two/base_model/model.safetensors").exists()


def test_a_base_whose_store_is_out_of_reach_is_an_error(sft, tmp_path, monkeypatch):
    def out_of_reach(*args):
        raise StorageError("No answer.", code="unreachable")

    dpo = adapter_on(restore(sft.uri, tmp_path / "base"), tmp_path)
    monkeypatch.setattr("ray_ckpt_bridge.state.model_folder._open", out_of_reach)
    assert base_of(restore(dpo, tmp_path / "one")) == tmp_path / "base"
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(StorageError, match="No answer"):
        restore(dpo, tmp_path / "two")


def test_show_names_the_base_and_the_start_also_after_a_resume(sft, tmp_path, capsys, caplog):
    first = origins.noted(sft.keep(sft.get(1)), None, restore(sft.uri, export="merged"))
    resumed = origins.noted(None, Manifest(1, origin=first), "")
    save(CheckpointStore(tmp_path / "dpo").remote, tmp_path, origin=resumed)
    with pytest.raises(SystemExit):
        main(["show", str(tmp_path / "dpo")])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {f"Base model export merged of {sft.uri}", f"Started from step 1 of {sft.uri}"} <= set(lines)

    assert "other weights" not in caplog.text
    origins.noted(None, Manifest(1, origin=first), restore(sft.uri))
    assert "other weights" in caplog.text


def test_restore_takes_a_stage_or_a_kept_checkpoint(sft, tmp_path):
    sft.keep(sft.get(1), "first")
    save(sft.remote, tmp_path, BASE, step=1, stage=1)
    assert read_tree(restore(sft.uri, kept="first")) == read_tree(restore(sft.uri, stage=0)) != BASE
    assert read_tree(restore(sft.uri, step=1, stage=1)) == BASE
    with pytest.raises(ConfigurationError, match="more than one stage"):
        restore(sft.uri, step=1)
