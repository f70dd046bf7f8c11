"""`RayTrainReportCallback` and `prepare_trainer`, as in `ray.train.lightning`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..cluster import ending
from ..cluster.hosts.local import LocalHost
from ..cluster.run import Run, current_run
from ..core import layouts
from ..core.errors import ArgumentTypeError, ConfigurationError
from ..core.units import Duration
from ..engine.options import Options, Staged
from ..state import objects
from ..store.transfer.retry import DEFAULT_TIMEOUT
from . import trackers
from .lightning_api import pl
from .session import Every, Session

_local_runs: dict[Path, Run] = {}  # the latest in each folder


class RayTrainReportCallback(pl.Callback):
    """Stores whole checkpoints where Ray's `RunConfig` says, and makes `fit()` resume from the newest.

    The first three arguments are Ray's. It saves every `checkpoint_frequency` epochs, every `every_n_train_steps`
    optimizer steps, on a preemption notice, and at the end. The other options are those of the Transformers callback.
    """

    CHECKPOINT_NAME = layouts.LIGHTNING_FILE

    def __init__(
        self,
        checkpoint_upload_mode: Any = None,
        validation: Any = False,
        checkpoint_frequency: int = 1,
        *,
        every_n_train_steps: int | None = None,
        background: bool = True,
        save_every: Duration | None = None,
        timeout: Duration = DEFAULT_TIMEOUT,
        on_divergence: str = "warn",
        staged: Staged = True,
        keep_every: int | None = None,
        snapshot_every: Duration | None = "auto",
    ) -> None:
        options = Options.parse(background, save_every, timeout, on_divergence, staged, keep_every, snapshot_every)
        mode = "ASYNC" if checkpoint_upload_mode is None else getattr(checkpoint_upload_mode, "name", None)
        if mode not in ("SYNC", "ASYNC"):
            raise ConfigurationError(
                f"checkpoint_upload_mode={checkpoint_upload_mode!r:.100} would store nothing. Leave it out, or pass "
                "CheckpointUploadMode.SYNC to wait for each upload."
            )
        steps = None if every_n_train_steps is None else _count(every_n_train_steps, "every_n_train_steps")
        self._every = Every(_count(checkpoint_frequency, "checkpoint_frequency"), steps)
        self._options = replace(options, background=background and mode == "ASYNC")
        self._validation = validation
        self._named: Mapping[str, Any] = {}
        self._session: Session | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or trainer.fast_dev_run:
            return
        run = current_run() or _local_run(trainer.default_root_dir)
        if len([each for each in trainer.callbacks if isinstance(each, RayTrainReportCallback) or _is_rays(each)]) > 1:
            raise ConfigurationError("The Trainer has two RayTrainReportCallbacks. Keep only ray_ckpt_bridge's.")
        self._session = Session(run, trainer, self._named, self._options, self._every)
        run.host.validation = self._validation
        self._session.resume()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._session:
            self._session.begin_batch(batch)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._session:
            self._session.see_loss(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)

    def on_validation_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if self._session:
            self._session.end_validation_batch()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(exception)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        session, self._session = self._session, None
        if session:
            session.end(error)


def prepare_trainer(trainer: Any, *, state: Mapping[str, Any] | None = None) -> Any:
    """Check the Trainer as Ray does, and give it this package's callback, in place of Ray's if it has that.

    `state` names objects that Lightning does not save: generators, tensors, dicts, lists, and anything with
    `state_dict` and `load_state_dict`. Each rank keeps its own.
    """
    import ray.train.lightning

    ending.watch()
    if not isinstance(trainer, pl.Trainer):
        raise ConfigurationError(
            f"A {type(trainer).__module__}.{type(trainer).__name__} is not a {pl.__name__}.Trainer, which Ray's "
            "strategies are made for here. For Transformers, import prepare_trainer from ray_ckpt_bridge."
        )
    named = objects.checked({} if state is None else state)
    objects.refuse_what_deepspeed_trains(objects.within(named), "Leave it out of state: Lightning saves its own.")
    ray.train.lightning.prepare_trainer(trainer)

    ours = next((each for each in trainer.callbacks if isinstance(each, RayTrainReportCallback)), None)
    if ours is None:
        rays = next((each for each in trainer.callbacks if _is_rays(each)), None)
        if rays and type(rays) is not ray.train.lightning.RayTrainReportCallback:
            raise ConfigurationError(f"{type(rays).__name__} is made from Ray's callback. Make it from ours.")
        ours = RayTrainReportCallback(
            None, getattr(rays, "validation", False), getattr(rays, "checkpoint_frequency", 1)
        )
        trainer.callbacks = [ours, *(each for each in trainer.callbacks if each is not rays)]
    trackers.prepare(trainer)
    ours._named = ours._named if state is None else named
    return trainer


def _local_run(root: str) -> Run:
    """Outside Ray Train. As there, each `fit()` of the script is a stage of the run."""
    if "://" in root:
        raise ConfigurationError("Outside Ray Train, checkpoints stay in default_root_dir. Make that a local folder.")
    folder = Path(root, "ray-ckpt", "local").absolute()
    run = Run(LocalHost(folder))
    run.stage = _local_runs[folder].stage if folder in _local_runs else 0
    _local_runs[folder] = run
    return run


def _is_rays(callback: Any) -> bool:
    return any(kind.__module__.startswith("ray.train.lightning") for kind in type(callback).__mro__)


def _count(value: Any, name: str) -> int:
    is_whole = isinstance(value, int) and not isinstance(value, bool)
    if not is_whole or value < 1:
        kind = ConfigurationError if is_whole else ArgumentTypeError
        raise kind(f"{name}={value!r:.100} is not understood: it must be a positive integer. Pass one, such as 1.")
    return value
