"""Ours beside Ray's own callback, and the example."""

import os
import runpy
import sys
from unittest.mock import patch

import pytest
import ray.train
import ray.train.lightning as rays

from harness.cluster import ROOT
from harness.jobs.cues import note
from harness.jobs.lightning_recipes import Net, Steps, build, fit
from ray_ckpt_bridge import ResumeError
from ray_ckpt_bridge.lightning import RayTrainReportCallback, prepare_trainer

pytestmark = pytest.mark.cluster


def test_rays_own_callback_loses_the_other_nodes_shards_and_ours_reports_what_it_does(job):
    def work():
        for prepare in (rays.prepare_trainer, prepare_trainer):
            with patch("tempfile.tempdir", "tmp"):  # on each node's own disk, as these nodes share /tmp
                callback = rays.RayTrainReportCallback(checkpoint_frequency=2)
            fit(prepare(build("fsdp-sharded", callback, max_epochs=2)))

    done = job.run(work)

    def shards(name):
        return sorted(
            key.partition(f"{name}/")[2] for key in job.s3.keys(job.prefix) if name in key and "distcp" in key
        )

    (theirs, their_metrics), (ours, our_metrics) = done.result["kept"]
    assert shards(theirs) == ["checkpoint.ckpt/__0_0.distcp"]
    assert shards(ours) == ["checkpoint.ckpt/__0_0.distcp", "checkpoint.ckpt/__1_0.distcp"]
    assert our_metrics == their_metrics


def test_a_run_begun_with_rays_callback_goes_on_only_from_its_checkpoint(job):
    def ours(**options):
        fit(prepare_trainer(build("ddp", max_epochs=3)), **options)

    def work():
        with pytest.raises(ResumeError, match="as ckpt_path"):
            ours()
        with ray.train.get_checkpoint().as_directory() as folder:
            ours(ckpt_path=os.path.join(folder, "checkpoint.ckpt"))

    job.run(lambda: fit(rays.prepare_trainer(build("ddp", rays.RayTrainReportCallback(), max_epochs=2))))
    assert job.run(work).kept == [9]


def test_rays_recipe_its_validation_and_its_ranking_work(job):
    def score(checkpoint):
        with checkpoint.as_directory() as folder:
            return {"width": Net.load_from_checkpoint(os.path.join(folder, "checkpoint.ckpt")).hparams.width}

    def launch(make):
        trainer = make()
        trainer.validation_config = ray.train.ValidationConfig(fn=score)
        return trainer.fit()

    def work():
        callback = RayTrainReportCallback(ray.train.CheckpointUploadMode.SYNC, True, every_n_train_steps=4)
        fit(prepare_trainer(build("ddp", callback, max_steps=6)))
        first = min(ray.train.get_all_reported_checkpoints(), key=lambda each: each.metrics["step"])
        with first.checkpoint.as_directory() as folder:
            path = os.path.join(folder, RayTrainReportCallback.CHECKPOINT_NAME)
            note("alone", fit(build("ddp", Steps(), max_steps=6), ckpt_path=path))

    done = job.run(work, launch=launch, retention={"checkpoint_score_attribute": "val_loss"})

    kept = sorted((each["step"], each["epoch"], each["width"], "val_loss" in each) for _, each in done.result["kept"])
    assert kept == [(3, 0, 16, True), (4, 1, 16, False), (6, 1, 16, True)]
    assert done.steps == [4, 5, 6]  # by Lightning alone


def test_the_example_trains(job):
    options = [f"--storage-path={job.storage}", "--name=run", "--epochs=2"]

    def launch(make_trainer):
        sys.argv[1:] = options
        runpy.run_path(str(ROOT / "examples/lightning_job.py"), run_name="__main__")

    done = job.run(None, launch=launch)
    assert job.steps() == [10, 16, 20, 30, 32]
    assert "Loaded the model of step 32" in done.log
