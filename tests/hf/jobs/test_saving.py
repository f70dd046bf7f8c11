"""Every save is whole, with only the callback swapped, wherever the ranks and their disks are."""

import os
import random
import time
from pathlib import Path

import pytest
from pyarrow import fs as arrow
from transformers import Trainer

from harness.jobs.cues import note, rank
from harness.jobs.recipes import build
from harness.jobs.worker import On, train, train_alone
from harness.s3 import BUCKET, KEY, SECRET
from ray_ckpt_bridge import CheckpointStore, IncompleteCheckpointError, RayTrainReportCallback

SHARED = {"config.json", "model.safetensors", "optimizer.pt", "scheduler.pt", "trainer_state.json"}
ODD_NAMES = ["empty", "a b+c%20é.txt", "deep/er/file"]


def rng_files(count):
    return {f"rng_state_{rank}.pth" for rank in range(count)} if count > 1 else {"rng_state.pth"}


def test_four_ranks_on_two_disks_store_each_file_once_and_every_disk_is_pruned(job, proxy):
    def add_files(control):
        folder = Path("out/checkpoint-4")
        for name in ODD_NAMES:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(name.removeprefix("empty"))
        Path("out/elsewhere").write_text("linked")
        (folder / "link").symlink_to("../elsewhere")

    def pause_in_mid_file(control):
        with open("out/checkpoint-4/slow.txt", "w", buffering=1) as file:
            file.write("first half\n")
            time.sleep(1)
            file.write("second half\n")

    def work():
        trainer = build(max_steps=4, save_steps=2, save_on_each_node=True, save_total_limit=1)
        train_alone(trainer, On("save", 4, add_files, on_rank=2), On("save", 4, pause_in_mid_file, on_rank=1))

    done = job.run(work, workers=4, per_node=2)

    assert job.steps() == done.kept == [2, 4]
    assert job.damage() == []
    assert SHARED | rng_files(4) | {*ODD_NAMES, "link"} <= set(job.files(4))
    assert job.s3.read(job.key(4, "checkpoint/slow.txt")) == b"first half\nsecond half\n"
    assert job.s3.read(job.key(4, "checkpoint/link")) == b"linked"
    sent = sum(request.bytes_in for request in proxy.requests("PUT", "/checkpoint/"))
    assert sent == sum(found.size for found in job.store.list())
    assert job.local_folders() == [["checkpoint-4"], ["checkpoint-4"]]
    saves = done.lines("Saved step")
    assert len(saves) == 2
    assert all(part in saves[1] for part in ("step 4", " kB", "paused", "uploaded in", job.store.get(4).uri))


def test_one_worker(job):
    job.run(lambda: train_alone(build(max_steps=4)), workers=1)
    assert SHARED | rng_files(1) <= set(job.files(4))


@pytest.mark.cluster
def test_one_shared_disk_that_is_also_the_storage_path(job, tmp_path):
    shared = tmp_path / "shared disk"
    done = job.run(lambda: train_alone(build(max_steps=8, output_dir=str(shared))), storage=f"{shared}/")

    store = CheckpointStore(shared / "run")
    assert done.kept == [4, 8]
    assert SHARED | rng_files(2) <= {entry.path for entry in store.latest().contents.files}
    assert store.verify(store.latest()) == []


def test_a_local_storage_path_that_nodes_do_not_share_is_refused_before_training(job):
    failed = job.fail(lambda: train_alone(build()), storage="/proc/self/cwd/private")
    assert "a folder that every node shares" in failed.error
    assert failed.steps == []


def test_an_older_jobs_folders_and_files_stay_out(job):
    for node in job.cluster.nodes:
        for path in ("checkpoint-999/model.safetensors", "checkpoint-4/pytorch_model.bin"):
            (job.cluster.disk(node) / "out" / path).parent.mkdir(parents=True)
            (job.cluster.disk(node) / "out" / path).write_text("another job's")

    done = job.run(lambda: train_alone(build(max_steps=4)))

    assert job.steps() == [4]
    assert "pytorch_model.bin" not in job.files(4)
    assert job.s3.read(job.key(4, "checkpoint/model.safetensors")) != b"another job's"
    assert done.lines("pytorch_model.bin")
    assert all("checkpoint-999" in folders for folders in job.local_folders())


