"""`restore` with no Ray running."""

from pathlib import Path

import pytest

import ray_ckpt_bridge as bridge
from ray_ckpt_bridge import CheckpointStore, restore
from tests.store.saving import read_tree, save, trainer_files, write_tree


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_CKPT_CACHE", str(tmp_path / "cache"))
    for step in (1, 2):
        save(CheckpointStore(tmp_path / "runs/run").remote, tmp_path, step=step)
    return tmp_path / "runs/run"


def test_the_cache_keeps_one_checkpoint_per_run(run):
    older = Path(restore(run, step=1))
    assert read_tree(older) == trainer_files(1)
    newest = Path(restore(f"{run}/"))
    assert read_tree(newest) == trainer_files(2)
    assert not older.exists()


def test_weights_only_skips_the_optimizer(run, tmp_path):
    assert set(read_tree(restore(run, tmp_path / "to", weights_only=True))) == {
        "model.safetensors",
        "trainer_state.json",
    }


def test_only_the_newest_falls_back(run, caplog):
    next(run.glob("*step00000002*/checkpoint/optimizer.pt")).write_bytes(bytes(300))
    with pytest.raises(bridge.DamagedCheckpointError, match=r"optimizer\.pt"):
        restore(run, step=2)
    assert read_tree(restore(run)) == trainer_files(1)
    assert "DAMAGED" in caplog.text


def test_other_files_are_replaced_only_when_asked(run, tmp_path):
    to = write_tree(tmp_path / "to", {"model.safetensors": b"mine"})
    with pytest.raises(bridge.LocalDiskError, match="overwrite=True"):
        restore(run, to)
    assert read_tree(to) == {"model.safetensors": b"mine"}
    assert read_tree(restore(run, to, overwrite=True)) == trainer_files(2)


def test_nothing_to_restore(run, caplog):
    assert restore(run.with_name("rnu")) is None
    assert "Beside it: run" in caplog.text
    (run.parent / ".validate_storage_marker").touch()
    with pytest.raises(bridge.CheckpointNotFoundError, match=r"here are: .*run"):
        restore(run.parent)
    with pytest.raises(bridge.CheckpointNotFoundError, match="Its steps: 2, 1"):
        restore(run, step=3)
    with pytest.raises(bridge.ConfigurationError, match="needs a source"):
        restore()


def test_bin_weights_under_zero3_on_an_old_torch_are_refused_before_the_download(run, tmp_path, monkeypatch):
    save(CheckpointStore(run).remote, tmp_path, {"pytorch_model.bin": b"w"}, step=3)
    monkeypatch.setattr("ray_ckpt_bridge.state.models.zero3_is_on", lambda: True)
    monkeypatch.setattr(
        "ray_ckpt_bridge.cluster.restore.installed_versions", lambda: {"torch": "1.12.1", "transformers": "4.37.2"}
    )

    with pytest.raises(bridge.ConfigurationError, match=r"torch 2\.0\.1 or newer, or store the weights as safetensors"):
        restore(run, tmp_path / "to")
    assert not (tmp_path / "to").exists()
    assert restore(run, step=2)
