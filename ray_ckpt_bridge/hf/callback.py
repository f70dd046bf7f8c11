"""The callback that replaces Ray's."""

import time
from typing import Any

from transformers import TrainerCallback

from ..cluster.run import current_run, warn_outside_ray
from ..core import names
from ..core.errors import ConfigurationError
from ..core.units import Duration
from ..engine.engine import Options
from ..store.transfer.retry import DEFAULT_TIMEOUT
from . import checks, transformers_api
from .data.order import warn_of_a_lost_shuffle
from .resume import progress
from .session import Session
from .state import SCALER


class RayTrainReportCallback(TrainerCallback):
    """Stores each of the Trainer's checkpoints whole, from all nodes, and reports it to Ray.

    By itself it commits and reports inside `on_save`. Under `prepare_trainer` it uploads while training goes
    on, unless `background` is false. `save_every` adds saves by the clock, such as "15min". `timeout` is how
    long a storage fault is retried, and a rank waited for. Under `prepare_trainer`, a resume whose first steps
    differ from their first run is a warning, or an error if `on_divergence` is "raise". There a save also pauses
    only for a copy to memory, unless `staged` is false. `keep_every` puts a checkpoint beyond retention every so many
    steps.
    """

    CHECKPOINT_NAME = names.DEFAULT_FOLDER

    # On the class, for subclasses that do not call `__init__`.
    background = True
    save_every: float | None = None
    timeout = DEFAULT_TIMEOUT
    on_divergence: str | None = "warn"
    staged = True
    keep_every: int | None = None
    _session: Session | None = None

    def __init__(
        self,
        *,
        background: bool = True,
        save_every: Duration | None = None,
        timeout: Duration = DEFAULT_TIMEOUT,
        on_divergence: str = "warn",
        staged: bool = True,
        keep_every: int | None = None,
    ) -> None:
        options = Options.checked(background, save_every, timeout, on_divergence, staged, keep_every)
        self.background, self.save_every, self.timeout, self.on_divergence, self.staged, self.keep_every = options

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not (self._session and self._session.prepared) and (session := self._begin(args, state, kwargs)):
            group = session.engine.group
            session.engine.disk.note_leftovers()
            _follow_the_recipe(session, args, state)
            if state.global_step:
                group.decide(
                    "check the progress", lambda: progress.check_epoch(args, state, kwargs["train_dataloader"])
                )
            if 0 < state.global_step < state.max_steps:
                checks.check_optimizer(group, kwargs["optimizer"], None, f"step {state.global_step}")
                if group.rank == 0:
                    warn_of_a_lost_shuffle(kwargs.get("train_dataloader"), state)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if session := self._alone:
            session.on_step_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if session := self._alone:
            session.on_epoch_end(args, state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if session := self._alone:
            session.engine.working_until = time.monotonic()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        session = self._session or self._begin(args, state, kwargs)
        if session is None:
            return
        if not session.prepared:
            checks.refuse_a_broken_save(kwargs.get("model"), args.world_size)
            session.on_save(args, state, control)
        session.store(self._folder_name(), state, control, kwargs.get("optimizer"))
        session.bring_the_best(args, state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if session := self._alone:
            self._session = None
            session.engine.close()

    @property
    def _alone(self) -> Session | None:
        """The session, unless a prepared Trainer drives it."""
        return self._session if self._session and not self._session.prepared else None

    def _folder_name(self) -> str:
        folder = str(self.CHECKPOINT_NAME).strip("/")
        if not names.is_safe_path(folder) or folder == names.MANIFEST:
            raise ConfigurationError(
                f"CHECKPOINT_NAME={self.CHECKPOINT_NAME!r} cannot name a folder. Use a plain name."
            )
        return folder

    def _begin(self, args: Any, state: Any, kwargs: dict[str, Any]) -> Session | None:
        run = current_run()
        if run is None:
            warn_outside_ray()
            return None
        self._folder_name()
        dataset = getattr(kwargs.get("train_dataloader"), "dataset", None)
        session = self._session = Session(run, args, kwargs.get("model"), dataset, self)
        session.follow(kwargs.get("model"), kwargs.get("optimizer"), kwargs.get("lr_scheduler"))
        session.check_settings(args, state, kwargs.get("model"), kwargs.get("optimizer"))
        session.state.best.take_from_trainer(state)
        return session


def _follow_the_recipe(session: Session, args: Any, state: Any) -> None:
    """With no prepared Trainer, the user's own code resumes. See from what, and do what the Trainer leaves undone."""
    engine, saved = session.engine, None
    if (step := _first_save(args, state)) is not None:
        engine.refuse_starting_over(step)
    if state.global_step and (saved := session.find_what_was_loaded(state.global_step, None)):
        session.apply_new_settings(saved)
        if (scaler := transformers_api.unsaved_scaler(session.state.optimizer)) and SCALER in saved.state:
            scaler.load_state_dict(saved.state[SCALER])
    engine.weights.before_training(saved or state.global_step > 0)


def _first_save(args: Any, state: Any) -> int | None:
    """The latest step at which it may come."""
    strategy, every = transformers_api.save_strategy(args), transformers_api.interval(args, state, "save_steps")
    if strategy == "steps":
        return min((state.global_step // every + 1) * every, max(state.max_steps, state.global_step + 1))
    return None if strategy == "no" else max(state.max_steps, state.global_step + 1)
