"""All that this package knows of Lightning's internals. tests/lightning/test_upstream.py fails when they change.

A save falls between two batches or two epochs, where no hook is called: after any validation, and after every
scheduler. A resumed loop then has nothing to catch up on, and Lightning's own rules for a restart are switched off.
"""

import inspect
import pickle
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version

from ..core import layouts
from ..core.errors import ConfigurationError, ResumeError
from ..core.mesh import Mesh
from ..state import classes, generators, round_trip
from ..upstream import dcp_api, deepspeed_api, serialization_api
from ..upstream.patching import patched

try:  # in the order in which Ray's strategies choose
    import lightning.pytorch as pl
except ModuleNotFoundError:
    try:
        import pytorch_lightning as pl
    except ModuleNotFoundError:
        raise ModuleNotFoundError("Lightning is not installed: pip install 'ray-ckpt-bridge[lightning]'") from None


def layout(trainer: Any) -> str:
    """Or an error, for a Trainer that cannot be followed."""
    strategy, kinds = trainer.strategy, pl.strategies
    if Version(pl.__version__).release < (2, 6):
        raise ConfigurationError(f"Lightning {pl.__version__} is too old to resume exactly. Install 2.6 or newer.")
    if any(_overrides(each, "on_train_epoch_start") for each, _ in finders(trainer)):
        raise ConfigurationError(
            "A learning rate or batch size finder that runs in the midst of training would run again on a resume. "
            "Let it run in on_fit_start, as Lightning's own do."
        )
    if pl.utilities.signature_utils.is_param_in_hook_signature(
        trainer.lightning_module.training_step, "dataloader_iter", explicit=True
    ):
        raise ConfigurationError("training_step(dataloader_iter) hides its place in the data. Let it take a batch.")
    if isinstance(strategy, kinds.DeepSpeedStrategy):
        if strategy.load_full_weights:
            raise ConfigurationError("DeepSpeed cannot resume with load_full_weights=True. Remove that argument.")
        return layouts.LIGHTNING_ZERO[(strategy.config.get("zero_optimization") or {}).get("stage", 0)]
    if isinstance(strategy, kinds.FSDPStrategy):
        return layouts.LIGHTNING_SHARDED if strategy._state_dict_type == "sharded" else layouts.LIGHTNING_FULL
    if isinstance(strategy, kinds.DDPStrategy | kinds.SingleDeviceStrategy):
        return layouts.LIGHTNING_DDP
    raise ConfigurationError(
        f"The files of {type(strategy).__name__} are not known. Use RayDDPStrategy, RayFSDPStrategy or "
        "RayDeepSpeedStrategy."
    )


def finders(trainer: Any) -> list[tuple[Any, str]]:
    """The callbacks that take trial steps, each with its method for that."""
    kinds = {pl.callbacks.BatchSizeFinder: "scale_batch_size", pl.callbacks.LearningRateFinder: "lr_find"}
    return [(each, method) for each in trainer.callbacks for kind, method in kinds.items() if isinstance(each, kind)]


def follow(trainer: Any, session: Any) -> ExitStack:
    """Until the result is closed, each of these calls goes to the session's method, with the original first."""
    fit = trainer.fit_loop
    return _around(
        (trainer._checkpoint_connector, "_restore_modules_and_callbacks", session.load),
        (trainer.strategy, "setup", session.wrap),
        (trainer._checkpoint_connector, "restore_training_state", session.load_optimizers),
        (trainer.strategy, "backward", session.resize.backward),
        (fit, "on_run_start", session.set_up),
        (trainer, "_run_sanity_check", session.check_sanity),
        (fit, "run", session.train),
        (fit, "on_advance_start", session.begin_epoch),
        (fit.epoch_loop, "reset", session.count_from_zero),
        (fit.epoch_loop, "on_run_start", session.begin_pass),
        (fit.epoch_loop.val_loop, "run", session.validate),
        (fit.epoch_loop, "on_advance_end", session.end_batch),
        (fit, "on_advance_end", session.end_epoch),
        (fit.epoch_loop._results, "update_metrics", session.logged.update),
    )


def follow_loaders(trainer: Any, session: Any) -> ExitStack:
    """As `follow`. These calls go on during a finder's trial steps, whose last loaders are then trained on."""
    fit = trainer.fit_loop
    return _around(
        (fit, "setup_data", session.make_loaders), (fit, "_load_combined_loader_states", session.position.loaders_made)
    )