def test_a_store_that_is_down_in_mid_upload_is_waited_for(job, proxy):
    def work():
        random.seed(0)
        noting = On("train_end", None, lambda control: note("random", random.getstate() == before[0]))
        before = []
        train_alone(build(max_steps=4), On("save", 4, lambda control: before.append(random.getstate())), noting)

    held = proxy.hold("PUT", "optimizer.pt")
    running = job.submit(work)
    held.wait()
    proxy.down()
    held.release()
    running.wait_for(lambda: running.lines("Waiting for the store"))
    proxy.up()

    assert running.succeeded().kept == [4]
    assert job.damage() == []
    assert set(job.files(4)) >= SHARED
    assert running.notes("random") == [True, True]


def test_a_rank_whose_file_is_missing_stops_the_commit(job):
    lose = On("save", 8, lambda control: os.unlink("out/checkpoint-8/rng_state_1.pth"), on_rank=1)
    failed = job.fail(lambda: train_alone(build(), lose))
    assert "Step 8 was not committed: no rank has rng_state_1.pth" in failed.error
    assert job.steps() == [4]


def test_a_layout_that_is_not_known_is_stored_whole(job):
    class OwnWay(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            os.makedirs(output_dir, exist_ok=True)
            Path(output_dir, f"part{rank()}.tensors").write_text("weights")

    done = job.run(lambda: train(build(kind=OwnWay, max_steps=4)))

    assert "part0.tensors" in job.files(4)
    assert job.store.latest().contents.layout == "unknown"
    assert done.lines("unknown layout")


def s3fs_filesystem(endpoint):
    import s3fs

    return arrow.PyFileSystem(arrow.FSSpecHandler(s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=endpoint)))


def wrapped_filesystem(endpoint):
    """One that cannot be translated, so it is used as it is."""
    return arrow.SubTreeFileSystem(BUCKET, arrow.S3FileSystem(endpoint_override=endpoint, region="us-east-1"))


@pytest.mark.cluster
@pytest.mark.parametrize(("make", "root"), [(s3fs_filesystem, f"{BUCKET}/"), (wrapped_filesystem, "")])
def test_a_users_own_filesystem(job, make, root):
    endpoint = job.s3.endpoint

    def work():
        train(build(max_steps=8))

    done = job.run(
        work, storage=root + job.prefix, filesystem=lambda: make(endpoint), retention={"num_to_keep": 1}, prepare=True
    )
    assert done.kept == job.steps() == [8]
    assert job.damage() == []


def test_an_override_that_changes_no_file_is_no_excuse_for_a_missing_one(job):
    class Same(Trainer):
        def save_model(self, *args, **kwargs):
            super().save_model(*args, **kwargs)

    def work():
        for path in ("model.safetensors", "optimizer.pt", "rng_state_1.pth"):
            lose = On("save", 2, lambda control, path=path: Path("out/checkpoint-2", path).unlink(missing_ok=True))
            try:
                train(build(kind=Same, max_steps=2), lose)
            except IncompleteCheckpointError as error:
                note("error", str(error).partition("no rank has ")[2].partition(",")[0])

    assert job.run(work).notes("error", rank=0) == ["the model's weights", "optimizer.pt", "rng_state_1.pth"]
    assert job.steps() == []


@pytest.mark.parametrize("options", [{}, {"prepare": None}], ids=["prepared", "alone"])
def test_a_write_that_outlasts_the_timeout_is_waited_for_while_its_folder_grows(job, options):
    class Slow(Trainer):
        def _save_rng_state(self, output_dir):
            super()._save_rng_state(output_dir)
            with open(f"{output_dir}/slow-{rank()}", "wb", buffering=0) as file:
                for _ in range(25 * rank()):
                    file.write(b".")
                    time.sleep(0.2)

    job.run(lambda: train(build(kind=Slow, max_steps=1), RayTrainReportCallback(timeout=2), **options))
    assert job.s3.read(job.key(1, "checkpoint/slow-1")) == b"." * 25
