"""One `train()` call of a prepared Trainer. It adds the resume, and controls how each step is written."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ..cluster.run import Run
from ..core.log import logger
from ..core.manifest import Manifest
from ..engine import overridden
from ..engine.options import Options
from ..engine.parts import Save, Start
from ..state.gradient_order import Buckets
from . import checks, readers, transformers_api
from .data.order import DataOrder
from .data.resize import Resize
from .evaluation import Evaluation
from .extra_state.part import ExtraState
from .resume import fingerprint, plain_folder, progress
from .resume.callback_state import Patience
from .schedule import is_between_epochs, is_over
from .session import Session


class NothingToTrain(Exception):
    """Leaves the Trainer's loop before its first step. The loop has no other way out that takes none."""


class _First(TrainerCallback):
    """Goes before the user's callbacks."""

    def __init__(self, session: "PreparedSession") -> None:
        self._session = weakref.ref(session)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if session := self._session():
            session.before_the_callbacks(state)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (session := self._session()) and session.extra.has_epoch_hooks():
            session.data.epoch_begins()


class PreparedSession(Session):
    """It is the last of the Trainer's callbacks."""

    def __init__(self, run: Run, trainer: Any, options: Options) -> None:
        super().__init__(run, trainer.args, trainer.model, trainer.train_dataset, options.timeout, trainer)
        self.start: Start | None = None
        self._loaded: Manifest | None = None  # also of a folder that `restore` returned
        self.is_between_steps = False  # true while the Trainer logs, evaluates and saves
        self.resize = Resize(trainer, run, self.job.manifest)
        self.data = DataOrder(trainer, run, self._group, self.resize)
        self.extra = ExtraState(trainer, self.job, self._group, is_elastic=run.host.is_elastic)
        self._has_work_of_its_own = False  # whether the Trainer's schedule saves or evaluates after this step
        self._patience = Patience(trainer)
        self.start_engine(trainer.args, options, self.data, self.resize, self._patience, self.extra)
        self.first, self.evaluation = _First(self), Evaluation(trainer, run.host, self.engine, self.job)

    # The resume.

    def resume(self, given: Any) -> str | bool | None:
        """Choose, verify and download. Returns the Trainer's `resume_from_checkpoint`."""
        group, best = self._group, self.job.best
        is_local = given is True or (bool(given) and plain_folder.is_one(given, group))
        start = self.start = self.engine.resume(None if is_local else given)
        folder: str | bool | None = None
        if start:
            folder = str(start.folder)
            best.take_from(start)
            overridden.announce(self._run, start, given, "resume_from_checkpoint")
        elif is_local:
            folder = given is True or plain_folder.open_it(given, group, best)
        elif group.rank == 0:
            logger.info(f"Starting from step 0: {self._run.uri} has no checkpoint for this train() call yet.")
        if self._trainer.args.load_best_model_at_end:
            best.fetch(self.engine)
        self.data.resume_from(folder, start)
        if folder and self.data.folder:
            self.extra.open(Path(self.data.folder), start)
        if start or not folder:
            self.resize.resume_from(start)
        return folder

    def note_the_optimizer(self) -> None:
        """Before it is loaded, and before a callback can change it."""
        trainer = self._trainer
        self.follow(trainer.model, trainer.optimizer, trainer.lr_scheduler)
        self.engine.before_loading()

    def load_zero(self, *args: Any, **kwargs: Any) -> None:
        self.note_the_optimizer()
        self.extra.restore_structure()
        with self.extra.loading_weights():
            self.engine.load_zero(*args, **kwargs)

    def before_the_callbacks(self, state: Any) -> None:
        """Their `on_train_begin` may read the optimizer's settings, or change them."""
        self.note_the_optimizer()
        self.extra.load(self.start)
        if self.start:
            self._loaded = self.start.manifest
            if self._loaded.resumable:
                self.engine.check_loaded(self.start)
        elif state.global_step:
            self._loaded = self.engine.find_loaded(state.global_step, self.data.folder)
        if self._loaded:
            self.apply_new_settings(self._loaded)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        group, start, resumed = self._group, self.start, state.global_step > 0
        self.check_settings(args, state, self._trainer.model, keeps_rows=self.resize.can_keep_rows)
        self.job.best.point_to(state)
        self.extra.set_up_from(Path(self.data.folder) if resumed else None, start)
        if resumed:
            if start:
                self.engine.check_loaded(start, self.extra)
                self._patience.load(start)
            if (is_between_epochs(state) or is_over(state, control)) and self.evaluation.catch_up(start):
                raise NothingToTrain
            if group.decide("check the progress", lambda: self._has_ended(args, state, kwargs["train_dataloader"])):
                raise NothingToTrain
            checks.check_optimizer(group, kwargs["optimizer"], start.notes if start else None, self.data.folder)
            self.extra.end_the_saved_epoch()
            if start:
                self.engine.check_next_steps(start, fingerprint.obstacle(start.manifest, self.job.manifest))
        self.engine.before_training(self._loaded or resumed)
        if args.save_strategy != "no":
            self.engine.expect_saves()
        order = start.manifest.state.get("gradient_order") if start else None
        self.job.buckets = Buckets(self._trainer.model_wrapped, order, resumed=resumed, rank=group.rank)

    def _has_ended(self, args: Any, state: Any, loader: Any) -> bool:
        """On rank 0. If the run goes on, this also refuses or warns of what has changed since its save."""
        start, now, keeps_the_place = self.start, self.job.manifest, self.resize.keeps_the_place
        if not (start and progress.has_ended(start.manifest, args, state)):
            if not (start and start.manifest.arguments):
                progress.check_epoch(args, state, loader)
            else:
                progress.refuse_other_data(start.manifest, now, start.checkpoint.uri)
                if not keeps_the_place:
                    progress.refuse_another_batch(start.manifest, now, start.checkpoint.uri)
            if state.global_step < state.max_steps:
                if start:
                    fingerprint.warn_of_changes(start.manifest, now, keeps_the_place=keeps_the_place)
                return False
        logger.info(
            f"Training had ended at step {state.global_step}, so no step is taken. To train on, raise max_steps or "
            "num_train_epochs; to start over, use a new run name."
        )
        return True

    # Training.

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.extra.epoch_began()
        self.data.callbacks_began()
        if self.evaluation.catch_up(self.start):
            raise NothingToTrain
        self.data.epoch_began(kwargs["train_dataloader"], after_an_evaluation=self.evaluation.has_drawn)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.evaluation.batch_ended()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_step_begin(args, state, control)
        self.data.step_began()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.job.buckets:
            self.job.buckets.stop_watching()
        self._has_work_of_its_own = control.should_save or control.should_evaluate
        super().on_step_end(args, state, control)
        self.data.step_ended(control)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.data.batch_trained()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.data.epoch_ended(control)
        self._has_work_of_its_own = True
        super().on_epoch_end(args, state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Early stopping may just have ended the run. If an epoch's evaluation is still to come, its save marks that.
        if control.should_training_stop and state.global_step < state.max_steps:
            self.schedule.mark_the_end(args, state, control)

    # The save.

    def snapshot(self, save_checkpoint: Callable[[], None], *, before_a_save: bool = False) -> None:
        """If one is due. A resume from it must miss no evaluation, and none of the Trainer's own saves."""
        trainer, job, state = self._trainer, self.job, self._trainer.state
        is_unfinished = self.extra.is_in_epoch and is_between_epochs(state)
        if is_over(state, trainer.control) or is_unfinished or (before_a_save and self._has_work_of_its_own):
            return

        def write(save: Save) -> None:
            job.trainer_state, job.control, job.optimizer = state, trainer.control, trainer.optimizer
            with transformers_api.saving_unseen(trainer, save.folder.parent), save.staging_files(readers.is_large):
                save_checkpoint()

        def obstacle(is_asked: bool, is_forced: bool) -> str | None:
            if transformers_api.save_strategy(trainer.args) == "epoch" and not self.data.goes_on_within_an_epoch:
                return "this job's data resumes exactly only between epochs"
            return readers.snapshot_obstacle(trainer, is_asked, is_forced)

        self.engine.snapshot(state.global_step, write, obstacle)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Around the Trainer's own save."""
        state, control, self.job.optimizer = self._trainer.state, self._trainer.control, self._trainer.optimizer
        # No on_save follows a save that other code asks for, and the last is waited for.
        may_stage = self.is_between_steps and control.should_save and not is_over(state, control)
        with self.engine.writing(state.global_step, may_stage=may_stage) as save:
            with transformers_api.writing_in_place(save.folder, self._group.rank), save.staging_files(readers.is_large):
                yield
            self.evaluation.save(save.folder)
        self.job.best.follow(state)
        self.job.best.point_to(state)
