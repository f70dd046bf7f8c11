"""A short set for older libraries. `test_stacks.py` runs each case under the stacks that it is meant for."""

import os
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pytest
import ray.data
import ray.train
import torch
from transformers import EarlyStoppingCallback

from harness.jobs.cues import digest, note, wipe
from harness.jobs.ray_data import Reader
from harness.jobs.recipes import build, in_fp16, scored
from harness.jobs.worker import On, crash_at, note_uninterrupted, train, train_alone
from ray_ckpt_bridge import CheckpointStore, ConfigurationError, restore
from tests.store.saving import save

pytestmark = [pytest.mark.cluster] if os.environ.get("STACK_ON_RAY") == "1" else []

WHOLE = {"optimizer.pt", "scheduler.pt", "trainer_state.json", "rng_state_0.pth", "rng_state_1.pth"}


def stored(job):
    store = job.store
    assert job.damage() == []
    assert all(WHOLE.issubset(entry.path for entry in found.contents.files) for found in store.list())
    return [found.step for found in store.list()]


def crash_and_resume():
    note_uninterrupted(lambda: build(save_strategy="no"))
    wipe()
    train(build(), crash_at(9, committed=8))


def test_only_the_callback_swapped_stores_every_nodes_files(job):
    settings = {"retention": {"num_to_keep": 1}} if job.cluster.has_ray else {}
    done = job.run(lambda: train_alone(build(max_steps=8, save_total_limit=1)), **settings)

    assert stored(job) == ([8] if settings else [4, 8])
    assert done.result["metrics"]["step"] == 8
    assert sorted(job.local_folders()) == [["checkpoint-8"], ["tmp-checkpoint-8"]]


def test_a_resume_is_exact(job):
    done = job.run(crash_and_resume, max_failures=1)

    assert done.steps == [*range(1, 10), *range(9, 13)]
    assert done.weights == done.expected
    assert "DistributedDataParallel" in done.notes("wrapper")[0]
    assert stored(job) == [4, 8, 12]


def test_a_single_worker_resumes(job):
    done = job.run(crash_and_resume, workers=1, max_failures=1)

    assert done.steps == [*range(1, 10), *range(9, 13)]
    assert done.weights == done.expected


def test_ray_data_is_skipped_by_count(job):
    def work():
        reader = Reader(lambda: ray.train.get_dataset_shard("train").iter_batches(batch_size=2))
        note("rows", [reader.until_a_resume(2), reader.rest(), reader.rest()])

    done = job.run(work, workers=1, datasets=lambda: {"train": ray.data.from_arrow(pa.table({"id": range(8)}))})

    [[before, after, whole]] = done.notes("rows")
    assert (len(before), len(whole), before + after) == (4, 8, whole)
    [warning] = set(done.lines("WARNING"))  # Ray 2.9 prints a line once for each node
    assert "skips 2 batches by count" in warning and "needs Ray 2.61" in warning


def test_the_loss_scale_of_fp16_survives_a_restart(job):
    def work():
        def noting(kind, **changes):
            trainer = in_fp16(**changes)
            trainer.add_callback(On("step_end", None, lambda _: note(kind, trainer.accelerator.scaler.get_scale())))
            return trainer

        note_uninterrupted(lambda: noting("plain scale", save_strategy="no"))
        wipe()
        train(noting("scale"), crash_at(9, committed=8))

    done = job.run(work, max_failures=1)

    plain = done.notes("plain scale", rank=1)
    assert plain[8:] != sorted(plain[8:]), "a step must be skipped after the resume"
    assert done.notes("scale", rank=1) == plain[:9] + plain[8:]
    assert done.weights == done.expected
    assert done.lines("WARNING") == []


def test_early_stopping_and_the_best_model_survive_a_restart(job):
    def work():
        wipe()
        trainer = scored({2: 2.0, 4: 1.0}, load_best_model_at_end=True)
        noting = On("save", 4, lambda control: note("expected", digest(trainer.model)))
        train(trainer, EarlyStoppingCallback(early_stopping_patience=3), noting, crash_at(9, committed=8))

    done = job.run(work, max_failures=1)

    assert done.steps == [*range(1, 10), 9, 10]
    assert done.weights == done.expected


def test_the_callback_alone_is_refused_on_private_disks(job):
    failed = job.fail(lambda: train_alone(build()))
    assert "prepare_trainer(trainer)" in failed.error
    assert failed.steps == []


def test_a_shared_disk_is_saved_to(job, tmp_path):
    shared = str(tmp_path / "shared")
    failed = job.fail(lambda: train_alone(build(output_dir=shared)))
    assert "prepare_trainer(trainer)" in failed.error

    job.run(lambda: train(build(output_dir=shared, save_steps=2)))
    assert stored(job) == [2, 4, 6, 8, 10, 12]


def test_rotation_meets_a_folder_that_is_still_being_written(job):
    def keep_writing(control):
        def write():
            for number in range(10**6):
                try:
                    Path(f"out/checkpoint-2/late-{number}").touch()
                except FileNotFoundError:
                    return
                time.sleep(0.002)

        threading.Thread(target=write, daemon=True).start()

    def work():
        train(build(save_steps=2, save_total_limit=2), On("step_begin", 3, keep_writing))
        note("left", sorted(name for name in os.listdir("out") if "checkpoint" in name))

    assert job.run(work).notes("left") == [["checkpoint-10", "checkpoint-12"]] * 2
    assert stored(job) == [2, 4, 6, 8, 10, 12]


def test_bin_weights_under_zero3_are_turned_down_before_the_download(tmp_path, monkeypatch):
    torch.save({"weight": torch.ones(1)}, tmp_path / "weights")
    with pytest.raises(RuntimeError, match="meta"):
        torch.load(tmp_path / "weights", map_location="meta")  # as ranks above 0 do
    store = CheckpointStore(tmp_path / "run")
    save(store.remote, tmp_path, {"pytorch_model.bin": (tmp_path / "weights").read_bytes()}, step=1)
    zero3 = SimpleNamespace(is_zero3=lambda: True)
    monkeypatch.setattr("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", lambda: zero3)

    with pytest.raises(ConfigurationError, match=r"torch 2\.0\.1 or newer, or store the weights as safetensors"):
        restore(store.uri, tmp_path / "to")
    assert not (tmp_path / "to").exists()
