"""Nothing that only reads a checkpoint runs code from it. The code here would make a folder."""

import argparse
import enum
import io
import os
import pickle
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from harness.gpu_devices import fit_on_a_stream
from harness.second_device import Tagged
from ray_ckpt_bridge import CheckpointStore, ConfigurationError, ResumeError, restore
from ray_ckpt_bridge.cli import main
from ray_ckpt_bridge.core.mesh import Mesh
from ray_ckpt_bridge.lightning import position
from ray_ckpt_bridge.lightning.lightning_api import pl
from ray_ckpt_bridge.state import stored_shards
from ray_ckpt_bridge.upstream import dcp_api, serialization_api
from tests.loop.test_outside_ray import resumed, saved
from tests.store.saving import read_tree, save

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class MakesAFolder:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)

    def __deepcopy__(self, memo):
        return self


@pytest.fixture
def code(tmp_path):
    return MakesAFolder(tmp_path / "made by stored code")


def stored(tmp_path, name, state, change=lambda shards: None):
    """A run with one checkpoint, of these shards."""
    dcp.save(state, checkpoint_id=(shards := tmp_path / "files" / name))
    change(shards)
    save(CheckpointStore(tmp_path / "run").remote, tmp_path, read_tree(tmp_path / "files"), layout="unknown")
    return str(tmp_path / "run")


def in_the_index(code):
    def change(shards):
        index = pickle.loads((shards / ".metadata").read_bytes())
        index.storage_meta.modules = [code]
        (shards / ".metadata").write_bytes(pickle.dumps(index))

    return change


def in_a_tensors_place(code):
    def change(shards):
        index = pickle.loads((shards / ".metadata").read_bytes())
        [piece] = index.storage_data.values()
        torch.save(code, file := shards / piece.relative_path)
        piece.length = file.stat().st_size
        (shards / ".metadata").write_bytes(pickle.dumps(index))

    return change


@pytest.mark.parametrize("name", ["pytorch_model_fsdp_0", "checkpoint.ckpt", "_state/modules/model"])
@pytest.mark.parametrize("where", [in_the_index, in_a_tensors_place])
def test_a_merge_refuses_it(name, where, code, tmp_path, capsys):
    run = stored(tmp_path, name, {"model": {"w": torch.ones(2)}}, where(code))

    with pytest.raises(ConfigurationError, match="without running code from it"):
        restore(run, tmp_path / "restored", weights_only=True)
    with pytest.raises(SystemExit) as stopped:
        main(["pull", run, str(tmp_path / "pulled"), "--weights-only"])

    assert stopped.value.code != 0
    assert "verified" not in capsys.readouterr().out
    assert not code.folder.exists()


def test_other_commands_and_a_whole_restore_do_not_run_it(code, tmp_path):
    run = stored(tmp_path, "pytorch_model_fsdp_0", {"model": {"w": torch.ones(2)}}, in_the_index(code))
    to = [str(tmp_path / name) for name in ("pulled", "copy")]
    for command, *rest in (["ls"], ["show"], ["verify"], ["pull", to[0]], ["cp", to[1]]):
        with pytest.raises(SystemExit) as stopped:
            main([command, run, *rest])
        assert stopped.value.code == 0
    folder = Path(restore(run, tmp_path / "restored"))
    assert (
        stored_shards.spans(folder, ["pytorch_model_fsdp_0/.metadata"], Mesh(2), [0], Mesh(2)) == {}
    )  # all is fetched
    assert not code.folder.exists()


def test_an_object_among_the_weights_is_named(code, tmp_path):
    run = stored(tmp_path, "pytorch_model_fsdp_0", {"model": {"w": torch.ones(2), "_extra_state": code}})
    with pytest.raises(ConfigurationError, match="_extra_state among its weights"):
        restore(run, tmp_path / "restored", weights_only=True)
    assert not code.folder.exists()


def test_objects_beside_the_weights_are_passed_over(code, tmp_path):
    weights = {"a.b": torch.ones(2, 3).bfloat16(), "count": torch.tensor(3), "small": torch.ones(2).to(torch.uint16)}
    run = stored(tmp_path, "checkpoint.ckpt", {"model": weights, "optimizer_0": {"own": code, "step": torch.ones(1)}})
    merged = load_file(Path(restore(run, tmp_path / "restored", weights_only=True), "model.safetensors"))
    assert {name: (each.dtype, each.tolist()) for name, each in merged.items()} == {
        name: (each.dtype, each.tolist()) for name, each in weights.items()
    }
    assert not code.folder.exists()


