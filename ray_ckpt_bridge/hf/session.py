"""One `train()` call: the Trainer's events, turned into the engine's calls."""

import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ..cluster.disks import universal
from ..cluster.run import Run
from ..core import layouts
from ..core.log import logger
from ..core.manifest import Manifest
from ..engine import origins
from ..engine.engine import Engine, Options, Start
from ..state import hyperparameters, models
from ..state.gradient_order import Buckets
from . import checks, readers, transformers_api
from .data.order import DataOrder
from .data.resize import Resize
from .evaluation import Evaluation
from .extra_state import loadable
from .extra_state.keeper import Keeper
from .resume import callback_state, fingerprint, plain_folder, progress
from .schedule import Schedule, is_between_epochs, is_over
from .state import TrainingState


class NothingToTrain(Exception):
    """Leaves the Trainer's loop before its first step. The loop has no other way out that takes none."""


class Session(TrainerCallback):
    """What the callback does by itself. The Trainer has written a step before it hears of the save."""

    _trainer: Any = None  # if it is prepared

    def __init__(self, run: Run, args: Any, model: Any, dataset: Any, options: Any, trainer: Any = None) -> None:
        """`options` is the callback."""
        checks.refuse_bad_versions()
        checks.refuse_a_late_writer(args)
        self.prepared = trainer is not None
        self.state = TrainingState(run, args, model, dataset, trainer=type(trainer) if self.prepared else None)
        self.schedule = Schedule(prepared=self.prepared)
        chosen = Options(*(getattr(options, name) for name in Options._fields))
        self.engine = Engine(
            run,
            Path(args.output_dir).absolute(),
            self.state,
            chosen if trainer else chosen._replace(background=False, on_divergence=None),
            keep=max(args.save_total_limit or 0, 0) or (1 if self.prepared else None),
            model_path=models.loaded_from(model),
        )

    def follow(self, model: Any, optimizer: Any, scheduler: Any) -> None:
        """The Trainer makes these, and replaces them, before its first step."""
        self.state.model, self.state.optimizer, self.state.scheduler = model, optimizer, scheduler

    def find_what_was_loaded(self, step: int, folder: str | None) -> Manifest | None:
        """What is known of the checkpoint that the Trainer has loaded by itself, from `folder` if we saw that."""
        engine = self.engine

        def find() -> list[Any] | None:
            own = (each for each in engine.run.store(engine.group).newest_first() if each.usable and not each.plain)
            parent = None if folder else next((f for f in own if (f.stage, f.step) == (engine.run.stage, step)), None)
            if not (found := parent or origins.restored(step, folder)):
                return None
            notes = {key: each for key, each in found.contents.state.items() if key != "ranks"}
            return [parent and parent.name, found.contents.arguments, notes]

        if not (answer := engine.group.decide("find the checkpoint that was loaded", find)):
            return None
        saved = Manifest(step, arguments=answer[1], state=answer[2])
        if answer[0]:
            engine.follows(answer[0], saved)
        return saved

    def apply_new_settings(self, saved: Manifest) -> None:
        """Once the optimizer is loaded."""
        ours = self.state
        if self.prepared and hyperparameters.KEY in saved.state:
            self.engine.settings.apply_changes(saved.state[hyperparameters.KEY])
        else:
            loaded = hyperparameters.as_built(ours.optimizers(), ours.schedulers())
            self.engine.settings.apply_changes(*fingerprint.settings_by_arguments(saved, ours.job, loaded))

    def check_settings(self, args: Any, state: Any, model: Any, optimizer: Any, *, keeps_rows: bool = False) -> None:
        def check() -> None:
            retention, leaders = self.engine.run.host.retention, self.engine.disk.leaders
            if not self.prepared:
                checks.check_callback_alone(args, state, model, leaders)
            checks.check_settings(args, state, retention, len(leaders))
            self.state.best.check_settings(state, retention)

        self.engine.group.decide("check the settings", check)
        if (run := self.engine.run).host.is_elastic:
            self.engine.group.decide(
                "check that the job can be resized",
                lambda: checks.check_elastic(
                    args, model, optimizer, run.host, prepared=self.prepared, keeps_rows=keeps_rows
                ),
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.schedule.step_ended(args, state, control, wanted=self.engine.due())

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.schedule.epoch_ended(args, state, control)
        self.bring_the_best(args, state, control)
        self.engine.working_until = time.monotonic()

    def bring_the_best(self, args: Any, state: Any, control: Any) -> None:
        """Once the last step is saved. The Trainer then loads its best checkpoint from each rank's own disk."""
        if not self.prepared and args.load_best_model_at_end and is_over(state, control) and not control.should_save:
            self.state.best.fetch(self.engine)
            self.state.best.point_to(state)

    def store(self, folder: str, state: Any, control: Any, optimizer: Any) -> None:
        """Store this step's files under `folder` within a new checkpoint."""
        loadable.require(self.engine, state.global_step, self._trainer)
        ours = self.state
        ours.folder, ours.trainer_state, ours.control, ours.optimizer = folder, state, control, optimizer
        ours.best.follow(state)
        self.engine.store(state.global_step, last=is_over(state, control))

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self.state.evaluation_is_due:
            self.schedule.saved(state, control)


class _First(TrainerCallback):
    """Goes before the user's callbacks."""

    def __init__(self, session: "PreparedSession") -> None:
        self._session = weakref.ref(session)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if session := self._session():
            session.before_the_callbacks(state)


class PreparedSession(Session):
    """Adds the resume, and a say in how each step is written. It is the last of the Trainer's callbacks."""

    def __init__(self, run: Run, trainer: Any, options: Any, named: Mapping[str, Any]) -> None:
        super().__init__(run, trainer.args, trainer.model, trainer.train_dataset, options, trainer)
        self._trainer = trainer
        self.start: Start | None = None
        self.loaded: Manifest | None = None  # also of a folder that `restore` returned
        self.is_between_steps = self._may_stage = False  # the first is true while the Trainer logs, evaluates and saves
        self.resize = Resize(trainer, run, self.state.job)
        self.data = DataOrder(trainer, self.engine, self.resize)
        self.first, self.evaluation = _First(self), Evaluation(trainer, self.engine, self.state)
        self._buckets: Buckets | None = None
        self.extra = Keeper(trainer, named, self.engine.group, is_elastic=run.host.is_elastic)
        self.state.rank_notes = lambda: {**self.data.notes(), **self.extra.notes()}
        self.state.shared_notes = lambda: {
            "passes": self.data.passes,
            "patience": callback_state.patience_counters(trainer.callback_handler.callbacks),
            "gradient_order": self._buckets.order if self._buckets else [],
            layouts.EXTRA_STATE: self.extra.has_files,
            **self.resize.notes(),
        }

    def resume(self, given: Any) -> str | bool | None:
        """Choose, verify and download. Returns the Trainer's `resume_from_checkpoint`."""
        engine, best = self.engine, self.state.best
        is_local = given is True or (bool(given) and plain_folder.is_one(given, engine.group))
        start = self.start = engine.resume(None if is_local else given)
        folder: str | bool | None = None
        if start:
            folder = str(start.folder)
            best.take_from(start)
            if engine.group.rank == 0 and given and given is not True and not start.source:
                logger.info("The run's own checkpoint takes the place of resume_from_checkpoint.")
        elif is_local:
            folder = given is True or plain_folder.open_it(given, engine.group, best)
        elif engine.group.rank == 0:
            logger.info(
                f"Starting from step 0: {engine.run.store(None).uri} has no checkpoint for this train() call yet."
            )
        if self._trainer.args.load_best_model_at_end:
            best.fetch(engine)
        self.data.resume_from(folder, start)
        if start or not folder:
            self.resize.resume_from(start)
        return folder

    def note_the_optimizer(self) -> None:
        """Before it is loaded, and before a callback can change it."""
        trainer = self._trainer
        self.follow(trainer.model, trainer.optimizer, trainer.lr_scheduler)
        self.engine.settings.before_loading()

    def before_the_callbacks(self, state: Any) -> None:
        """Their `on_train_begin` may read the optimizer's settings, or change them."""
        self.note_the_optimizer()
        if self.start:
            self.loaded = self.start.manifest
        elif state.global_step:
            self.loaded = self.find_what_was_loaded(state.global_step, self.data.folder)
        if self.loaded:
            self.apply_new_settings(self.loaded)

    def load_zero(self, *args: Any, **kwargs: Any) -> None:
        self.note_the_optimizer()
        universal.load(self.engine.group, self.engine.disk, *args, **kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        group, saved = self.engine.group, self.start.manifest if self.start else None
        notes = saved.state if saved else {}
        self.check_settings(args, state, self._trainer.model, kwargs["optimizer"], keeps_rows=self.resize.can_deal)
        self.state.best.point_to(state)
        self.extra.set_up(Path(self.data.folder) if state.global_step else None, self.start)
        if resumed := state.global_step > 0:
            callback_state.restore_patience(self._trainer.callback_handler.callbacks, notes.get("patience", []))
            if (is_between_epochs(state) or is_over(state, control)) and self.evaluation.finish(self.start):
                raise NothingToTrain
            if group.decide("check the progress", lambda: self._has_ended(args, state, kwargs["train_dataloader"])):
                raise NothingToTrain
            checks.check_optimizer(
                group, kwargs["optimizer"], self.start.notes if self.start else None, self.data.folder
            )
            self.extra.go_on()
            if self.start:
                self.engine.check_the_next_steps(self.start, fingerprint.obstacle(self.start.manifest, self.state.job))
        self.engine.weights.before_training(self.loaded or resumed)
        self._buckets = Buckets(
            self._trainer.model_wrapped, notes.get("gradient_order"), resumed=resumed, rank=group.rank
        )

    def _has_ended(self, args: Any, state: Any, loader: Any) -> bool:
        saved = self.start.manifest if self.start else None
        if not (saved and progress.has_ended(saved, args, state)):
            if not (self.start and self.start.manifest.arguments):
                progress.check_epoch(args, state, loader)
            else:
                progress.refuse_other_data(self.start.manifest, self.state.job, self.start.checkpoint.uri)
                if not self.resize.keeps_the_place:
                    progress.refuse_another_batch(self.start.manifest, self.state.job, self.start.checkpoint.uri)
            if state.global_step < state.max_steps:
                if saved:
                    fingerprint.warn_of_changes(saved, self.state.job, keeps_the_place=self.resize.keeps_the_place)
                return False
        logger.info(
            f"Training had ended at step {state.global_step}, so no step is taken. To train on, raise max_steps or "
            "num_train_epochs; to start over, use a new run name."
        )
        return True

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.extra.epoch_began()
        if self.evaluation.finish(self.start):
            raise NothingToTrain
        self.data.epoch_began(kwargs["train_dataloader"], after_an_evaluation=self.evaluation.has_drawn)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.evaluation.batch_ended()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.data.step_began()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._buckets:
            self._buckets.stop_watching()
        super().on_step_end(args, state, control)
        self.data.step_ended(control)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.data.batch_trained()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.data.epoch_ended(control)
        super().on_epoch_end(args, state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Early stopping may just have ended the run. If an epoch's evaluation is still to come, its save marks that.
        if control.should_training_stop and state.global_step < state.max_steps:
            self.schedule.mark_the_end(args, state, control)

    def store(self, folder: str, state: Any, control: Any, optimizer: Any) -> None:
        with self._staging(place := self.engine.disk.folder(state.global_step)):
            self.extra.save(place, self.engine.stager.staged.weights)
        super().store(folder, state, control, optimizer)

    def _staging(self, folder: Path) -> AbstractContextManager[None]:
        if not self._may_stage:
            return nullcontext()
        return self.engine.staging(folder, readers.is_large, readers.obstacle(self._trainer))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Around the Trainer's own save."""
        state, self.state.optimizer = self._trainer.state, self._trainer.optimizer
        # No on_save follows a save that other code asks for, and the last is waited for.
        control = self._trainer.control
        self._may_stage = self.is_between_steps and control.should_save and not is_over(state, control)
        with self.engine.writing(state.global_step) as folder:
            with transformers_api.writing_in_place(folder, self.engine.group.rank), self._staging(folder):
                yield
            self.data.save(folder)
            self.evaluation.save(folder)
        self.state.best.follow(state)
        self.state.best.point_to(state)
