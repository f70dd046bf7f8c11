"""Ways to train, each with state of another kind, and how one job resumes them all without being restarted."""

import os
import random
from itertools import islice

import torch
import torchmetrics
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from harness.jobs.cues import note, rank
from harness.jobs.lightning_recipes import Net, Rows, build, fit, pl, shuffled
from ray_ckpt_bridge import CheckpointStore
from ray_ckpt_bridge.lightning import RayTrainReportCallback, prepare_trainer


class ByItsMetrics(Net):
    """Its rate follows an epoch's mean loss, a torchmetrics sum, and a validation of some epochs ago."""

    def __init__(self):
        super().__init__()
        self.layers.insert(1, torch.nn.BatchNorm1d(16))
        self.total = torchmetrics.SumMetric()

    def training_step(self, batch):
        self.total(loss := super().training_step(batch))
        self.log("total", self.total, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 1 + float(metrics["loss_epoch"] + metrics["total"]) / 99

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9, factor=0.5)
        each_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": plateau, "monitor": "val_loss", "strict": False}, each_epoch]


class Manual(Net):
    """Two optimizers, which step at every second batch, and a draw in each hook."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def on_train_start(self):
        random.random()

    def on_train_epoch_start(self):
        random.random()

    def on_save_checkpoint(self, checkpoint):
        torch.rand(1)

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch) * random.random())
        for optimizer in self.optimizers() if batch_idx % 2 else ():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.layers[at].parameters(), lr=0.05) for at in (0, 3)]


class Gpt2(Net):
    def __init__(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        config = GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        self.layers = GPT2LMHeadModel(config)

    def loss(self, batch):
        tokens = (batch[1].abs() * 10).long()
        return self.layers(input_ids=tokens, labels=tokens).loss

    def configure_optimizers(self):
        from transformers import get_linear_schedule_with_warmup

        optimizer = torch.optim.AdamW(self.trainer.model.parameters(), lr=0.01)
        schedule = get_linear_schedule_with_warmup(optimizer, 1, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class TwoLoaders(Net):
    def training_step(self, batch):
        return self.loss(batch[0]) + self.loss(batch[1])


class Reloading(Net):
    def train_dataloader(self):
        return DataLoader(Rows(48 - 8 * self.current_epoch), 4, shuffle=True)


class Stream(IterableDataset):
    def __iter__(self):
        return map(Rows().__getitem__, range(rank(), 48, 2))


class Endless:
    """Each pass goes on from the one before."""

    def __init__(self):
        self.at = 0

    def __iter__(self):
        for _ in range(6 - self.at % 6):
            self.at += 1
            yield self.at, torch.randn(4, 5, generator=torch.Generator().manual_seed(2 * self.at + rank()))

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class WritesItself(pl.Callback, pl.plugins.TorchCheckpointIO):
    def setup(self, trainer, module, stage):
        trainer.strategy.checkpoint_io = self

    def teardown(self, *args, **kwargs):
        pass

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        torch.save(checkpoint, path)
        torch.load(path)


def with_workers():
    return shuffled(num_workers=1, multiprocessing_context="fork", persistent_workers=True)


def with_a_stateful_sampler():
    return StatefulDataLoader(rows := Rows(), 4, sampler=StatefulDistributedSampler(rows))


def growing_steps():
    return [pl.callbacks.GradientAccumulationScheduler({0: 2, 1: 3})]


# The arguments of `resume_at_each`. An epoch has three steps unless a case changes that.
CASES = {
    "validation within an epoch": {"val_check_interval": 2, "max_epochs": None, "max_steps": 5, "at": [2, 3]},
    "Lightning's defaults": {"logger": True, "enable_checkpointing": True, "enable_progress_bar": True, "at": [4]},
    "files that are read at once": {"callbacks": lambda: [WritesItself()], "background": True, "at": []},
    "metrics": {"module": ByItsMetrics, "check_val_every_n_epoch": 2, "max_epochs": 4, "at": [6, 8]},
    "manual optimization": {"module": Manual, "accumulate_grad_batches": 1, "at": [4, 6]},
    "transformers": {"module": Gpt2, "precision": "bf16-mixed", "at": [3, 4]},
    "persistent workers": {"data": with_workers, "validation": with_workers, "max_epochs": 3, "at": [3, 4]},
    "stream": {"data": lambda: DataLoader(Stream(), 4), "at": [2, 3]},
    "two loaders": {
        "module": TwoLoaders,
        "data": lambda: [DataLoader(Rows(count, noise=0), 4, shuffle=True) for count in (48, 16)],
        "at": [5],
    },
    "stateful loader": {"data": lambda: StatefulDataLoader(Rows(), 4, shuffle=True), "at": [2, 3]},
    "stateful sampler": {"data": with_a_stateful_sampler, "at": [3, 4]},
    "stateful iterable": {"data": Endless, "at": [3, 5]},
    "reloading": {"module": Reloading, "data": lambda: None, "reload_dataloaders_every_n_epochs": 1, "at": [3, 4]},
    "growing steps": {"callbacks": growing_steps, "accumulate_grad_batches": 1, "at": [4]},
}


def resume_at_each(name, at, strategy="ddp", callbacks=list, background=False, **settings):
    """Note the final weights of Lightning alone, of a run that saves, and of a resume from each of those steps."""
    parts = {key: settings.pop(key) for key in ("module", "data", "validation") if key in settings}
    settings = {"max_epochs": 2, **settings}

    def train(*ours, **options):
        trainer = build(strategy, *callbacks(), *ours, **settings)
        return fit(prepare_trainer(trainer) if ours else trainer, **parts, **options)

    steps = next((step for step in at if step % 3), None)
    plain, saving = train(), train(RayTrainReportCallback(every_n_train_steps=steps, background=background))
    newest = islice(CheckpointStore(os.environ["JOB_RUN"]).newest_first(), 8)
    saved = {found.step: found.uri for found in reversed([*newest])}
    places = [saved[step] for step in at]
    resumed = [train(RayTrainReportCallback(None, False, 99, background=False), ckpt_path=place) for place in places]
    note(name, [plain, saving, *resumed])