def _around(*calls: tuple[Any, str, Callable[..., Any]]) -> ExitStack:
    undo = ExitStack()
    for owner, name, around in calls:
        undo.enter_context(patched(owner, **{name: partial(around, getattr(owner, name))}))
    return undo


# The objects.


def _is_shipped(kind: type) -> bool:
    return classes.package(kind) in classes.LIGHTNING


def _overrides(owner: Any, hook: str) -> bool:
    """Whether code other than Lightning's own defines it."""
    homes = [kind for kind in type(owner).__mro__ if hook in vars(kind)]
    return hook in vars(owner) or not _is_shipped(homes[0])


def own_attributes(value: Any) -> set[str]:
    """Those that Lightning's classes keep, but for the hyperparameters."""
    kinds = filter(_is_shipped, type(value).__mro__)
    return {
        "log",
        "log_dict",
        "trainer",
        "forward",
        *(name for kind in kinds for name in classes.assigned_by(kind)),
    } - {"_hparams"}


def users_callbacks(trainer: Any) -> dict[str, Any]:
    """Lightning's own save their state themselves."""
    found = [
        each
        for each in trainer.callbacks
        if not classes.is_framework(type(each)) and "ray_ckpt_bridge" not in classes.packages_of(type(each))
    ]
    return classes.by_name(each for each in found if not isinstance(each, pl.callbacks.ProgressBar))


def scaler(trainer: Any) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def preparing_epochs(trainer: Any) -> list[Any]:
    """Those whose `on_train_epoch_start` may set up what no checkpoint holds, in Lightning's order."""
    kinds = pl.callbacks.GradientAccumulationScheduler, pl.callbacks.StochasticWeightAveraging
    owners = [each for each in trainer.callbacks if not isinstance(each, pl.callbacks.ProgressBar)]
    return [
        each
        for each in (*owners, trainer.lightning_module)
        if isinstance(each, kinds) or _overrides(each, "on_train_epoch_start")
    ]


def prepare_the_epoch(trainer: Any) -> None:
    calls, owners = pl.trainer.call, preparing_epochs(trainer)
    with patched(trainer, callbacks=[each for each in owners if each is not trainer.lightning_module]):
        calls._call_callback_hooks(trainer, "on_train_epoch_start")
    calls._call_lightning_module_hook(trainer, "on_train_epoch_start")


def makes_loaders_by_a_hook(trainer: Any) -> bool:
    """Whether `setup_data` would now call `train_dataloader`."""
    fit = trainer.fit_loop
    return fit._data_source.is_module() and (fit._combined_loader is None or fit._should_reload_train_dl)


# The files.


class _DirectIO(pl.plugins.TorchCheckpointIO):
    """Lightning's own makes the whole file in memory first, out of the sight of staging."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        torch.save(checkpoint, path)


def _has_usual_io(trainer: Any) -> bool:
    return type(trainer.strategy.checkpoint_io) in (pl.plugins.TorchCheckpointIO, pl.plugins.AsyncCheckpointIO)


def own_way_of_saving(trainer: Any, is_forced: bool) -> str | None:
    """Code of the user's that could read the files as soon as they are saved."""
    for owner in () if is_forced else (trainer, trainer.strategy):
        if not getattr(owner.save_checkpoint, "__module__", "").startswith(pl.__name__):
            return f"{type(owner).__name__} has a save_checkpoint of its own"
    return None if _has_usual_io(trainer) else f"{type(trainer.strategy.checkpoint_io).__name__} writes the files"


def with_a_saving_hook(trainer: Any) -> str | None:
    """The first of the user's classes that has its own `on_save_checkpoint`."""
    owners = [trainer.lightning_module, *trainer.callbacks]
    hooks = ((type(each).__name__, getattr(each.on_save_checkpoint, "__module__", "")) for each in owners)
    return next((name for name, home in hooks if not home.startswith(pl.__name__)), None)


@contextmanager
def _on_each_disk(strategy: Any, path: str) -> Iterator[None]:
    """Sharding strategies would have every rank use rank 0's path."""
    broadcast = strategy.broadcast
    with patched(strategy, broadcast=lambda obj, src=0: obj if obj is path else broadcast(obj, src)):
        yield


