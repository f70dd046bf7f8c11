"""The Trainer's best checkpoint: which it is, that retention spares it, and how every rank gets it."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..cluster.disks.disk import files_below
from ..cluster.group import Group
from ..cluster.hosts.host import Retention
from ..cluster.run import Run
from ..core import layouts, scores
from ..core.errors import ConfigurationError
from ..core.log import logger
from ..core.manifest import Manifest
from ..engine.engine import Engine
from ..engine.parts import Start
from ..engine.sources import open_source
from ..store.catalog import StoredCheckpoint
from ..store.selection import ranking
from . import transformers_api


@dataclass
class _Location:
    step: int
    name: str | None = None  # of its folder in the store, where that is known
    run: str | None = None  # the URI of another run that holds it
    folder: str | None = None  # a local folder, for one that was never stored


class Best:
    def __init__(self, run: Run, group: Group, args: Any) -> None:
        self._run, self._group, self._args = run, group, args
        self._best: _Location | None = None
        self._start: Start | None = None
        self._new_score: list[float | None] = []  # of a substitute, until the Trainer has been told
        # The Trainer's choice, in the words of Ray's `CheckpointConfig`.
        self._key = f"eval_{(args.metric_for_best_model or 'loss').removeprefix('eval_')}"
        self._mode = "max" if args.greater_is_better else "min"

    def is_kept_by(self, retention: Retention) -> bool:
        return bool(self._args.load_best_model_at_end) and (retention.key, retention.mode) == (self._key, self._mode)

    def check_settings(self, state: Any, retention: Retention) -> None:
        args = self._args
        by_steps = transformers_api.eval_strategy(args) == transformers_api.save_strategy(args) == "steps"
        unsaved = (
            by_steps and len({transformers_api.interval(args, state, n) for n in ("eval_steps", "save_steps")}) > 1
        )
        if args.load_best_model_at_end and retention.keep is not None and (unsaved or not self.is_kept_by(retention)):
            raise ConfigurationError(
                f"num_to_keep={retention.keep} could delete the checkpoint that load_best_model_at_end needs. Set "
                f"CheckpointConfig(checkpoint_score_attribute={self._key!r}, checkpoint_score_order={self._mode!r}) "
                "and make eval_steps equal save_steps, or remove num_to_keep."
            )

    def take_from(self, start: Start) -> None:
        saved, self._start = start.manifest, start
        if saved.best_step is not None:
            run = saved.state.get("best_run") or (start.source.uri if start.source else None)
            self._best = _Location(saved.best_step, saved.best_name, run, saved.state.get("best_folder"))

    def take_from_beside(self, folder: Path, state: dict[str, Any]) -> None:
        if step := _step_in(state.get("best_model_checkpoint")):
            beside = folder.with_name(f"checkpoint-{step}")  # the folders may have moved since
            self._best = _Location(
                step, folder=str(beside.absolute()) if beside.is_dir() else state["best_model_checkpoint"]
            )

    def take_from_trainer(self, state: Any) -> None:
        if step := _step_in(state.best_model_checkpoint) or getattr(state, "best_global_step", None):
            self._best = _Location(step)

    def follow(self, state: Any) -> None:
        """The Trainer has saved a step on this rank."""
        step = state.global_step
        is_best = step in (getattr(state, "best_global_step", None), _step_in(state.best_model_checkpoint))
        if is_best and not (self._best and self._best.step == step):
            self._best = _Location(step)

    def point_to(self, state: Any) -> None:
        """The Trainer forgets the best checkpoint on any node that lacks its folder."""
        if self._new_score:
            state.best_metric, state.best_model_checkpoint = self._new_score.pop(), None
            if hasattr(state, "best_global_step"):
                state.best_global_step = self._best and self._best.step
        if best := self._best:
            state.best_model_checkpoint = self._folder_of(best)

    def _folder_of(self, best: _Location) -> str:
        return best.folder or f"{self._args.output_dir}/checkpoint-{best.step}"

    def noted_in(self, draft: Manifest, name: str, state: Any) -> Manifest:
        if state.best_metric is not None and math.isfinite(state.best_metric):
            draft = replace(draft, best_metric=float(state.best_metric))
        if self._best and self._best.step == state.global_step:
            self._best = _Location(state.global_step, name)
        if not (best := self._best):
            return draft
        elsewhere = {"best_run": best.run, "best_folder": best.folder} if best.run or best.folder else {}
        return replace(draft, best_step=best.step, best_name=best.name, state={**draft.state, **elsewhere})

    def fetch(self, engine: Engine) -> None:
        """Put the best intact weights on every disk, where `point_to` says. All ranks call it."""
        run, group, best = self._run, self._group, self._best
        if best is None:
            return
        own = store = run.store(group)
        source = self._start.source if self._start else None
        if best.run:
            store = source if source and source.uri == best.run else open_source(best.run, run, group)
            store = store.owner()[0]  # training may have started from a kept copy's own folder
        damaged: list[str] = []

        def as_noted() -> list[StoredCheckpoint]:
            stage = None if best.run else run.stage
            found = [] if best.folder else ranking.locate(store, best.step, best.name, stage)
            if best.name and not found:
                uri = store.remote.uri(best.name)
                return [StoredCheckpoint(best.name, uri, "damaged", best.step, problem="it is gone")]
            return found

        if engine.fetch_weights(store, _Candidates(as_noted, damaged)):
            return
        paths = files_below(Path(self._folder_of(best)))
        if group.agree("look for the best checkpoint", best.name is None and layouts.has_weights(paths), all):
            return

        store, newest, name = own, Manifest(run.step, stage=run.stage), engine.newest_commit()
        if self._start and source and not name:
            store, newest, name = source.owner()[0], self._start.manifest, self._start.checkpoint.name
        others = partial(ranking.best_candidates, store, newest, name, self._key, self._mode)
        found = engine.fetch_weights(store, _Candidates(others, damaged))
        self._best = (
            _Location(found.contents.step, found.folder, None if store is own else store.uri) if found else None
        )

        def announce() -> list[float | None]:
            score = scores.own_score(found.contents, self._key) if found else None
            instead = (
                f"Step {found.step}, with {self._key} {score}, takes its place" if found else "None can take its place"
            )
            message = f"The best checkpoint, of step {best.step}, is damaged or lost. {instead}."
            run.events.emit("fallback", message, warning=True)
            run.forget(damaged)
            return [score]

        self._new_score = group.decide("replace the best checkpoint", announce)


class _Candidates:
    """Checkpoints that may serve as the best, in their order. They are looked up when the first is asked for."""

    def __init__(self, find: Callable[[], list[StoredCheckpoint]], damaged: list[str]) -> None:
        self._find, self._damaged = cache(find), damaged

    def next(self) -> StoredCheckpoint | None:
        return next((found for found in self._find() if found.name not in self._damaged), None)

    def reject(self, found: StoredCheckpoint, problem: str) -> None:
        self._damaged.append(found.name)
        logger.warning(f"DAMAGED checkpoint {found.uri}: {problem.rstrip('.')}. It cannot serve as the best.")


def _step_in(folder: str | None) -> int | None:
    match = re.search(r"checkpoint-(\d+)/?$", folder or "")
    return int(match[1]) if match else None
