"""Ours beside Ray's own callback, and the example."""

import os
import runpy
import sys

import ray.train

from harness.cluster import ROOT
from harness.jobs.cues import note
from harness.jobs.lightning_recipes import Net, Steps, build, fit
from ray_ckpt_bridge.lightning import RayTrainReportCallback, prepare_trainer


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
