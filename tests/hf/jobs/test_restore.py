"""`restore` in real workers, and a run that starts from a copy."""

import tempfile
from pathlib import Path

import pytest
import ray.train

from harness.jobs.cues import note
from harness.jobs.recipes import build
from harness.jobs.worker import train
from ray_ckpt_bridge import CheckpointNotFoundError, CheckpointStore, restore
from tests.store.saving import read_tree, save, trainer_files, write_tree


@pytest.mark.cluster
def test_a_plain_loop_restores_by_its_own_uri_from_its_first_start_on(job, tmp_path):
    uri = job.store.uri
    storage = uri.rpartition("/")[0]
    for step, name in enumerate(["base", "base "]):
        save(CheckpointStore(job.storage).remote.below(name), tmp_path, step=step)
    spaced = trainer_files(1)

    def work():
        note("first", restore(uri))
        with pytest.raises(CheckpointNotFoundError):
            restore(f"{uri}-typo")
        note("spaced", read_tree(restore(f"{storage}/base /")) == spaced)
        for step, name in {1: None, 2: "epoch=2"}.items():
            with tempfile.TemporaryDirectory() as folder:
                checkpoint = ray.train.Checkpoint(str(write_tree(Path(folder), {"model.pt": b"%d" % step})))
                ray.train.report({"step": step}, checkpoint, checkpoint_dir_name=name)
        reported = ray.train.get_all_reported_checkpoints()
        folders = [restore(uri), restore(uri, step=1), *(restore(each.checkpoint) for each in reported)]
        note("models", [Path(folder, "model.pt").read_text() for folder in folders])

    done = job.run(work)

    assert done.notes("first") == [None, None]
    assert done.notes("spaced") == [True, True]
    assert done.notes("models") == [["2", "1", "1", "2"]] * 2
    assert job.steps("unverified") == [1, 2]


def test_a_run_goes_on_from_a_copied_checkpoint_and_its_own_saves_are_newer(begun, jobs, s3, uninterrupted):
    job, name = jobs(), begun.store.get(8).name
    for key in s3.keys(begun.key(8)):
        s3.write(key.replace(begun.prefix, job.prefix).replace(name, name.replace("a000001", "a000003")), s3.read(key))

    done = job.run(lambda: train(build()))

    assert (done.steps, done.weights) == (list(range(9, 13)), uninterrupted)
    assert job.store.latest().step == 12