def save(trainer: Any, file: Path, *, between_epochs: bool) -> None:
    strategy, path, counts = trainer.strategy, str(file), trainer.fit_loop.epoch_loop.batch_progress
    with _on_each_disk(strategy, path), dcp_api.planning_on_the_cpu(), ExitStack() as stack:
        if _has_usual_io(trainer):
            stack.enter_context(patched(strategy, _checkpoint_io=_DirectIO()))
        stack.enter_context(patched(strategy, save_checkpoint=_if_it_loads(strategy)))
        if between_epochs:  # or Lightning alone, under max_steps, would take the next epoch for finished
            stack.enter_context(patched(counts, current=type(counts.current)(), is_last_batch=False))
        trainer.save_checkpoint(path, weights_only=False)


def _if_it_loads(strategy: Any) -> Callable[..., None]:
    write, weights_only = strategy.save_checkpoint, is_weights_only()

    def save_checkpoint(checkpoint: dict[str, Any], *args: Any, **options: Any) -> None:
        with _allowing_its_classes(strategy) if weights_only else nullcontext():
            (round_trip.require_weights_only if weights_only else round_trip.require)(checkpoint, "Lightning's file")
        write(checkpoint, *args, **options)

    return save_checkpoint


def _allowing_its_classes(strategy: Any) -> Any:
    classes = deepspeed_api.stored_classes() if isinstance(strategy, pl.strategies.DeepSpeedStrategy) else []
    already = torch.serialization.get_safe_globals()  # the block's end would take the user's own away
    return torch.serialization.safe_globals([each for each in classes if each not in already])


def argument_of_fit(name: str) -> Any:
    """Within `fit()`. Under FSDP and DeepSpeed it passes `weights_only` to no call, and `ckpt_path` to none in time."""
    code = inspect.unwrap(pl.Trainer._run).__code__
    return next(frame for frame, _ in traceback.walk_stack(None) if frame.f_code is code).f_locals[name]


def is_weights_only() -> bool:
    return bool(argument_of_fit("weights_only"))


def mesh(trainer: Any) -> Mesh | None:
    """Under hybrid sharding, Lightning reads the weights by one mesh and the optimizers' state by another."""
    strategy = trainer.strategy
    is_even = getattr(getattr(strategy, "sharding_strategy", None), "name", "") in ("FULL_SHARD", "SHARD_GRAD_OP")
    return Mesh(trainer.world_size) if is_even and not {"device_mesh", "process_group"} & {*strategy.kwargs} else None


def load(
    trainer: Any, restore: Callable[..., None], file: Path, load_zero: Callable[..., Any], *, weights_only: bool
) -> None:
    """The file is verified, and holds whatever the module has pickled, as does the state beside it."""
    strategy, path = trainer.strategy, str(file)
    with _on_each_disk(strategy, path), dcp_api.planning_on_the_cpu(), ExitStack() as stack:
        if weights_only:
            stack.enter_context(patched(strategy, load_checkpoint=_only_weights(strategy)))
        if deepspeed_api.is_engine(engine := strategy.model):
            stack.enter_context(patched(engine, load_checkpoint=partial(load_zero, deepspeed_api.load, engine)))
        restore(path, weights_only)


def load_again(trainer: Any, path: str, weights_only: bool) -> None:
    """In the place of Lightning's `restore`: only the module and the optimizers."""
    connector = trainer._checkpoint_connector
    connector.resume_start(path, weights_only)
    connector.restore_model()
    if trainer.strategy.lightning_restore_optimizer:
        connector.restore_optimizers()
    connector.resume_end()


@contextmanager
def naming_a_refusal(folder: Path) -> Iterator[None]:
    try:
        with dcp_api.raising_the_cause():
            yield
    except pickle.UnpicklingError as error:
        cause = serialization_api.why_refused(error)
        raise ResumeError(
            f"fit(weights_only=True) cannot load {folder}: {cause}. If you trust the checkpoint, allow its classes "
            "with torch.serialization.add_safe_globals, or leave weights_only out."
        ) from error


def _only_weights(strategy: Any) -> Callable[..., Any]:
    """Lightning's sharding strategies read most of their files without `weights_only`, even if they are given it."""
    read = strategy.load_checkpoint

    def load_checkpoint(*args: Any, **options: Any) -> Any:
        with (
            _allowing_its_classes(strategy),
            dcp_api.loading_weights_only(),
            patched(pl.strategies.fsdp, _lazy_load=serialization_api.load_safely),
        ):
            return read(*args, **options)

    return load_checkpoint


# The loops.


