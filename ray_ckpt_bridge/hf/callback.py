"""The callback that replaces Ray's."""

import time
from typing import Any

from transformers import TrainerCallback

from ..cluster.run import current_run, warn_outside_ray
from ..core import names
from ..core.errors import ConfigurationError
from ..core.log import logger
from ..core.units import Duration, seconds
from ..state import load_checks
from ..store.transfer.retry import DEFAULT_TIMEOUT
from . import exactness, transformers_api
from .best import Best
from .session import Session


class RayTrainReportCallback(TrainerCallback):
    """Stores each of the Trainer's checkpoints whole, from all nodes, and reports it to Ray.

    By itself it commits and reports inside `on_save`. Under `prepare_trainer` it uploads while training goes
    on, unless `background` is false. `save_every` adds saves by the clock, such as "15min". `timeout` is how
    long a storage fault is retried, and a rank waited for.
    """

    CHECKPOINT_NAME = names.DEFAULT_FOLDER

    # On the class, for subclasses that do not call `__init__`.
    background = True
    save_every: float | None = None
    timeout = DEFAULT_TIMEOUT
    _session: Session | None = None

    def __init__(
        self, *, background: bool = True, save_every: Duration | None = None, timeout: Duration = DEFAULT_TIMEOUT
    ) -> None:
        if not isinstance(background, bool):
            raise ConfigurationError(f"background={background!r:.100} is not understood. Pass True or False.")
        self.background = background
        # A bare number could be meant as steps, seconds or minutes.
        self.save_every = None if save_every is None else seconds(save_every, "save_every", bare_number=False)
        self.timeout = seconds(timeout, "timeout")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not (self._session and self._session.prepared) and (session := self._begin(args, state, kwargs)):
            session.disk.note_leftovers()
            session.group.agree("begin to train", None, lambda _: _follow_the_recipe(session, state, kwargs["model"]))
            if 0 < state.global_step < state.max_steps:
                load_checks.check_optimizer(session.group.agree, kwargs["optimizer"], None, f"step {state.global_step}")
                if session.group.rank == 0:
                    exactness.warn_of_a_lost_shuffle(kwargs.get("train_dataloader"), state)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if session := self._alone:
            session.step_ended(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if session := self._alone:
            session.epoch_ended(args, state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if session := self._alone:
            session.working_until = time.monotonic()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        session = self._session or self._begin(args, state, kwargs)
        if session is None:
            return
        if not session.prepared:
            session.written(state)
            session.schedule.saved(state, control)
        session.save(self._folder_name(), state, control, kwargs.get("optimizer"))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if session := self._alone:
            self._session = None
            session.close()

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
        session.check_settings(args, state)
        step = transformers_api.step_in(state.best_model_checkpoint) or getattr(state, "best_global_step", None)
        session.best = Best(step) if step else None
        return session


def _follow_the_recipe(session: Session, state: Any, model: Any) -> None:
    """With no prepared Trainer, the user's own code resumes. See from what, and say so if it did not."""
    if state.global_step and session.template.layout == "ddp" and transformers_api.converts_on_save(model):
        logger.warning(
            f"{type(model).__name__} converts its weights on save, and the Trainer's resume leaves those unrestored. "
            "Call ray_ckpt_bridge.prepare_trainer(trainer), unless the model itself was loaded from the checkpoint."
        )
    store = session.run.store(session.group)
    for found in store.newest_first():
        if not found.usable or found.contents.stage != session.run.stage:
            continue
        if state.global_step == 0:
            logger.warning(
                f"Training starts at step 0, though {store.uri} has a checkpoint of step {found.step}. To resume, "
                "call ray_ckpt_bridge.prepare_trainer(trainer), or pass resume_from_checkpoint=restore()."
            )
            return
        if found.step == state.global_step:
            session.parent = found.name
            return
