"""Bad input, and what needs no cluster."""

import subprocess
import sys

import pytest
import ray.train
from torch.utils.data import DataLoader

from harness.cluster import ROOT
from harness.jobs.lightning_recipes import Net, Rows, pl
from ray_ckpt_bridge import CheckpointStore, ConfigurationError
from ray_ckpt_bridge.lightning import RayTrainReportCallback, lightning_api, prepare_trainer


@pytest.mark.parametrize(
    "options",
    [
        {"every_n_train_steps": 0},
        {"every_n_train_steps": "5"},
        {"checkpoint_frequency": True},
        {"checkpoint_upload_mode": ray.train.CheckpointUploadMode.NO_UPLOAD},
        {"save_every": 5},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        RayTrainReportCallback(**options)


def test_prepare_trainer_refuses_what_rays_does_and_state_that_cannot_be_restored():
    with pytest.raises(RuntimeError, match="Invalid strategy class"):
        prepare_trainer(pl.Trainer(accelerator="cpu"))
    with pytest.raises(ConfigurationError, match="cannot be restored in place"):
        prepare_trainer(pl.Trainer(accelerator="cpu"), state={"count": 1})
    with pytest.raises(ConfigurationError, match="For Transformers"):
        prepare_trainer(object())


class TakesAnIterator(Net):
    def training_step(self, dataloader_iter):
        pass


class FindsEachEpoch(pl.callbacks.LearningRateFinder):
    def on_train_epoch_start(self, trainer, module):
        self.lr_find(trainer, module)


@pytest.mark.parametrize(
    ("module", "callbacks", "cause"),
    [(TakesAnIterator, [], "dataloader_iter"), (Net, [FindsEachEpoch()], "finder")],
)
def test_a_loop_that_cannot_be_followed_is_refused(module, callbacks, cause):
    trainer = pl.Trainer(accelerator="cpu", callbacks=callbacks)
    trainer.strategy.connect(module())
    with pytest.raises(ConfigurationError, match=cause):
        lightning_api.layout(trainer)


def test_a_frequency_of_another_type_is_a_type_error_as_in_ray():
    with pytest.raises(TypeError, match="checkpoint_frequency"):
        RayTrainReportCallback(checkpoint_frequency=1.5)


def test_outside_ray_each_fit_is_a_stage_of_a_run_in_the_local_folder(tmp_path):
    quiet = {"logger": False, "enable_checkpointing": False, "default_root_dir": tmp_path}
    for steps in (3, 2):
        trainer = pl.Trainer(accelerator="cpu", max_steps=steps, callbacks=[RayTrainReportCallback()], **quiet)
        trainer.fit(Net(), DataLoader(Rows(), 4))
    assert [(found.stage, found.step) for found in CheckpointStore(tmp_path / "ray-ckpt/local").list()] == [
        (0, 3),
        (1, 2),
    ]


@pytest.mark.slow
def test_it_resumes_under_the_other_package_name_and_without_transformers(tmp_path):
    command = [sys.executable, "-m", "tests.lightning.other_name", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert "Resuming from step 4" in done.stderr
    plain, resumed = done.stdout.split()
    assert plain == resumed
