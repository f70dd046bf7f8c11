"""One `train()` call as the callback sees it: its saves, from `on_save` to Ray's report."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..cluster.disk import Disk
from ..cluster.run import Run, keeping_random_state
from ..cluster.saving import Saver
from ..cluster.triggers import Pacer
from ..core import scores
from ..core.log import logger
from ..core.manifest import Manifest
from ..state.load_checks import optimizer_progress
from ..store.checkpoints import CheckpointStore
from ..store.installed import installed_versions
from . import checks, fingerprint, judging, transformers_api
from .best import Best, fetch_best
from .schedule import Schedule, is_over

MARKER = ".ray-ckpt-writing"


class Session:
    """All ranks call each method, at the same points of training."""

    def __init__(
        self, run: Run, args: Any, model: Any, dataset: Any, options: Any, *, trainer: type | None = None
    ) -> None:
        """`options` is the callback. `trainer` is the prepared Trainer's class, or None under the callback alone."""
        self.run, self.prepared = run, trainer is not None
        self.background = self.prepared and options.background and run.worker.reports_late
        self._custom = trainer is not None and transformers_api.saves_its_own_way(trainer)
        self._limit = max(args.save_total_limit or 0, 0) or (1 if self.prepared else None)
        checks.refuse_bad_versions()
        run.timeout = options.timeout
        with keeping_random_state():
            self.group = run.group()
            run.join(self.group)
            output = Path(args.output_dir).absolute()
            self.disk = Disk(self.group, output, f"{run.store(None).uri} {run.stage}")
            self.saver = Saver(run, self.group, self.disk)
        self.pacer = Pacer(run.worker, self.group, self.saver, options.save_every)
        self.schedule = Schedule(prepared=self.prepared)
        self.best: Best | None = None
        self.parent: str | None = None  # the commit that the next one follows
        self.shared_state: Callable[[], dict[str, Any]] = dict  # for the manifest, from rank 0
        self.rank_state: Callable[[], dict[str, Any]] = dict  # for the manifest, from each rank
        self.working_until = time.monotonic()
        self._urgent = False
        self._warned_of_layout = False
        with self.group.together():
            self.template = self._describe_job(args, model, dataset)

    def _describe_job(self, args: Any, model: Any, dataset: Any) -> Manifest:
        layout, retention = transformers_api.expected_layout(args), self.run.worker.retention
        template = Manifest(
            step=0,
            stage=self.run.stage,
            world_size=args.world_size,
            layout=layout,
            resumable=not getattr(args, "save_only_model", False),
        )
        if self.group.rank:
            return template
        guards_best = args.load_best_model_at_end and (retention.key, retention.mode) == checks.best_metric(args)
        return replace(
            template,
            ranking={"key": retention.key, "mode": retention.mode, "guards_best": guards_best} if retention.key else {},
            versions=installed_versions(),
            model=fingerprint.fingerprint(model, sharded=layout != "ddp" and not self.prepared),
            arguments=fingerprint.arguments(args, dataset),
            configs=fingerprint.configs(model) if layout == "fsdp-sharded" else {},
        )

    def check_settings(self, args: Any, state: Any) -> None:
        def check(_: object) -> None:
            if not self.prepared:
                checks.check_callback_alone(args, self.disk.leaders)
            checks.check_settings(args, state, self.run.worker.retention, self.group.size, prepared=self.prepared)

        self.group.agree("check the settings", None, check)

    def step_ended(self, args: Any, state: Any, control: Any) -> None:
        due = self.pacer.due()
        if due.report:
            self.saver.finish()
        self._urgent |= due.urgent
        self.schedule.step_ended(args, state, control, wanted=due.save)
        self.working_until = time.monotonic()

    def epoch_ended(self, args: Any, state: Any, control: Any) -> None:
        self.schedule.epoch_ended(args, state, control)
        self.working_until = time.monotonic()

    def written(self, state: Any) -> None:
        """The Trainer has saved this step on this rank."""
        if transformers_api.is_best_now(state):
            self.best = Best(state.global_step)

    def save(self, folder: str, state: Any, control: Any, optimizer: Any) -> None:
        """Store this step's files under `folder` within a new checkpoint."""
        step, run = state.global_step, self.run
        self.saver.make_way()
        mine = {"optimizer": optimizer_progress(optimizer), **self.rank_state()}
        ranks: list[dict[str, Any]] = []
        self.group.agree(f"store step {step}", mine, ranks.extend)
        if self.disk.leads:
            (self.disk.folder(step) / MARKER).unlink(missing_ok=True)
        name = run.worker.next_name() or run.next_name(step)
        if self.best and self.best.step == step:
            self.best = Best(step, name)
        draft = self._draft(folder, state, control, ranks) if self.group.rank == 0 else self.template

        def describe(paths: Collection[str]) -> Manifest:
            verdict = judging.judge(draft, paths, custom=self._custom)
            if verdict.layout == "unknown" and not self._warned_of_layout:
                self._warned_of_layout = True
                logger.warning("These checkpoints have an unknown layout. All files are stored, but none is required.")
            return replace(draft, layout=verdict.layout)

        keep = {step, self.best.step if self.best else step}
        self.saver.start(name, step, describe, self.working_until, self._limit, keep)
        self.parent, run.step = name, step
        if not self.background or self._urgent or is_over(state, control):
            self.saver.finish()
        self._urgent = False
        self.pacer.saved()

    def _draft(self, folder: str, state: Any, control: Any, ranks: list[dict[str, Any]]) -> Manifest:
        metrics, metric_steps = scores.merge_history(state.log_history)
        best, score = self.best, state.best_metric
        extra = {**self.shared_state(), "ranks": ranks}
        if best and (best.run or best.folder):
            extra.update(best_run=best.run, best_folder=best.folder)
        return replace(
            self.template,
            step=state.global_step,
            folder=folder,
            parent=self.parent,
            finished=is_over(state, control),
            max_steps=state.max_steps,
            best_step=best.step if best else None,
            best_name=best.name if best else None,
            best_metric=float(score) if score is not None and math.isfinite(score) else None,
            metrics=metrics,
            metric_steps=metric_steps,
            state=extra,
        )

    def fetch_best(self, source: CheckpointStore | None = None) -> Path | None:
        return (
            fetch_best(self.best, self.run, self.group, self.disk, self.template.layout, source) if self.best else None
        )

    def close(self) -> None:
        self.saver.close()
        self.run.stage += 1
