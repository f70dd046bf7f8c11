"""A preemption notice during an evaluation. The step is saved as it was before that, and a resume evaluates first."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..cluster.hosts.host import Host
from ..core.manifest import Manifest
from ..engine.engine import Engine
from ..engine.parts import Start
from ..state import generators
from ..state.random_state import RandomState
from . import transformers_api
from .job import EVALUATION_IS_DUE, TrainerJob
from .schedule import is_over

KEY = "ray_ckpt_bridge_evaluation"  # in each rank's random-state file, where the Trainer ignores it


class Evaluation:
    def __init__(self, trainer: Any, host: Host, engine: Engine, job: TrainerJob) -> None:
        self._trainer, self._host, self._engine, self._job = trainer, host, engine, job
        self.ignore_keys: list[str] | None = None
        self._before: RandomState | None = None  # while one runs
        self._started: list[str | None] = []  # the loaders that had their persistent workers by then
        self._after: RandomState | None = None  # the one that a resume has run

    def _data(self) -> dict[str, Any]:
        """The objects whose generators an evaluation may draw from."""
        return {"dataset": self._trainer.train_dataset, "collator": self._trainer.data_collator}

    # The save.

    @contextmanager
    def running(self) -> Iterator[None]:
        if transformers_api.EVALUATES_APART and not self._trainer.args.save_only_model:
            self._before, self._started = (
                RandomState.capture(**self._data()),
                transformers_api.persistent_evaluations(self._trainer),
            )
            self._engine.evaluation_begins()
        try:
            yield
        finally:
            self._before = None

    def batch_ended(self) -> None:
        if not (self._before and self._engine.is_due_in_the_evaluation()):
            return
        trainer, now = self._trainer, RandomState.capture(**self._data())
        control = copy.copy(trainer.control)
        self._before.restore(**self._data())
        self._job.evaluation_is_due = True
        trainer._save_checkpoint(trainer.model_wrapped, None)
        trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        self._job.evaluation_is_due = False
        vars(trainer.control).update(vars(control))
        now.restore(**self._data())

    def save(self, folder: Path) -> None:
        if self._before:
            record = generators.to_json({"draws": self._before.host, "started": self._started})
            transformers_api.add_to_random_state(
                folder / transformers_api.random_state_name(self._trainer.args), {KEY: record}
            )

    # The resume.

    def catch_up(self, start: Start | None) -> bool:
        """Run the evaluation that the checkpoint is still due, once. Says whether it has ended the training."""
        trainer, job = self._trainer, self._job
        if self._after or not (start and start.manifest.state.get(EVALUATION_IS_DUE)) or trainer.eval_dataset is None:
            return False
        trainer._load_rng_state(str(start.folder))
        if file := transformers_api.saved_random_state(start.folder, self._host.rank):
            record = json.loads(transformers_api.read_random_state(file)[KEY])
            RandomState(record["draws"], {}).restore(**self._data())
            transformers_api.keep_from_drawing_seeds(trainer, record["started"])
        trainer._determine_best_metric(trainer._evaluate(None, self.ignore_keys), None)
        self._after, trainer.control.should_save = RandomState.capture(**self._data()), False

        job.trainer_state, job.control = trainer.state, trainer.control
        job.best.follow(trainer.state)
        is_ranked = self._host.retention.key or trainer.args.metric_for_best_model
        if (is_ranked or is_over(trainer.state, trainer.control)) and start.manifest.state[EVALUATION_IS_DUE] is True:
            self._engine.store_again(start, lambda now: _scored(start.manifest, now))
        job.best.point_to(trainer.state)
        return trainer.control.should_training_stop

    @property
    def has_drawn(self) -> bool:
        return self._after is not None

    def put_back_generators(self) -> None:
        """Whenever the checkpoint's are loaded, which are of before the evaluation."""
        if self._after:
            self._after.restore(**self._data())


def _scored(saved: Manifest, now: Manifest) -> Manifest:
    """The same files, with what the evaluation has found. A resume from them evaluates again."""
    fields = ("metrics", "metric_steps", "best_step", "best_name", "best_metric", "finished")
    notes = {key: now.state.get(key) for key in ("best_run", "best_folder")} | {EVALUATION_IS_DUE: "scored"}
    return replace(saved, **{name: getattr(now, name) for name in fields}, state={**saved.state, **notes})
