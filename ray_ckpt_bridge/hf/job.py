"""The Trainer as the engine's `Job`: what a checkpoint says of it."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ..cluster.group import Group
from ..cluster.run import Run
from ..core import layouts, names, scores
from ..core.log import logger
from ..core.manifest import Manifest
from ..engine.parts import Job, Start
from ..state import load_checks, models, replicas
from ..state.gradient_order import Buckets
from ..state.step_probe import StepProbe
from ..state.tracking import graph
from ..state.tracking.records import Nodes
from ..store.catalog import StoredCheckpoint
from ..store.installed import installed_versions
from . import readers, transformers_api
from .best import Best
from .extra_state import roots
from .resume import fingerprint, progress
from .schedule import is_over

SCALER = "scaler"  # in a manifest's state, where the Trainer does not save it
EVALUATION_IS_DUE = "evaluation_is_due"  # there too: the step was saved before its evaluation had ended


class TrainerJob(Job):
    # As of the latest save. The Trainer replaces these as it goes.
    optimizer: Any
    scheduler: Any
    trainer_state: Any
    control: Any
    how_to_resume = "call ray_ckpt_bridge.prepare_trainer(trainer), or pass resume_from_checkpoint=restore()"

    def __init__(self, run: Run, group: Group, args: Any, model: Any, dataset: Any, *, trainer: Any) -> None:
        """`trainer` is None under the callback alone."""
        self._trainer, self.optimizer, self.scheduler = trainer, None, None
        self.best = Best(run, group, args)
        self.evaluation_is_due = False
        self.buckets: Buckets | None = None
        self.folder = names.DEFAULT_FOLDER
        self.model, self._mixed_precision = model, bool(args.bf16 or args.fp16)
        self.model_path = models.loaded_from(model)
        self.reader, self.mesh = transformers_api.expected_layout(args), transformers_api.mesh(args)
        self._own_way = transformers_api.saved_its_own_way(type(trainer)) if trainer else set()
        self._deepspeed = transformers_api.deepspeed_config(args)
        self._stored_as: str | None = None  # the layout of the save before

        layout, retention = transformers_api.expected_layout(args), run.host.retention
        resumable = not getattr(args, "save_only_model", False)
        self.manifest = Manifest(step=0, world_size=args.world_size, layout=layout, resumable=resumable)
        self.manifest = replace(self.manifest, arguments=fingerprint.arguments(args, dataset))
        if run.host.rank == 0:
            ranking = {"key": retention.key, "mode": retention.mode, "guards_best": self.best.is_kept_by(retention)}
            self.manifest = replace(
                self.manifest,
                ranking=ranking if retention.key else {},
                versions=installed_versions(),
                model=fingerprint.fingerprint(model, sharded=not layouts.is_replicated(layout) and not trainer),
                configs=fingerprint.configs(model) if layouts.lacks_configs(layout) else {},
            )

    def rank_notes(self) -> dict[str, Any]:
        return {"optimizer": load_checks.optimizer_progress(self.optimizer)}

    def describe(self, draft: Manifest, name: str) -> Manifest:
        metrics, metric_steps = scores.merge_history(self.trainer_state.log_history)
        scaler = transformers_api.unsaved_scaler(self.optimizer)
        notes = {
            SCALER: scaler and scaler.state_dict(),
            EVALUATION_IS_DUE: self.evaluation_is_due,
            "gradient_order": self.buckets and self.buckets.order,
        }
        draft = replace(
            draft,
            folder=self.folder,
            finished=is_over(self.trainer_state, self.control) and not self.evaluation_is_due,
            max_steps=self.trainer_state.max_steps,
            metrics=metrics,
            metric_steps=metric_steps,
            state={key: each for key, each in notes.items() if each},
        )
        return self.best.noted_in(draft, name, self.trainer_state)

    def require_files(self, draft: Manifest, paths: Collection[str]) -> Manifest:
        paths = layouts.require_extra_state(draft, paths)
        if self._stored_as == draft.layout != layouts.UNKNOWN:  # the job has shown that it writes the usual files
            return layouts.require_usual(draft, paths)
        manifest = layouts.require_whole(draft, paths, own_way=self._own_way)
        if manifest.layout == layouts.UNKNOWN and self._stored_as is None:
            logger.warning(
                "These checkpoints have an unknown layout. All files are stored, but only some weights, the Trainer's "
                "state and each rank's random state are required."
            )
        self._stored_as = manifest.layout
        return manifest

    def modules(self) -> dict[str, Any]:
        return {roots.MODEL: self.model}

    def optimizers(self) -> dict[str, Any]:
        return {roots.OPTIMIZER: self.optimizer} if self.optimizer else {}

    def schedulers(self) -> dict[str, Any]:
        return {roots.SCHEDULER: self.scheduler} if self.scheduler else {}

    def deepspeed_settings(self) -> list[tuple[dict[str, Any], Any]]:
        return [(self._deepspeed, self.optimizer)] if self._deepspeed else []

    def why_it_cannot_be_staged(self, is_forced: bool) -> str | None:
        return readers.obstacle(self._trainer, is_forced)

    def why_it_cannot_be_resized(self) -> str | None:
        if not self.manifest.resumable:
            return "save_only_model=True stores nothing to resume from"
        if self.reader == layouts.UNKNOWN and not self._deepspeed:
            return "its way of sharding ties each file to one rank"
        if self.reader in layouts.ZERO and not self._trainer:
            return "ZeRO's shards are converted only under ray_ckpt_bridge.prepare_trainer"
        return None

    def scalers(self) -> dict[str, Any]:
        return {"scaler": scaler} if (scaler := getattr(self.optimizer, "scaler", None)) else {}

    def walk(self, context: graph.Context) -> Nodes:
        return roots.walk(self._trainer, self._trainer._named_state, context)

    def replicas(self) -> replicas.Replicas:
        only_buffers = not layouts.is_replicated(self.manifest.layout)
        return replicas.of(self.modules(), self.optimizers(), only_buffers=only_buffers)

    def reload(self, start: Start) -> None:
        self._trainer._load_again(str(start.folder))

    def device(self) -> Any:
        return self._trainer.args.device

    def max_steps(self) -> int:
        return self._trainer.state.max_steps

    def size(self) -> int:
        return load_checks.checkpoint_bytes(self.model, self.optimizer)

    def probe(self) -> StepProbe:
        return StepProbe([self.model], [self.optimizer], mixed_precision=self._mixed_precision)

    def admit(self, saved: StoredCheckpoint) -> None:
        fingerprint.refuse_another_job(saved.contents, self.manifest, saved.uri)
        if not saved.contents.finished:
            progress.refuse_other_data(saved.contents, self.manifest, saved.uri)
