"""A Lightning Trainer as the engine's `Job`."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..cluster.disks.redacting import log_once
from ..cluster.run import Run
from ..core import layouts
from ..core.errors import ConfigurationError, ResumeError
from ..core.manifest import Manifest
from ..core.secrets.pickled_secrets import copy_without_secrets
from ..engine.parts import Job, Save, Start
from ..state import first_records, load_checks, rank_state, replicas
from ..state.step_probe import StepProbe
from ..state.tracking import graph
from ..state.tracking.records import Nodes
from ..store.catalog import StoredCheckpoint
from ..upstream.patching import patched
from . import lightning_api, shipped_callbacks
from .position import upgraded


class LightningJob(Job):
    how_to_resume = f"pass that checkpoint's {layouts.LIGHTNING_FILE} as ckpt_path"
    load_zero: Callable[..., Any]  # the engine's

    def __init__(self, run: Run, trainer: Any, named: Mapping[str, Any]) -> None:
        host = run.host
        self._trainer, self._rank = trainer, host.rank
        self._named, self._names = named, sorted(named)
        self.weights_only = lightning_api.is_weights_only()
        self.reader, self.mesh = lightning_api.layout(trainer), lightning_api.mesh(trainer)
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
            "should_stop": self._trainer.should_stop,
            "tickets": shipped_callbacks.shared_tickets(self._trainer),
            **rank_state.random_state(),
        }

    def write(self, save: Save, record: dict[str, Any], *, between_epochs: bool) -> None:
        """This rank's record, and Lightning's own file."""
        rank_state.write(save.folder, self._rank, record)
        with save.staging_files(layouts.is_lightnings), _without_credentials(self._trainer.strategy):
            lightning_api.save(self._trainer, save.folder / layouts.LIGHTNING_FILE, between_epochs=between_epochs)

    def why_it_cannot_be_staged(self, is_forced: bool) -> str | None:
        return lightning_api.own_way_of_saving(self._trainer, is_forced)

    def snapshot_obstacle(self, is_asked: bool, is_forced: bool) -> str | None:
        """Lightning's file holds what its hooks add, so a snapshot must call them."""
        if not is_asked and (owner := lightning_api.with_a_saving_hook(self._trainer)):
            return f"each would call {owner}.on_save_checkpoint. To allow that, pass a duration as snapshot_every"
        return lightning_api.own_way_of_saving(self._trainer, is_asked and is_forced)

    def read_record(self, start: Start, rank: int) -> dict[str, Any]:
        with self.naming_a_refusal(start):
            saved = rank_state.read(start.folder, rank, start.manifest.world_size, weights_only=self.weights_only)
            return {
                **saved,
                "place": upgraded(
                    saved["place"], weights_only=self.weights_only, has_rows=(start.folder / layouts.ROW_IDS).exists()
                ),
            }

    def read(self, start: Start, restore: Callable[..., None]) -> None:
        """Lightning's own file, through its `restore`."""
        with self.naming_a_refusal(start), shipped_callbacks.loading(self._trainer):
            file = start.folder / layouts.LIGHTNING_FILE
            lightning_api.load(self._trainer, restore, file, self.load_zero, weights_only=self.weights_only)

    def naming_a_refusal(self, start: Start) -> AbstractContextManager[None]:
        return lightning_api.naming_a_refusal(start.folder) if self.weights_only else nullcontext()

    def reload(self, start: Start) -> None:
        self.read(start, partial(lightning_api.load_again, self._trainer))

    def load(self, start: Start) -> None:
        """After Lightning has loaded its file."""
        own = self.saved["own"]
        for optimizer, steps in zip(self._trainer.optimizers, (start.notes or {}).get("optimizers", ()), strict=False):
            if load_checks.optimizer_is_lost(optimizer, {"optimizer": steps}):
                raise ResumeError(f"{start.folder} did not restore the optimizer. Configure it as it was when saved.")
        for name, each in own.get("named", {}).items():
            first_records.load(self._named[name], each, f"state[{name!r}]")
        first_records.load_buffers(self._trainer.lightning_module, own.get("buffers", {}))
        shipped_callbacks.share_tickets(self._trainer, own.get("tickets", []))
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

    def modules(self) -> dict[str, Any]:
        return {"model": self._trainer.strategy.model}

    def optimizers(self) -> dict[str, Any]:
        return _numbered("optimizer", self._trainer.optimizers)

    def schedulers(self) -> dict[str, Any]:
        return _numbered("scheduler", [each.scheduler for each in self._trainer.lr_scheduler_configs])

    def deepspeed_settings(self) -> list[tuple[dict[str, Any], Any]]:
        trainer, is_deepspeed = self._trainer, self.reader in layouts.LIGHTNING_ZERO
        return [(trainer.strategy.config, next(iter(trainer.optimizers), None))] if is_deepspeed else []

    def scalers(self) -> dict[str, Any]:
        return {"scaler": scaler} if (scaler := lightning_api.scaler(self._trainer)) else {}

    def walk(self, context: graph.Context) -> Nodes:
        trainer, module = self._trainer, self._trainer.lightning_module
        found = graph.Walk(context, [trainer, *trainer.callbacks])
        for name, each in self.optimizers().items():
            found.reserve_optimizer(name, each)
        for name, each in self.schedulers().items():
            found.reserve(name, each)
        found.reserve("datamodule", trainer.datamodule)
        found.add_model(("model",), trainer.strategy.model, without=lightning_api.own_attributes(module))
        for name, each in self._named.items():
            found.add_named((f"state[{name!r}]",), each)
        for name, each in {"datamodule": trainer.datamodule, **lightning_api.users_callbacks(trainer)}.items():
            if each is not None:
                found.add_members((name,), each, lightning_api.own_attributes(each))
        for name, each in shipped_callbacks.unsaved_objects(trainer).items():
            found.add((name,), each)
        for name, each in self.optimizers().items():
            found.add_optimizer((name,), each)
        for name, each in self.schedulers().items():
            found.add_scheduler((name,), each)
        return found.finish()

    def replicas(self) -> replicas.Replicas:
        only_buffers = self.manifest.layout != layouts.LIGHTNING_DDP
        return replicas.of(self.modules(), self.optimizers(), only_buffers=only_buffers)

    def device(self) -> torch.device:
        return self._trainer.strategy.root_device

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


def _numbered(name: str, values: list[Any]) -> dict[str, Any]:
    return {f"{name} {index}" if index else name: each for index, each in enumerate(values)}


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