def test_what_ranks_send_through_the_store_is_not_run(code):
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        dcp_api.DeferredShardWriter(dcp.FileSystemWriter(code.folder.parent), list).finish([pickle.dumps(code)])
    assert not code.folder.exists()


class Stage(enum.Enum):
    third = 3

    def __reduce_ex__(self, protocol):  # as in Python 3.11.2
        return getattr, (Stage, self.name)


class Subclass(torch.Tensor):
    pass


def test_an_archive_gives_its_tensors_whatever_else_it_holds(code, tmp_path):
    (marked := torch.ones(2)).note = code
    tensors = [marked, torch.nn.Parameter(torch.ones(2)), torch.ones(2).as_subclass(Subclass)]
    others = [code, argparse.Namespace(a=code), {code}, pl.utilities.AttributeDict(a=1), torch.nn.Linear(1, 1), b"x"]
    torch.save({"tensors": tensors, "others": others, "stage": Stage.third}, tmp_path / "file")

    loaded = serialization_api.load_tensors(tmp_path / "file", Stage)

    assert [each.tolist() for each in loaded["tensors"]] == [[1, 1]] * 3
    assert loaded["stage"] is Stage.third
    assert {type(each) for each in loaded["others"]} == {serialization_api.Opaque}
    assert not code.folder.exists()


def test_torchs_oldest_format_is_refused(code, tmp_path):
    torch.save(code, tmp_path / "file", _use_new_zipfile_serialization=False)
    with pytest.raises(pickle.UnpicklingError):
        serialization_api.load_tensors(tmp_path / "file")
    assert not code.folder.exists()


def test_another_thread_loads_as_ever_during_a_merge():
    torch.save(argparse.Namespace(a=1), file := io.BytesIO())
    file.seek(0)
    loaded = []
    with serialization_api.loading_tensors():
        (other := threading.Thread(target=lambda: loaded.append(torch.load(file, weights_only=False)))).start()
        other.join()
    assert loaded == [argparse.Namespace(a=1)]


def test_a_loop_resumes_objects_of_any_class(tmp_path):
    saved(tmp_path, {"plain": {"options": argparse.Namespace(a=1)}})
    resumed(tmp_path, state := {"plain": {}})
    assert state == {"plain": {"options": argparse.Namespace(a=1)}}


@pytest.mark.parametrize("holder", ["Lightning's file", "the rank's file"])
def test_lightning_runs_it_unless_told_weights_only(holder, code, tmp_path, monkeypatch):
    state = {"plain": {"own": code} if holder == "the rank's file" else {}}
    if holder == "Lightning's file":
        monkeypatch.setattr(pl.LightningModule, "on_save_checkpoint", lambda self, file: file.update(own=code))
    monkeypatch.setattr("ray_ckpt_bridge.state.round_trip.require", lambda *_: None)  # as if another program saved it
    fit_on_a_stream(devices := Tagged(), tmp_path, state, stop_at=3)

    with pytest.raises(ResumeError, match=r"weights_only=True.*mkdir"):
        fit_on_a_stream(devices, tmp_path, {"plain": {}}, weights_only=True)
    assert not code.folder.exists()

    assert len(fit_on_a_stream(devices, tmp_path, {"plain": {}})) == 4
    assert code.folder.exists()


def test_weights_only_takes_the_classes_that_the_user_allows(tmp_path):
    fit_on_a_stream(devices := Tagged(), tmp_path, {"plain": [argparse.Namespace(a=1)]}, stop_at=3)
    with torch.serialization.safe_globals([argparse.Namespace]):
        fit_on_a_stream(devices, tmp_path, state := {"plain": []}, weights_only=True)
    assert state == {"plain": [argparse.Namespace(a=1)]}


def test_weights_only_covers_batches_that_were_pickled_apart(code):
    assert position.unpacked(pickle.dumps([]), weights_only=True) == []
    with pytest.raises(pickle.UnpicklingError):
        position.unpacked(pickle.dumps([code]), weights_only=True)
    assert not code.folder.exists()
