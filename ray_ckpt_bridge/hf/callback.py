"""The callback that replaces Ray's."""

from dataclasses import replace
from typing import Any

from transformers import TrainerCallback

from ..cluster.run import current_run, warn_outside_ray
from ..core import names
from ..core.errors import ConfigurationError
from ..core.units import Duration
from ..engine.options import Options, Staged
from ..store.transfer.retry import DEFAULT_TIMEOUT
from . import checks
from .session import Session


class RayTrainReportCallback(TrainerCallback):
    """Stores each of the Trainer's checkpoints whole, from all nodes, and reports it to Ray.

    By itself it commits and reports inside `on_save`. Under `prepare_trainer` it uploads while training goes
    on, unless `background` is false. `save_every` adds saves by the clock, such as "15min". `timeout` is how
    long a storage fault is retried, and a rank waited for. Under `prepare_trainer`, a resume whose first steps
    differ from their first run is a warning, or an error if `on_divergence` is "raise". There a save also pauses
    only for a copy to memory, unless `staged` is false or other code may read the files; "always" says that none does.
    `keep_every` puts a checkpoint beyond retention every so many steps. Between checkpoints a prepared Trainer keeps
    snapshots in the nodes' memory: at an interval that tunes itself, every `snapshot_every`, or never if that is None.
    """

    CHECKPOINT_NAME = names.DEFAULT_FOLDER

    # On the class, for subclasses that do not call `__init__`.
    _options = Options()
    _session: Session | None = None

    def __init__(
        self,
        *,
        background: bool = True,
        save_every: Duration | None = None,
        timeout: Duration = DEFAULT_TIMEOUT,
        on_divergence: str = "warn",
        staged: Staged = True,
        keep_every: int | None = None,
        snapshot_every: Duration | None = "auto",
    ) -> None:
        self._options = Options.parse(
            background, save_every, timeout, on_divergence, staged, keep_every, snapshot_every
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not (self._session and self._session.prepared) and (session := self._begin(args, state, kwargs)):
            session.begin_alone(args, state, kwargs["train_dataloader"])

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if session := self._alone:
            session.on_step_begin(args, state, control)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if session := self._alone:
            session.on_log(args, state, control, **kwargs)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if session := self._alone:
            session.on_step_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if session := self._alone:
            session.on_epoch_end(args, state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if session := self._alone:
            session.engine.pause_begins()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        session = self._session or self._begin(args, state, kwargs)
        if session is None:
            return
        if not session.prepared:
            checks.refuse_a_broken_save(kwargs.get("model"), args.world_size)
            session.on_save(args, state, control)
        session.store(self._folder_name(), state, control, kwargs.get("optimizer"))
        session.fetch_the_best(args, state, control)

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
        model, dataset = kwargs.get("model"), getattr(kwargs.get("train_dataloader"), "dataset", None)
        session = self._session = Session(run, args, model, dataset, self._options.timeout)
        session.start_engine(args, replace(self._options, background=False, on_divergence=None, snapshot_every=None))
        session.follow(model, kwargs.get("optimizer"), kwargs.get("lr_scheduler"))
        session.check_settings(args, state, model)
        session.job.best.take_from_trainer(state)
        return session
