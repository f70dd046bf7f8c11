"""One `train()` call under the callback alone: the Trainer's events, turned into the engine's calls."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ..cluster.run import Run
from ..core.log import logger
from ..core.manifest import Manifest
from ..engine.engine import Engine
from ..engine.options import Options
from ..engine.parts import Part
from ..state import hyperparameters
from . import checks, transformers_api
from .data.order import warn_of_a_lost_shuffle
from .extra_state.loadable import Loadable
from .job import SCALER, TrainerJob
from .resume import fingerprint, progress
from .schedule import Schedule, is_over


class Session(TrainerCallback):
    """The Trainer has written a step before the session hears of the save."""

    def __init__(self, run: Run, args: Any, model: Any, dataset: Any, timeout: float, trainer: Any = None) -> None:
        """`trainer` is given if it is prepared."""
        checks.refuse_bad_versions()
        self._run, self._trainer, self.prepared = run, trainer, trainer is not None
        self._group = run.begin_stage(timeout)
        self.job = TrainerJob(run, self._group, args, model, dataset, trainer=trainer)
        self.schedule = Schedule(prepared=self.prepared)

    def start_engine(self, args: Any, options: Options, *parts: Part) -> None:
        folder, last = Path(args.output_dir).absolute(), Loadable(self._group, self._trainer)
        keep = max(args.save_total_limit or 0, 0) or (1 if self.prepared else None)
        self.engine = Engine(self._run, self._group, folder, self.job, [*parts, last], options, keep=keep)

    def follow(self, model: Any, optimizer: Any, scheduler: Any) -> None:
        """The Trainer makes these, and replaces them, before its first step."""
        self.job.model, self.job.optimizer, self.job.scheduler = model, optimizer, scheduler

    def check_settings(self, args: Any, state: Any, model: Any, *, keeps_rows: bool = False) -> None:
        host, group = self._run.host, self._group

        def check() -> None:
            if not self.prepared:
                checks.check_callback_alone(args, state, model, self.engine.count_disks(), group.size)
            checks.check_settings(args, state, host.retention, group.size)
            self.job.best.check_settings(state, host.retention)
            if host.is_elastic and not keeps_rows:
                logger.warning(
                    "This job is elastic, and a resize may repeat or skip rows. Keeping them needs prepare_trainer, a "
                    "recent Transformers and a loader that docs/data.md lists."
                )

        group.decide("check the settings", check)

    def begin_alone(self, args: Any, state: Any, loader: Any) -> None:
        """The user's own code has resumed, if any has. Find out from what, and do what the Trainer leaves undone."""
        engine, group, step, saved = self.engine, self._group, state.global_step, None
        engine.note_leftovers()
        if (first := _first_save(args, state)) is not None:
            engine.refuse_starting_over(first)
        if step and (saved := engine.find_loaded(step, None)):
            self.apply_new_settings(saved)
            if (scaler := transformers_api.unsaved_scaler(self.job.optimizer)) and SCALER in saved.state:
                scaler.load_state_dict(saved.state[SCALER])
        engine.before_training(saved or step > 0)
        if step:
            group.decide("check the progress", lambda: progress.check_epoch(args, state, loader))
        if 0 < step < state.max_steps:
            checks.check_optimizer(group, self.job.optimizer, None, f"step {step}")
            if group.rank == 0:
                warn_of_a_lost_shuffle(loader, state)

    def apply_new_settings(self, saved: Manifest) -> None:
        """Once the optimizer is loaded."""
        if self.prepared and hyperparameters.KEY in saved.state:
            self.engine.apply_new_settings(saved.state[hyperparameters.KEY])
        else:
            loaded = hyperparameters.as_built([self.job.optimizer], [self.job.scheduler])
            self.engine.apply_new_settings(*fingerprint.settings_by_arguments(saved, self.job.manifest, loaded))

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run.events.history.step_begins(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in (logs := kwargs.get("logs") or {}):
            self._run.events.history.see_loss(state.global_step, logs["loss"])

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run.events.history.step_ended(state.global_step)
        self.schedule.step_ended(args, state, control, wanted=self.engine.due())

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.schedule.epoch_ended(args, state, control)
        self.fetch_the_best(args, state, control)
        self.engine.pause_begins()

    def fetch_the_best(self, args: Any, state: Any, control: Any) -> None:
        """Once the last step is saved. The Trainer then loads its best checkpoint from each rank's own disk."""
        if not self.prepared and args.load_best_model_at_end and is_over(state, control) and not control.should_save:
            self.job.best.fetch(self.engine)
            self.job.best.point_to(state)

    def store(self, folder: str, state: Any, control: Any, optimizer: Any) -> None:
        """Store this step's files under `folder` within a new checkpoint."""
        job = self.job
        job.folder, job.trainer_state, job.control, job.optimizer = folder, state, control, optimizer
        job.best.follow(state)
        self.engine.store(state.global_step, last=is_over(state, control))

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self.job.evaluation_is_due:
            self.schedule.saved(state, control)


def _first_save(args: Any, state: Any) -> int | None:
    """The latest step at which it may come."""
    strategy, every = transformers_api.save_strategy(args), transformers_api.interval(args, state, "save_steps")
    if strategy == "steps":
        return min((state.global_step // every + 1) * every, max(state.max_steps, state.global_step + 1))
    return None if strategy == "no" else max(state.max_steps, state.global_step + 1)
