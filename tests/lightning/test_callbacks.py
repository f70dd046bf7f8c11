"""Every callback that Lightning ships, and its other hooks, across two resumes in one run."""

import inspect
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from harness.jobs.lightning_recipes import Net, Rows, pl
from ray_ckpt_bridge.lightning import RayTrainReportCallback
from tests.local_runs import LocalRun, Stopped, lightning_at, stop

C = pl.callbacks


class Model(Net):
    """Four steps to an epoch."""

    def __init__(self):
        super().__init__()
        self.lr, self.batch_size = 0.05, 4
        self.backbone = torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.BatchNorm1d(5))

    def loss(self, batch):
        return super().loss([None, self.backbone(batch[1])]) + batch[1].mean() * self.layers[0].bias.sum()

    def train_dataloader(self):
        return DataLoader(Rows(4 * self.batch_size), self.batch_size, shuffle=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=self.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


class Unfreezing(C.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


class Writer(C.BasePredictionWriter):
    pass


def scale(trainer, module):
    module.layers[0].weight.data *= 0.9


SHIPPED = {
    "BackboneFinetuning": lambda: C.BackboneFinetuning(1, lambda epoch: 1.5),
    "BaseFinetuning": Unfreezing,
    "BasePredictionWriter": Writer,
    "BatchSizeFinder": lambda: C.BatchSizeFinder(init_val=2, max_trials=2, steps_per_trial=1),
    "DeviceStatsMonitor": lambda: C.DeviceStatsMonitor(cpu_stats=True),
    "EarlyStopping": lambda: C.EarlyStopping("val_loss", min_delta=99, patience=3),
    "EMAWeightAveraging": lambda: C.EMAWeightAveraging(decay=0.7),
    "GradientAccumulationScheduler": lambda: C.GradientAccumulationScheduler({2: 2}),
    "LambdaCallback": lambda: C.LambdaCallback(on_train_epoch_start=scale),
    "LearningRateFinder": lambda: C.LearningRateFinder(max_lr=0.1, num_training_steps=16, early_stop_threshold=None),
    "LearningRateMonitor": C.LearningRateMonitor,
    "ModelCheckpoint": lambda: C.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True),
    "ModelPruning": lambda: C.ModelPruning("l1_unstructured", amount=0.1, parameter_names=["weight"]),
    "ModelSummary": C.ModelSummary,
    "OnExceptionCheckpoint": lambda: C.OnExceptionCheckpoint("on-exception"),
    "RichModelSummary": C.RichModelSummary,
    "RichProgressBar": C.RichProgressBar,
    "SpikeDetection": lambda: C.SpikeDetection(atol=1e9, exclude_batches_path="spikes.json"),
    "StochasticWeightAveraging": lambda: C.StochasticWeightAveraging(
        0.02, swa_epoch_start=2, annealing_epochs=2, device=None
    ),
    "ThroughputMonitor": lambda: C.ThroughputMonitor(lambda batch: 4),
    "Timer": lambda: C.Timer("00:01:00:00"),
    "TQDMProgressBar": C.TQDMProgressBar,
    "WeightAveraging": C.WeightAveraging,
}


def fit(run, *callbacks, module=Model, stops=(), **settings):
    """Saves at each of `stops`, and fails one step later. Returns the final weights and buffers."""
    loud = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], True)
    for at in (*stops, None):
        usual = {"max_epochs": 5, **loud, "logger": pl.loggers.CSVLogger(run.disk, version=f"until {at}")}
        ours = [RayTrainReportCallback(None, False, 99, every_n_train_steps=at, background=False)] if stops else []
        made = [
            *ours,
            *(each() for each in callbacks),
            *([lightning_at("train_batch_start", at + 1, stop)] if at else []),
        ]
        with suppress(Stopped):
            run.fit(module, *made, data=lambda: None, validation=lambda: DataLoader(Rows(8), 4), **usual | settings)
    return {name: each.tolist() for name, each in run.trainer.lightning_module.state_dict().items()}


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return LocalRun(tmp_path / "plain"), LocalRun(tmp_path / "ours")


