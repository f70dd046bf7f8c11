"""A Lightning Trainer as the engine's `Job`."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from ..cluster.disks.redacting import log_once
from ..cluster.run import Run
from ..core import layouts
from ..core.errors import ConfigurationError, ResumeError
from ..core.manifest import Manifest
from ..core.secrets.pickled_secrets import copy_without_secrets
from ..engine.parts import Job, Save, Start
from ..state import load_checks, rank_state
from ..state.named_objects import NamedObjects
from ..state.step_probe import StepProbe
from ..store.catalog import StoredCheckpoint
from ..upstream.patching import patched
from . import lightning_api
from .position import unpack


class LightningJob(Job):
    how_to_resume = f"pass that checkpoint's {layouts.LIGHTNING_FILE} as ckpt_path"

    def __init__(self, run: Run, trainer: Any, named: Mapping[str, Any]) -> None:
        host = run.host
        self._trainer, self._rank = trainer, host.rank
        self._named, self._names = NamedObjects(named), sorted(named)
        self.reader = lightning_api.layout(trainer)
        self.manifest = run.job(
            self.reader,
            folder="",
            max_steps=max(trainer.max_steps, 0),
            versions={"lightning": lightning_api.pl.__version__},
            arguments={"max_epochs": trainer.max_epochs, "precision": str(trainer.precision)},
        )
        self._metrics: dict[str, Any] = {}  # of the latest save
        self._is_finished = False
        self.saved: dict[str, Any] = {}  # this rank's file, until training has resumed from it
        self._score: tuple[Any, int | None] = (None, None)  # the metric that ranks checkpoints, and its step
        if trainer.world_size != host.size:
            raise ConfigurationError(
                f"Lightning sees {trainer.world_size} of the {host.size} workers. Give the Trainer one of Ray's "
                "strategies, and plugins=[RayLightningEnvironment()]."
            )
        if host.is_elastic and self.reader in layouts.LIGHTNING_ZERO:
            raise ConfigurationError(
                "Lightning loads DeepSpeed's shards only on the number of workers that saved them, and this job is "
                "elastic. Give ScalingConfig one number of workers, or use FSDP."
            )

    def watch_the_score(self) -> None:
        """After each batch and epoch. Lightning keeps a metric until it is logged again."""
        if self.manifest.ranking:
            value = self._trainer.callback_metrics.get(self.manifest.ranking["key"])
            self._score = self._score if value is self._score[0] else (value, self._trainer.global_step)

    def take_metrics(self, epoch: int, *, finished: bool) -> None:
        step = self._trainer.global_step
        metrics = {
            key: each.item() if each.numel() == 1 else each.tolist()
            for key, each in self._trainer.callback_metrics.items()
            if torch.is_tensor(each)
        }
        if self._score[1] != step:  # another step's score must not rank these weights
            metrics.pop(self.manifest.ranking.get("key", ""), None)
        self._metrics, self._is_finished = {**metrics, "epoch": epoch, "step": step}, finished

    def own(self) -> dict[str, Any]:
        """What this rank holds for itself."""
        return {
            "named": self._named.state(),
            "buffers": lightning_api.small_buffers(self._trainer.lightning_module),
            "should_stop": self._trainer.should_stop,
            **rank_state.random_state(),
        }

    def write(self, save: Save, record: dict[str, Any], *, between_epochs: bool) -> None:
        """This rank's record, and Lightning's own file."""
        trainer, obstacle = self._trainer, lightning_api.own_way_of_saving(self._trainer)
        rank_state.write(save.folder, self._rank, record)
        with (
            save.staging.deferring(save.folder, layouts.is_lightnings, obstacle),
            _without_credentials(trainer.strategy),
        ):
            lightning_api.save(trainer, save.folder / layouts.LIGHTNING_FILE, between_epochs=between_epochs)
        self.put_back_random_state(record["own"], self.manifest.world_size)  # a hook may have drawn

    def read(self, start: Start, restore: Callable[..., None]) -> None:
        """This rank's record, and through Lightning's `restore` its own file."""
        folder, weights_only = start.folder, lightning_api.is_weights_only()
        with lightning_api.naming_a_refusal(folder) if weights_only else nullcontext():
            self.saved = rank_state.read(folder, self._rank, start.manifest.world_size, weights_only=weights_only)
            unpack(self.saved["place"], weights_only=weights_only)
            lightning_api.load(self._trainer, restore, folder / layouts.LIGHTNING_FILE, weights_only=weights_only)

    def load(self, start: Start) -> None:
        """After Lightning has loaded its file."""
        own = self.saved["own"]
        for optimizer, steps in zip(self._trainer.optimizers, (start.notes or {}).get("optimizers", ()), strict=False):
            if load_checks.optimizer_is_lost(optimizer, {"optimizer": steps}):
                raise ResumeError(f"{start.folder} did not restore the optimizer. Configure it as it was when saved.")
        self._named.load(own["named"])
        for name, each in lightning_api.small_buffers(self._trainer.lightning_module).items():
            if name in own["buffers"] and own["buffers"][name].shape == each.shape:
                each.data.copy_(own["buffers"][name])
        self._trainer.should_stop = own["should_stop"] and start.source is None  # a new run is meant to train
        self._score = (self._trainer.callback_metrics.get(self.manifest.ranking.get("key")), None)

    def put_back_random_state(self, own: dict[str, Any], saved_by: int) -> None:
        rank_state.put_back_random_state(own, self._rank, saved_by, self._trainer.global_step)

    def rank_notes(self) -> dict[str, Any]:
        return {"optimizers": [load_checks.optimizer_progress(each) for each in self._trainer.optimizers]}

    def describe(self, draft: Manifest, name: str) -> Manifest:
        return replace(draft, metrics=self._metrics, finished=self._is_finished, state={"named": self._names})

    def require_files(self, draft: Manifest, paths: Collection[str]) -> Manifest:
        return layouts.require_lightning(draft, paths)

    def modules(self) -> list[Any]:
        return [self._trainer.strategy.model]

    def optimizers(self) -> list[Any]:
        return list(self._trainer.optimizers)

    def schedulers(self) -> list[Any]:
        return [each.scheduler for each in self._trainer.lr_scheduler_configs]

    def probe(self) -> StepProbe:
        trainer = self._trainer
        return StepProbe([trainer.lightning_module], trainer.optimizers, mixed_precision="16" in str(trainer.precision))

    def admit(self, found: StoredCheckpoint) -> None:
        saved = found.contents
        layouts.refuse_another_layout(saved, self.manifest, found.uri)
        if saved.state["named"] != self._names:
            raise ResumeError(
                f"{found.uri} holds the state {saved.state['named']}, and this job names {self._names}. Name "
                "the same objects in state=."
            )
        if saved.layout in layouts.LIGHTNING_ZERO and saved.world_size != self.manifest.world_size:
            raise ResumeError(
                f"{found.uri} holds DeepSpeed's shards for {saved.world_size} workers, which Lightning cannot load on "
                f"{self.manifest.world_size}. Run it with num_workers={saved.world_size}."
            )


def _without_credentials(strategy: Any) -> AbstractContextManager[Any]:
    """Of the hyperparameters, which a resume does not load.

    The strategy gets a checkpoint after every hook, and before any file is written.
    """
    pl = lightning_api.pl
    keys = (pl.LightningModule.CHECKPOINT_HYPER_PARAMS_KEY, pl.LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY)
    save = strategy.save_checkpoint

    def save_checkpoint(checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        given = {key: checkpoint[key] for key in keys if key in checkpoint}
        if (clean := copy_without_secrets(given)) is not given and strategy.is_global_zero:
            log_once("the hyperparameters")
        save({**checkpoint, **clean}, *args, **kwargs)

    return patched(strategy, save_checkpoint=save_checkpoint)
