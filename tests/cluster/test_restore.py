"""`restore` with no Ray running."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed import checkpoint as dcp

import ray_ckpt_bridge as bridge
from ray_ckpt_bridge import CheckpointStore, restore
from tests.store.saving import read_tree, save, trainer_files, write_tree


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_CKPT_CACHE", str(tmp_path / "cache"))
    for step in (1, 2):
        save(CheckpointStore(tmp_path / "runs/run").remote, tmp_path, step=step)
    return tmp_path / "runs/run"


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


def test_nothing_to_restore(run):
    with pytest.raises(bridge.CheckpointNotFoundError, match="Beside it: run"):
        restore(run.with_name("rnu"))
    with pytest.raises(bridge.CheckpointNotFoundError, match="step=2"):
        restore(run / "checkpoint-2")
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
        "ray_ckpt_bridge.engine.restore.installed_versions", lambda: {"torch": "1.12.1", "transformers": "4.37.2"}
    )

    with pytest.raises(bridge.ConfigurationError, match=r"torch 2\.0\.1 or newer, or store the weights as safetensors"):
        restore(run, tmp_path / "to")
    assert not (tmp_path / "to").exists()
    assert restore(run, step=2)


@pytest.mark.parametrize("first", [".validate_storage_marker", "attempts/000001_aaaa"])
def test_a_run_that_has_started_and_not_saved_gives_none(first, tmp_path):
    assert restore(write_tree(tmp_path / "run", {first: b""})) is None


def test_a_path_that_lacks_its_scheme_gets_a_hint(run, monkeypatch):
    monkeypatch.chdir(run.parent)
    for choice in ({}, {"step": 1}, {"export": "model"}):
        with pytest.raises(bridge.CheckpointNotFoundError, match="s3://"):
            restore("bucket/runs/run/checkpoint_2026-01-02_03-04-05.6", **choice)
    with pytest.raises(bridge.CheckpointNotFoundError) as error:
        restore("./rnu")
    assert "s3://" not in str(error.value)


@pytest.mark.parametrize("on_s3", [False, True])
def test_a_space_after_a_run_is_dropped_unless_that_is_ambiguous(on_s3, s3, tmp_path):
    storage = s3.uri(s3.new_prefix()) if on_s3 else tmp_path / "runs"
    for step, name in enumerate(["base", "base ", "other"]):
        save(CheckpointStore(storage).remote.below(name), tmp_path, step=step)
    for typed, step in {"base": 0, "base\n": 0, "base /": 1, "other ": 2, "other/ ": 2}.items():
        assert read_tree(restore(f"{storage}/{typed}", tmp_path / "to", overwrite=True)) == trainer_files(step), typed
    with pytest.raises(bridge.ConfigurationError, match="add a / after the space"):
        restore(f"{storage}/base \r\n")


LOOSE = [
    *({"overwrite": value} for value in ("false", "0", [], 2)),
    {"weights_only": "no"},
    *({"to": value} for value in ("", " ", "s3://bucket/model", " S3://b/m", Path("gs://bucket/model"), "a\0", 5)),
]


@pytest.mark.parametrize("loose", [*LOOSE, {"best": "eval_loss"}, {"export": True}, {"step": True}], ids=repr)
def test_a_loose_argument_is_named_and_changes_nothing(loose, run, tmp_path, monkeypatch):
    mine = {"pytorch_model.bin": b"mine"}
    monkeypatch.chdir(here := write_tree(tmp_path / "here", mine))
    [name], store = loose, CheckpointStore(run)
    with pytest.raises(bridge.ConfigurationError, match=f"{name}="):
        restore(run, **{"to": here, **loose})
    if loose in LOOSE:
        with pytest.raises(bridge.ConfigurationError, match=f"{name}="):
            store.download(store.get(), **{"to": here, **loose})
    assert read_tree(here) == mine


def test_numbers_and_none_still_serve_as_switches(run, tmp_path):
    to = write_tree(tmp_path / "to", {"model.safetensors": b"mine"})
    assert read_tree(restore(run, to, step="1", best=None, overwrite=1, weights_only=0)) == trainer_files(1)
    assert CheckpointStore(run).get("1").step == 1


def weights_of(step):
    return {path: trainer_files(step)[path] for path in ("model.safetensors", "trainer_state.json")}


def test_weights_never_land_beside_another_steps_training_state(run, tmp_path):
    to, store = write_tree(tmp_path / "to", {"notes.txt": b"mine"}), CheckpointStore(run)
    for pull in (restore, lambda _, *to, **options: store.download(store.get(), *to, **options)):
        restore(run, to, step=1, overwrite=True)
        pull(run, to, weights_only=True, overwrite=True)
        assert read_tree(to) == weights_of(2) | {"notes.txt": b"mine"}
    write_tree(to, {"optimizer.pt": trainer_files(1)["optimizer.pt"]})
    with pytest.raises(bridge.LocalDiskError, match=r"optimizer\.pt"):
        restore(run, to, weights_only=True)


def test_weights_leave_their_own_steps_training_state(run, tmp_path):
    restore(run, tmp_path / "to")
    assert read_tree(restore(run, tmp_path / "to", weights_only=True)) == trainer_files(2)


@pytest.fixture
def sharded(tmp_path):
    for step in (1, 2):
        folder = tmp_path / f"shards-{step}"
        dcp.save({"model": {"w": torch.tensor([step])}}, checkpoint_id=folder / "pytorch_model_fsdp_0")
        files = trainer_files(step) | read_tree(folder)
        del files["model.safetensors"]
        save(CheckpointStore(tmp_path / "sharded").remote, tmp_path, files, step=step, configs={"config.json": "{}"})
    return tmp_path / "sharded"


def test_merged_weights_replace_an_older_checkpoint_whole_and_are_as_readable_as_the_rest(sharded, tmp_path):
    to = Path(restore(sharded, tmp_path / "to", step=1))
    restore(sharded, to, weights_only=True, overwrite=True)
    assert load_file(to / "model.safetensors")["w"] == 2
    assert len({(to / path).stat().st_mode for path in read_tree(to)}) == 1
    assert set(read_tree(to)) == {"model.safetensors", "trainer_state.json", "config.json"}


@pytest.mark.parametrize("cached", [False, True])
def test_a_merge_that_fails_leaves_the_folder_as_it_was(cached, run, sharded, tmp_path):
    to = None if cached else tmp_path / "to"
    folder = Path(restore(sharded, to, step=2 if cached else 1, weights_only=True))
    before = {path.name: path.read_bytes() for path in folder.glob("[!.]*")}
    next(sharded.glob("*step00000002*/checkpoint/*/*.distcp")).write_bytes(b"")
    with pytest.raises(bridge.DamagedCheckpointError):
        restore(sharded, to, step=2, weights_only=True, overwrite=True)
    assert {path.name: path.read_bytes() for path in folder.glob("[!.]*")} == before


def test_cached_folders_stay_as_they_are_while_this_process_lives(run):
    older, weights, newest = restore(run, step=1), restore(run, weights_only=True), restore(f"{run}/")
    assert restore(run) == newest
    assert [read_tree(folder) for folder in (older, weights, newest)] == [
        trainer_files(1),
        weights_of(2),
        trainer_files(2),
    ]


def test_a_run_that_was_made_anew_under_its_name_leaves_the_cached_folder_alone(run, tmp_path):
    older = restore(run, step=1)
    shutil.rmtree(run)
    save(CheckpointStore(run).remote, tmp_path, trainer_files(7), time="2026-01-01T00:00:00+00:00")
    assert [read_tree(folder) for folder in (restore(run, step=1), older)] == [trainer_files(7), trainer_files(1)]


HOLDER = """
import sys
from ray_ckpt_bridge.store import cache, checkpoints
store = checkpoints.CheckpointStore(sys.argv[1])
folder = cache.folder_for(store, store.get(1), False)
with cache.filling(folder) as others:
    print(store.download(store.get(1), folder), flush=True)
sys.stdin.read()
"""


def test_another_process_keeps_its_folder_until_it_is_killed(run):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER, run], cwd=Path(__file__).parents[2], **pipes) as holder:
        theirs = Path(holder.stdout.readline().strip())
        ours = Path(restore(run))
        assert read_tree(theirs) == trainer_files(1)
        holder.kill()
    restore(run)
    assert [path for path in ours.parent.iterdir() if ours.name not in path.name] == []


def test_a_rejected_download_leaves_the_cache(run):
    next(run.glob("*step00000002*/checkpoint/optimizer.pt")).write_bytes(bytes(300))
    folder = Path(restore(run))
    assert [path for path in folder.parent.iterdir() if folder.name not in path.name] == []


def test_a_loop_is_warned_once_and_frees_what_it_deletes(run, tmp_path, caplog):
    def next_round(step):
        save(CheckpointStore(run).remote, tmp_path, step=step)
        return Path(restore(run))

    for step in range(3, 9):
        shutil.rmtree(folder := next_round(step))
    assert "holds" not in caplog.text
    assert len(list(folder.parent.iterdir())) == 1
    for step in range(9, 15):
        next_round(step)
    assert caplog.text.count("This process holds") == 1