def test_the_table_has_them_all():
    found = {name for name, each in vars(C).items() if inspect.isclass(each) and issubclass(each, pl.Callback)}
    assert found - {"Callback", "Checkpoint", "ProgressBar"} == SHIPPED.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_it_ends_as_in_lightning_alone(runs, name, caplog):
    is_quiet = {
        "enable_progress_bar": "ProgressBar" in name,
        "enable_checkpointing": "Checkpoint" in name,
        "enable_model_summary": "Summary" in name,
    }
    stops = (6, 9) if name == "GradientAccumulationScheduler" else (6, 14)
    assert fit(runs[1], SHIPPED[name], stops=stops, **is_quiet) == fit(runs[0], SHIPPED[name], **is_quiet)
    assert runs[1].steps[:2] == [*stops]
    assert [
        each.message for each in caplog.records if each.name == "ray_ckpt_bridge" and each.levelname == "WARNING"
    ] == []


def test_weight_averaging_also_resumes_between_epochs(runs):
    swa = SHIPPED["StochasticWeightAveraging"]
    assert fit(runs[1], swa, stops=(8, 10, 16)) == fit(runs[0], swa)


def test_the_best_file_of_a_model_checkpoint_comes_back_and_is_still_ranked(runs):
    def best():
        return C.ModelCheckpoint(monitor="step", mode="min", save_last=True)

    found = []
    for run, stops in zip(runs, [(), (6, 14)], strict=True):
        fit(run, best, stops=stops)
        kept = run.trainer.checkpoint_callback
        score = run.trainer.validate(ckpt_path="best", dataloaders=DataLoader(Rows(8, noise=0), 4), verbose=False)
        found.append([score, sorted(each.name for each in Path(kept.dirpath).iterdir())])

    assert found[1] == found[0]
    assert found[0][1] == ["epoch=0-step=4.ckpt", "last.ckpt"]


class TwoRhythms(Model):
    """One optimizer steps at every batch, and the other at every third."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.batches = False, 0

    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        self.batches += 1
        for optimizer in self.optimizers()[: 1 if self.batches % self.rhythm else 2]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), lr=0.05) for part in (self.layers, self.backbone)]


@pytest.mark.parametrize(("rhythm", "saved"), [(3, 4), (19, 10)])
def test_a_save_waits_for_every_optimizers_step_or_else_stores_the_gradients(runs, rhythm, saved):
    module = type("TwoRhythms", (TwoRhythms,), {"rhythm": rhythm})
    settings = {"module": module, "limit_val_batches": 0}  # a validation would drop the gradients
    failing = [lightning_at("train_batch_start", saved + 1, stop)]
    fit(runs[1], lambda: RayTrainReportCallback(None, False, 99, every_n_train_steps=2), failing.pop, **settings)
    assert runs[1].steps == [saved]
    assert fit(runs[1], RayTrainReportCallback, **settings) == fit(runs[0], **settings)


class Curriculum(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.calls, self.scale = 0, 1.0

    def train_dataloader(self):
        self.calls += 1
        return DataLoader(Rows(16, noise=self.calls * self.scale), 4, shuffle=True)


class Harder(pl.Callback):
    """It has no `state_dict`."""

    def on_train_start(self, trainer, module):
        self.seen = 0

    def on_train_batch_end(self, trainer, module, *rest):
        self.seen += 1
        trainer.datamodule.scale = 1 / self.seen


@pytest.mark.parametrize("every", [0, 1])
def test_a_data_module_and_a_callback_come_back_unasked(runs, every):
    def train(run, *stops):
        for at in (*stops, None):
            ours = [RayTrainReportCallback(None, False, 99, every_n_train_steps=at)] if stops else []
            failing = [lightning_at("train_batch_start", at + 1, stop)] if at else []
            with suppress(Stopped):
                found = run.fit(
                    Net,
                    *ours,
                    Harder(),
                    *failing,
                    data=Curriculum,
                    max_epochs=4,
                    reload_dataloaders_every_n_epochs=every,
                )
        return found, run.trainer.datamodule.calls

    assert train(runs[1], 6, 8, 13) == train(runs[0])