def holds_gradients(trainer: Any, stepped: bool) -> bool:
    """After a batch. DeepSpeed counts for itself, and accumulates across the end of an epoch."""
    if isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy):
        return deepspeed_api.holds_gradients(trainer.strategy.model)
    return not stepped


def epoch_is_over(trainer: Any) -> bool:
    return trainer.fit_loop.epoch_loop.done


def epoch_was_cut_short(trainer: Any) -> bool:
    return not trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def is_finished(trainer: Any) -> bool:
    """As the loop's `done`, which would also announce it."""
    limits = ((trainer.global_step, trainer.max_steps), (trainer.current_epoch, trainer.max_epochs))
    return any(0 <= most <= now for now, most in limits) or (trainer.should_stop and trainer.fit_loop._can_stop_early)


def loop_state(trainer: Any) -> dict[str, Any]:
    """What Lightning's checkpoint leaves out."""
    fit, validation = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
    loaders = getattr(validation._combined_loader, "flattened", [])
    return {
        "loaded_at": (fit._last_train_dl_reload_epoch, validation._last_val_dl_reload_epoch),
        "validators": [getattr(each, "_iterator", None) is not None for each in loaders],
        "syncs_buffers": getattr(trainer.strategy.model, "require_forward_param_sync", None),
    }


def go_on(trainer: Any, saved: dict[str, Any]) -> None:
    """As if the loops had never stopped. It may draw random numbers."""
    fit, validation = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
    for loop in (fit, fit.epoch_loop, validation):
        loop.on_iteration_done()
    fit.setup_data()
    if saved["validators"]:
        trainer.validating = True
        validation.setup_data()
        trainer.training = True
        loaders = getattr(validation._combined_loader, "flattened", [])
        for loader, had_workers in zip(loaders, saved["validators"], strict=False):
            if had_workers and getattr(loader, "persistent_workers", False):
                iter(loader)  # starting them takes a draw, which must not come again
    if saved["syncs_buffers"] is not None:
        trainer.strategy.model.require_forward_param_sync = saved["syncs_buffers"]


def keep_reloading_in_step(trainer: Any, saved: dict[str, Any]) -> None:
    """As the first epoch begins: the loaders are to be made again when they would have been."""
    fit = trainer.fit_loop
    fit._last_train_dl_reload_epoch, fit.epoch_loop.val_loop._last_val_dl_reload_epoch = saved["loaded_at"]


def end_without_a_step(trainer: Any) -> None:
    """Lightning would leave out `on_train_end`, which the job may not have lived to see."""
    trainer.fit_loop.on_run_start()
    trainer.fit_loop.on_run_end()


def end_the_batch(trainer: Any, *, is_last: bool) -> None:
    """All that follows a batch's hooks, beginning with a validation that was due when it was saved."""
    loop = trainer.fit_loop.epoch_loop
    loop.batch_progress.is_last_batch = is_last
    with patched(loop, _should_check_val_fx=lambda fetcher: True):
        loop.on_advance_end(fetcher(trainer))


def is_last_batch(trainer: Any) -> bool:
    return trainer.fit_loop.epoch_loop.batch_progress.is_last_batch


def end_the_last_epoch(trainer: Any) -> None:
    """The loop would not enter an epoch whose last step is also the last of all."""
    fit = trainer.fit_loop
    for part in (fit.reset, fit.on_run_start, fit.on_advance_start, fit.advance, fit.on_advance_end, fit.on_run_end):
        part()


def stay_in_the_epoch(trainer: Any) -> None:
    """So that it is not counted twice, and no hook is called."""
    fit = trainer.fit_loop
    fit._restart_stage, fit._resuming_from_checkpoint = pl.loops.fit_loop.RestartStage.RESTARTED_MID_EPOCH, True
    trainer._logger_connector._first_loop_iter = False


def count_batches(trainer: Any, batches: int) -> None:
    counts = trainer.fit_loop.epoch_loop.batch_progress.current
    counts.reset()
    counts.increment_by(batches)


# The data.


def combined_loader(trainer: Any) -> Any:
    return trainer.fit_loop._combined_loader


def set_accumulation(trainer: Any, batches: int) -> None:
    """Before DeepSpeed's engine is made."""
    trainer.accumulate_grad_batches = batches
    if isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy):
        (config := trainer.strategy.config).pop("train_batch_size", None)
        if trainer.strategy._config_initialized:
            config["gradient_accumulation_steps"] = batches


