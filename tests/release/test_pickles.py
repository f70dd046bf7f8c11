"""What the release pickled loads, and works. If a module is not found, add it to `ray_ckpt_bridge/moved.py`."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from pyarrow import fs as arrow

import ray_ckpt_bridge
from harness.cluster import ROOT
from ray_ckpt_bridge import CheckpointStore, export, prepare_run, prepare_trainer, restore
from tests.release import surface


@pytest.fixture
def load(released):
    return lambda name: pickle.loads(bytes.fromhex(released["pickles"][name]))


def test_names_in_training_functions_are_todays_functions_and_classes(load):
    assert load("function")() == (prepare_trainer, restore, export, prepare_run, CheckpointStore)
    assert all(thing is getattr(ray_ckpt_bridge, name) for name, thing in load("public").items())


def test_results_have_all_that_new_ones_have(load, released):
    for name, new in surface.results_of(released["places"]["RUN"]).items():
        old = load(name)
        assert type(old) is type(new)
        assert [member for member in dir(new) if hasattr(new, member) and not hasattr(old, member)] == []
        if name in ("checkpoint", "manifest", "file", "garbage", "upload"):
            assert old == new
    assert load("repair") and load("repair").dropped


def test_callbacks_keep_their_settings(load):
    callback, subclass = load("callback"), load("subclass")
    assert (callback.background, callback.save_every, callback.timeout) == (True, 300, 7)
    assert isinstance(subclass, ray_ckpt_bridge.RayTrainReportCallback)
    assert (subclass.background, subclass.CHECKPOINT_NAME) == (False, "mine")


def test_errors_keep_their_kinds_and_messages(load):
    for error in load("errors"):
        assert isinstance(error, ray_ckpt_bridge.BridgeError) and str(error) == "why"
        assert set(dir(type(error)("why"))) <= set(dir(error))


@pytest.mark.parametrize("name", ["store", "fsspec store"])
def test_a_store_reads_its_run(load, name, tmp_path):
    store = load(name)
    assert store.latest().step == 2
    assert store.verify(store.get(1)) == []
    assert Path(store.download(store.best(), tmp_path / "to"), "model.safetensors").exists()


def test_a_prepared_run_config_writes_to_its_storage(load, s3):
    config = load("config")
    with config.storage_filesystem.open_output_stream(f"{config.storage_path}/note") as stream:
        stream.write(b"kept")
    assert s3.read(f"{config.storage_path.partition('/')[2]}/note") == b"kept"
    assert isinstance(prepare_run(config).storage_filesystem, arrow.PyFileSystem)


def test_a_results_checkpoint_is_read_by_ray_and_by_restore(load, tmp_path):
    checkpoint = load("result").checkpoint
    for folder in (checkpoint.to_directory(tmp_path / "ray"), restore(checkpoint, tmp_path / "ours")):
        assert Path(folder, "optimizer.pt").read_text() == '{"global_step": 1}'


def test_a_pickle_loads_before_the_package_is_imported_and_other_modules_stay_missing(released):
    code = (
        "import pickle, sys; print(pickle.load(sys.stdin.buffer).latest().step); import ray_ckpt_bridge.store.nothing"
    )
    data = bytes.fromhex(released["pickles"]["store"])
    done = subprocess.run([sys.executable, "-c", code], input=data, cwd=ROOT, capture_output=True)
    assert done.stdout == b"2\n"
    assert b"No module named 'ray_ckpt_bridge.store.nothing'" in done.stderr
