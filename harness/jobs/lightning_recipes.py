"""A tiny Lightning job: dropout, a shuffled and noisy loader, two batches to a step, validation and schedulers."""

import contextlib
import os
from functools import partial
from unittest.mock import patch

import ray
import ray.train.lightning as rays
import torch
from torch.utils.data import DataLoader, Dataset

from harness.device import ACCELERATOR, DEVICE, ON_GPU
from harness.jobs import cues
from ray_ckpt_bridge.lightning import RayTrainReportCallback, prepare_trainer
from ray_ckpt_bridge.lightning.lightning_api import pl

ENV = {"WARM_LIGHTNING": "1"}


class Rows(Dataset):
    """48 make three steps of an epoch on two ranks. A row is its number, four inputs and a target."""

    def __init__(self, count=48, noise=0.1):
        self.rows, self.noise = torch.randn(count, 5, generator=torch.Generator().manual_seed(1)), noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return index, self.rows[index] + self.noise * torch.randn(5)


def shuffled(**options):
    return DataLoader(Rows(), 4, shuffle=True, **options)


class Net(pl.LightningModule):
    def __init__(self, width=16):
        super().__init__()
        self.save_hyperparameters()
        nn = torch.nn
        self.layers = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(0.2), nn.Linear(width, 1))

    def loss(self, batch):
        rows = batch[1].to(self.dtype)
        return (self.layers(rows[:, :4]) - rows[:, 4:]).square().mean()

    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch), on_step=True, on_epoch=True, sync_dist=True, batch_size=4)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True, batch_size=4)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.trainer.model.parameters(), lr=0.05)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class LocalEnvironment(rays.RayLightningEnvironment):
    """Ray's own asks Ray Train, and so works only in its workers. So do its strategies, for their device."""

    def world_size(self):
        return int(os.environ["WORLD_SIZE"])

    def global_rank(self):
        return int(os.environ["RANK"])

    def local_rank(self):
        return int(os.environ["LOCAL_RANK"])

    def node_rank(self):
        return int(os.environ["NODE_RANK"])


class LocalDDP(rays.RayDDPStrategy):
    root_device = torch.device(DEVICE)


class CpuFSDP(rays.RayFSDPStrategy):
    """Lightning names a device by its index, which a CPU lacks."""

    root_device = torch.device(DEVICE)

    def _setup_model(self, model):
        if ON_GPU:
            return super()._setup_model(model)
        from torch.distributed.fsdp import FullyShardedDataParallel, _optim_utils
        from torch.distributed.fsdp._flat_param import FlatParamHandle

        # Moving what was gathered "to the CPU" frees or shares it when it is there already.
        FlatParamHandle.to_cpu = lambda self: contextlib.nullcontext()
        unflatten = _optim_utils._unflatten_orig_param_states

        def unflatten_and_copy(info, states, name, *args, **kwargs):
            unflatten(info, states, name, *args, **kwargs)
            for each in (each for each in states.values() if type(each.get(name)) is torch.Tensor):
                each[name] = each[name].clone()

        _optim_utils._unflatten_orig_param_states = unflatten_and_copy
        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


class CpuDeepSpeed(rays.RayDeepSpeedStrategy):
    """Lightning insists on CUDA, though DeepSpeed does not."""

    root_device = torch.device(DEVICE)

    def setup_environment(self):
        with patch.object(pl.strategies.deepspeed, "_validate_device_index_selection"):
            pl.strategies.DDPStrategy.setup_environment(self)

    def _setup_model_and_optimizer(self, *args):
        with patch.object(CpuDeepSpeed, "root_device", torch.device(ACCELERATOR, 0)):
            return super()._setup_model_and_optimizer(*args)


def zero(stage, **settings):
    buckets = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000, "stage3_prefetch_bucket_size": 10_000}
    config = {
        "zero_optimization": {"stage": stage, **buckets, "stage3_param_persistence_threshold": 0},
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": 4,
        **settings,
    }
    return CpuDeepSpeed(config=config, process_group_backend="gloo")


STRATEGIES = {
    "ddp": lambda: rays.RayDDPStrategy() if ray.is_initialized() else LocalDDP(),
    "fsdp-full": partial(CpuFSDP, state_dict_type="full"),
    "fsdp-sharded": partial(CpuFSDP, state_dict_type="sharded"),
    "deepspeed": partial(zero, 3),
    "zero2": partial(zero, 2),
}


class Steps(pl.Callback):
    def __init__(self, before_step=lambda done: None):
        self.before_step, self.done = before_step, None

    def on_train_batch_start(self, trainer, *_):
        if self.done != trainer.global_step:
            self.done = trainer.global_step
            self.before_step(self.done)

    def on_train_batch_end(self, trainer, *_):
        if self.done != trainer.global_step:
            cues.note("step", trainer.global_step)


def build(strategy, *callbacks, **settings):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    usual = {"accumulate_grad_batches": 2, "default_root_dir": "out", "enable_model_summary": False, **quiet}
    return pl.Trainer(
        accelerator=ACCELERATOR,
        strategy=STRATEGIES.get(strategy, strategy)() if strategy else "auto",
        plugins=[rays.RayLightningEnvironment() if ray.is_initialized() else LocalEnvironment()] if strategy else None,
        callbacks=list(callbacks),
        **{**usual, **settings},
    )


def fit(trainer, module=Net, data=shuffled, validation=lambda: DataLoader(Rows(8), 4), **options):
    """Returns the digest of the final weights."""
    pl.seed_everything(0, verbose=False)
    model = module()
    torch.manual_seed(cues.rank())
    trainer.fit(model, data(), validation(), **options)
    return cues.digest(trainer.strategy.model if isinstance(trainer.strategy, CpuFSDP) else model)


def recipe(strategy, steps, save_steps, before_step, ours=True, **options):
    """Saves every `save_steps` and at the end, into `out/ray-ckpt/<run name>` on each node."""
    trainer = build(strategy, Steps(before_step), max_steps=steps)
    if ours:
        callback = RayTrainReportCallback(checkpoint_frequency=10**9, every_n_train_steps=save_steps, **options)
        trainer.callbacks.append(callback)
        prepare_trainer(trainer)
    cues.note("weights", fit(trainer))


RECIPES = {name: partial(recipe, name) for name in ("ddp", "fsdp-full", "fsdp-sharded", "deepspeed")}