def divides_twice(trainer: Any) -> bool:
    """Whether each loss is divided by the accumulation both in Lightning and in the engine."""
    return isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy)


def recount_batches(trainer: Any) -> None:
    """After the one loader's length has changed."""
    combined = combined_loader(trainer)
    count = pl.trainer.connectors.data_connector._parse_num_batches
    combined.limits = [
        count(pl.trainer.states.RunningStage.TRAINING, len(combined.flattened[0]), trainer.limit_train_batches)
    ]


def loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


@contextmanager
def idle_loaders(trainer: Any) -> Iterator[None]:
    """Lightning begins a pass as soon as it has the loaders. Within this, that pass is over stand-ins."""
    stand_ins: list[Any] = []
    for loader in loaders(trainer):
        stand_ins.append(repeat(None))
        with suppress(TypeError, NotImplementedError):
            stand_ins[-1] = range(len(loader))
    with patched(trainer.fit_loop._combined_loader, _flattened=stand_ins):
        yield


def hides_its_sampler(trainer: Any) -> bool:
    """Lightning's wrapper has no state, and shuffles anew each time that loading a loader's state touches it."""
    parts = (part for loader in loaders(trainer) for part in generators.loader_and_samplers(loader))
    return any(type(part).__name__ == "DistributedSamplerWrapper" for part in parts)


def begins_a_pass(trainer: Any) -> bool:
    """Whether the epoch's start does. The first epoch reads the pass that began when the loaders were made."""
    return trainer.current_epoch > 0 and not trainer.fit_loop.is_resuming and not trainer.fit_loop.epoch_loop.restarting


def fetcher(trainer: Any) -> Any:
    """It has `fetched` so many batches, and holds the `batches` that are not yet trained on: one, of a stream."""
    return trainer.fit_loop._data_fetcher


def begin_pass(trainer: Any) -> None:
    iter(fetcher(trainer))


# What was logged.


class Logged:
    """The latest metrics and the epoch's running sums, on which schedulers and early stopping act."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._sums: dict[str, dict[str, Any]] = {}  # until their key is logged again

    def record(self) -> dict[str, Any]:
        def state(metric: Any) -> dict[str, Any]:
            return {name: getattr(metric, name) for name in (*metric._defaults, "_update_count")}

        results = self._trainer.fit_loop.epoch_loop._results.items()
        return {
            "latest": dict(self._trainer.callback_metrics),
            "sums": self._sums | {key: state(each) for key, each in results if each.is_tensor and each.meta.on_epoch},
        }

    def of_the_epoch(self) -> dict[str, Any]:
        """Collective. After its last batch: what its end will work out from the running sums."""
        return self._trainer.fit_loop.epoch_loop._results.metrics(on_step=False)["callback"]

    def resume(self, saved: dict[str, Any], *, with_sums: bool) -> None:
        self._trainer.callback_metrics.update(self._on_device(saved["latest"]))
        if with_sums:
            self._sums = saved["sums"]
            for name, state in saved.get("metrics", {}).items():  # of release 0.1.0
                vars(self._trainer.lightning_module.get_submodule(name)).update(self._on_device(state))

    def update(self, update: Callable[..., None], key: str, *args: Any, **kwargs: Any) -> None:
        if key in self._sums:
            vars(self._trainer.fit_loop.epoch_loop._results[key]).update(self._on_device(self._sums.pop(key)))
        update(key, *args, **kwargs)

    def epoch_ended(self) -> None:
        self._sums = {}

    def _on_device(self, values: dict[str, Any]) -> dict[str, Any]:
        return pl.utilities.move_data_to_device(values, self._trainer.strategy.root_device)


# The loggers.


def suggest_to_wandb(logger: Any, options: dict[str, str]) -> bool:
    """Unless it has an id of its own. Returns whether a run has begun already."""
    import wandb

    if not logger._wandb_init.get("id") and logger._wandb_init.get("resume") != "never":
        logger._wandb_init.update(options)
    return logger._experiment is not None or wandb.run is not None


def suggest_to_mlflow(logger: Any, run_id: str | None, can_go_on: Callable[[Any, str, str], bool]) -> bool:
    """As `suggest_to_wandb`."""
    if run_id and logger._run_id is None and can_go_on(logger._mlflow_client, run_id, logger._experiment_name):
        logger._run_id = run_id
    return logger._initialized


def next_logged_step(trainer: Any) -> int:
    """Loggers count the batches that ended a step, from 0."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped
