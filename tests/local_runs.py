"""A Trainer, Lightning or a loop on a run in a folder, with one attempt after another in the same processes."""

import math
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

from harness.device import ACCELERATOR
from harness.jobs.cues import digest
from ray_ckpt_bridge import CheckpointStore
from ray_ckpt_bridge.cluster.hosts.host import Notice
from ray_ckpt_bridge.cluster.hosts.local import LocalHost
from ray_ckpt_bridge.cluster.run import hosted_by
from ray_ckpt_bridge.upstream import fsdp_api


class Stopped(Exception):
    pass


class LocalRun:
    def __init__(self, folder, disk=None):
        self.folder, self.disk = Path(folder, "run"), Path(disk or Path(folder, "disk"))

    @property
    def store(self):
        return CheckpointStore(self.folder)

    @property
    def steps(self):
        return [found.step for found in self.store.list() if found.status == "committed"]

    @contextmanager
    def attempt(self):
        """On an empty disk, as if it were a worker."""
        if dist.is_initialized():
            dist.barrier()
        shutil.rmtree(self.disk, ignore_errors=True)
        with (
            patch.dict("ray_ckpt_bridge.engine.origins._restored", clear=True),
            hosted_by(LocalHost(self.folder)) as self.run,
        ):
            yield self.run

    def give_notice(self):
        self.run.host.notice = lambda: Notice(["node"], None)

    def train(self, make, *callbacks, prepared=True, **options):
        """`make` builds a Trainer from its arguments."""
        from ray_ckpt_bridge import RayTrainReportCallback, prepare_trainer

        with self.attempt():
            trainer = self.trainer = make(output_dir=str(self.disk))
            trainer.callback_handler.callbacks += [*callbacks, *([] if prepared else [RayTrainReportCallback()])]
            options = {name: each() if callable(each) else each for name, each in options.items()}
            (prepare_trainer(trainer) if prepared else trainer).train(**options)
        return trainer

    def fit(self, module, *callbacks, data=None, validation=None, **settings):
        """Returns the digest of the final weights."""
        from harness.jobs.lightning_recipes import pl, shuffled

        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        settings = {"default_root_dir": self.disk, "limit_val_batches": None if validation else 0, **quiet, **settings}
        pl.seed_everything(0, verbose=False)
        with self.attempt():
            self.trainer = pl.Trainer(accelerator=ACCELERATOR, callbacks=[*callbacks], **settings)
            self.trainer.fit(model := module(), (data or shuffled)(), validation and validation())
        return digest(model)


def at(event, step, action):
    """A callback of the Trainer that calls `action(model)`. It holds no state."""
    from transformers import TrainerCallback

    def handle(self, args, state, control, model, **kwargs):
        if step in (None, state.global_step):
            action(model)

    return type("At", (TrainerCallback,), {f"on_{event}": handle})()


def lightning_at(event, step, action):
    from harness.jobs.lightning_recipes import pl

    def handle(self, trainer, model, *args, **kwargs):
        if step in (None, trainer.global_step) and not trainer.sanity_checking:
            action(model)

    return type("At", (pl.Callback,), {f"on_{event}": handle})()


@contextmanager
def unchecked():
    """Saves are committed as earlier releases did, whatever their weights hold."""
    with (
        patch("ray_ckpt_bridge.engine.weight_check.WeightCheck.require", lambda *args: None),
        patch("ray_ckpt_bridge.core.layouts.FINITE", "unchecked"),
    ):
        yield


def spoil(model, value=math.nan, rank=-1):
    """One value of the last trained weight, on one rank."""
    if not dist.is_initialized() or dist.get_rank() == rank % dist.get_world_size():
        parts = [part for _, part in fsdp_api.slices(model) if part.is_trained]
        shards = [
            fsdp_api.own_shard(part.holder) if hasattr(part.holder, "ds_tensor") else part.local for part in parts
        ]
        [each for each in shards if each.numel() > 1][-1].view(-1)[0] = value


def stop(model):
    raise Stopped
