"""`prepare_trainer`, and every change that it makes to a Trainer: each is a method of `PreparedTrainer`."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ray.train.huggingface import transformers as rays
from transformers import PreTrainedModel, Trainer
from transformers.trainer_utils import TrainOutput, has_length

from ..cluster.run import current_run, warn_outside_ray
from ..core import layouts
from ..core.errors import ConfigurationError
from ..state import load_checks, models, objects
from ..upstream import dcp_api, fsdp_api, ray_data_api, torch_api
from ..upstream.patching import patched
from . import transformers_api
from .callback import RayTrainReportCallback
from .extra_state import part
from .prepared_session import NothingToTrain, PreparedSession
from .resume import callback_state, omissions
from .schedule import is_over
from .trackers import Trackers

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

T = TypeVar("T", bound=Trainer)


def prepare_trainer(trainer: T, state: Mapping[str, Any] | None = None) -> T:
    """Do all that Ray's `prepare_trainer` does, and add background saves, resuming and the best model.

    It changes this one instance and returns it. `RayTrainReportCallback` is added if it is absent, and takes the
    place of Ray's. Outside a Ray Train worker the Trainer stays as it is.

    `state` names what must be saved and restored but does not hang on the Trainer, its loss or a callback.
    """
    run = current_run()
    if not isinstance(trainer, Trainer):
        raise ConfigurationError(
            f"prepare_trainer takes a transformers.Trainer, not a {type(trainer).__module__}.{type(trainer).__name__}. "
            "For any other training loop, use ray_ckpt_bridge.Checkpointer."
        )
    named = objects.checked({} if state is None else state)
    objects.refuse_what_deepspeed_trains(objects.within(named), "Leave it out of state: the Trainer saves its own.")
    if run is None:
        warn_outside_ray()
        return trainer
    vars(trainer).setdefault("_named_state", {}).update(named)
    if not isinstance(trainer, PreparedTrainer):
        _put_our_callback_last(trainer)
        name, vars(trainer)["_trackers"] = type(trainer).__name__, Trackers(run)
        rays.prepare_trainer(trainer)
        trainer.__class__ = type(name, (PreparedTrainer, type(trainer)), {})
    return trainer


def _put_our_callback_last(trainer: Any) -> RayTrainReportCallback:
    """Last, so that the files which other callbacks add in `on_save` are stored too."""
    callbacks = [each for each in trainer.callback_handler.callbacks if type(each) is not rays.RayTrainReportCallback]
    for callback in callbacks:
        if isinstance(callback, rays.RayTrainReportCallback):
            raise ConfigurationError(
                f"{type(callback).__name__} extends Ray's RayTrainReportCallback, and would report each checkpoint a "
                "second time. Make it extend ray_ckpt_bridge.RayTrainReportCallback."
            )
    ours = [callback for callback in callbacks if isinstance(callback, RayTrainReportCallback)]
    chosen = [callback for callback in ours if callback is not getattr(trainer, "_default_callback", None)]
    if len(chosen) > 1:
        raise ConfigurationError("The Trainer has two RayTrainReportCallbacks, which would save twice. Add only one.")
    if not ours:
        trainer._default_callback = RayTrainReportCallback()
    last = chosen[0] if chosen else trainer._default_callback
    trainer.callback_handler.callbacks = [*(callback for callback in callbacks if callback not in ours), last]
    return last


def _seeing_fsdp(method: Callable[..., None]) -> Callable[..., None]:
    """Have a Trainer's method save or load through the FSDP wrapper itself.

    Accelerate compiles last. When it later looks inside the compiled module, as it does in every save, it takes the
    root FSDP1 wrapper out of it for good. The root's weights, such as the embeddings, are then saved as one flat shard.
    """

    @wraps(method)
    @dcp_api.planning_on_the_cpu()
    def call(trainer: Any, *args: Any, **kwargs: Any) -> None:
        outer = trainer.model
        if not fsdp_api.is_fsdp1(outer):
            return method(trainer, *args, **kwargs)
        inner = trainer.model = torch_api.uncompiled(outer)
        try:
            return method(trainer, *(inner if each is outer else each for each in args), **kwargs)
        finally:
            trainer.model = outer

    return call


class PreparedTrainer(_Base):
    """Goes before the user's own class. All that we rely on of the Trainer's private methods is here."""

    _session: PreparedSession | None = None  # set during train()
    _named_state: dict[str, Any]
    _trackers: Trackers
    _overridden: dict[str, Any]  # the user's values of the arguments that have ours for now

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        run = current_run()
        assert run
        if (args[0] if args else kwargs.get("trial")) is not None:
            raise ConfigurationError(
                "hyperparameter_search would mix its trials in one run. Use Ray Tune, with a TorchTrainer for each."
            )
        callback = _put_our_callback_last(self)
        callback._folder_name()
        session = callback._session = self._session = PreparedSession(run, self, callback._options)
        self._overridden = {}
        session.evaluation.ignore_keys = args[1] if args[1:] else kwargs.get("ignore_keys_for_eval")
        self.callback_handler.callbacks[:0] = [session.first, session.resize, session.extra]
        self.callback_handler.callbacks += [self._trackers, session]
        try:
            try:
                with (
                    self._trackers.following(self.callback_handler.callbacks, is_training=True),
                    session.data.following(),
                    transformers_api.loading_zero_by(session.load_zero),
                    patched(self, training_step=partial(self._observe, self.training_step)),
                ):
                    output = super().train(session.resume(resume_from_checkpoint), *args, **kwargs)
            except NothingToTrain:
                output = self._end_without_a_step()
            session.engine.close()
        except BaseException as error:
            session.engine.abandon(error)
            raise
        finally:
            self._swap_arguments()
            session.resize.close()
            session.extra.close()
            for ours in (session.first, session.resize, session.extra, self._trackers, session):
                self.callback_handler.remove_callback(ours)
            callback._session = self._session = None
        return output

    def log(self, *args: Any, **kwargs: Any) -> Any:
        callbacks = self.callback_handler.callbacks
        with nullcontext() if self._session else self._trackers.following(callbacks, is_training=False):
            return super().log(*args, **kwargs)

    def _end_without_a_step(self) -> Any:
        """What the Trainer's loop does after its last step."""
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint:
            self._load_best_model()
        self._memory_tracker.stop_and_update_metrics({})
        self.callback_handler.on_train_end(self.args, self.state, self.control)
        if noise := getattr(self, "neftune_hook_handle", None):
            noise.remove()
        self.is_in_train = False
        return TrainOutput(self.state.global_step, 0.0, {"train_loss": 0.0, "epoch": self.state.epoch})

    def _override(self, name: str, value: Any) -> None:
        """Set a training argument until train() ends."""
        self._overridden.setdefault(name, getattr(self.args, name))
        setattr(self.args, name, value)

    def _swap_arguments(self) -> None:
        for name, value in self._overridden.items() if self._session else ():
            self._overridden[name] = getattr(self.args, name)
            setattr(self.args, name, value)

    def get_train_dataloader(self) -> Any:
        if not (self._session and ray_data_api.is_data_shard(self.train_dataset)):
            return super().get_train_dataloader()
        loader = self._session.data.read_shard(self.train_dataset)
        if self._session.data.seeks:
            self._override("ignore_data_skip", True)
        return loader

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        """A sampler that groups by length does so by the batch, and must give the order that the run began with."""
        if not (first := self._session and self._session.resize.first_split):
            return super()._get_train_sampler(*args, **kwargs)
        with patched(self.args, per_device_train_batch_size=first.rows, gradient_accumulation_steps=first.accumulation):
            return super()._get_train_sampler(*args, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any, **kwargs: Any) -> Any:
        if session := self._session:
            session.resize.plan(dataloader, is_a_shard=bool(session.data.reader), borrow=self._override)
        values = super().set_initial_training_values(args, dataloader, *rest, **kwargs)
        if not (session and session.resize.counts_rows):
            return values
        epochs, steps = session.resize.totals()
        return epochs if has_length(dataloader) else values[0], *values[1:-1], steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        place = super()._init_training_state(*args, **kwargs)
        return self._session.resize.start() if self._session and self._session.resize.counts_rows else place

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        if self._session and self._session.resize.counts_rows:
            kwargs["steps_in_epoch"], kwargs["num_update_steps_per_epoch"] = self._session.resize.extent(
                kwargs["epoch"]
            )
        return super()._run_epoch(*args, **kwargs)

    def _observe(self, training_step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """It goes on the instance, around whatever a script has put there."""
        if not (probe := self._session and self._session.engine.probe()):
            return training_step(model, inputs, *args, **kwargs)
        probe.see_batch(inputs)
        probe.see_loss(loss := training_step(model, inputs, *args, **kwargs))
        return loss

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        # Only eval_on_start skips the scheduler. After a resume it would cost early stopping its patience.
        session = self._session
        if not (session and session.start and kwargs.get("skip_scheduler")):
            with session.evaluation.running() if session and session.is_between_steps else nullcontext():
                return super()._evaluate(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if not (session := self._session):
            return super()._maybe_log_save_evaluate(*args, **kwargs)
        self._override("save_total_limit", None)  # the Trainer would prune one disk only, and at the wrong time
        session.is_between_steps = True
        super()._maybe_log_save_evaluate(*args, **kwargs)
        session.is_between_steps = False
        session.snapshot(partial(self._write_checkpoint, self.model_wrapped, None))
        if is_over(self.state, self.control):
            session.engine.wait_for_commit()  # so that on_train_end finds whole files

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        write = partial(self._write_checkpoint, *args, **kwargs)
        if self._session and self._session.is_between_steps:
            self._session.snapshot(write, before_a_save=True)
        with self._session.writing() if self._session else nullcontext():
            write()

    @_seeing_fsdp
    def _write_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._sharing_prompts(*layouts.FSDP):
            super()._save_checkpoint(*args, **kwargs)
            omissions.save(self, Path(self.args.output_dir, f"checkpoint-{self.state.global_step}"))

    @_seeing_fsdp
    def save_model(self, *args: Any, **kwargs: Any) -> None:
        self._swap_arguments()  # they are written to a file
        try:
            with self._sharing_prompts("fsdp-full", "zero3"):
                super().save_model(*args, **kwargs)
        finally:
            self._swap_arguments()

    def _sharing_prompts(self, *collective: str) -> AbstractContextManager[None]:
        """`collective` are the layouts in which all ranks make this call, and it would run a sharded encoder."""
        is_needed = transformers_api.expected_layout(self.args) in collective
        return models.saving_sharded_prompts(self.model) if is_needed else nullcontext()

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        model = models.unwrapped(self.model)
        if self.args.should_save and not isinstance(model, PreTrainedModel) and not models.saves_an_adapter(model):
            whole = self.model.state_dict() if state_dict is None else state_dict
            state_dict = models.without_shared_memory(whole) or state_dict
        super()._save(output_dir, **({} if state_dict is None else {"state_dict": state_dict}))

    @_seeing_fsdp
    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        model = models.unwrapped(self.model)
        if self.args.deepspeed:  # older releases call this, and leave the loading to DeepSpeed
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)
            return
        extra, folder = self._loader("_load_from_checkpoint"), Path(resume_from_checkpoint)
        if extra and (extra.load_adapter(folder) or extra.load_slices(folder)):
            return
        if self._session and getattr(self, "is_fsdp_enabled", False):  # so it is wrapped already
            self._session.note_the_optimizer()
            self._session.extra.restore_structure()
        leaving_out = self._session.extra.loading_weights() if self._session else nullcontext()
        with leaving_out, load_checks.every_weight_restored(self.model, resume_from_checkpoint):
            if self._loads_plainly("_load_from_checkpoint") and transformers_api.converts_on_save(model):
                transformers_api.load_converted(model, resume_from_checkpoint)
            else:
                super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_again(self, folder: str) -> None:
        if self.args.deepspeed:
            transformers_api.load_zero(self, folder)
        else:
            self._load_from_checkpoint(
                folder, *([self.model_wrapped] if getattr(self, "is_fsdp_enabled", False) else [])
            )
            self._load_optimizer_and_scheduler(folder)

    def _loader(self, method: str) -> part.ExtraState | None:
        """What loads an adapted model's weights, unless a subclass has a way of its own."""
        return self._session.extra if self._session and not transformers_api.overrides(type(self), method) else None

    def _loads_plainly(self, method: str) -> bool:
        is_replicated = layouts.is_replicated(transformers_api.expected_layout(self.args))
        return is_replicated and not transformers_api.overrides(type(self), method)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        if hasattr(self.model, "_keys_to_ignore_on_save"):  # the Trainer reads it, and a plain module has none
            super()._issue_warnings_after_load(load_result)

    @_seeing_fsdp
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self._session:
            self._session.note_the_optimizer()
        with ExitStack() as loading:
            has_shards = checkpoint and Path(checkpoint, layouts.FSDP_OPTIMIZER).is_dir()
            if has_shards and fsdp_api.is_fsdp1(self.model):
                load_checks.allocate_optimizer_state(self.optimizer)
                loading.enter_context(dcp_api.loading_empty_shards())
            if self._session:
                loading.enter_context(self._session.extra.loading_optimizer(Path(checkpoint) if checkpoint else None))
            super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint:
            omissions.load_scaler(self, Path(checkpoint))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._session and self._session.data.has_random_state:
            return
        if checkpoint:
            omissions.load_random_state(self, Path(checkpoint), super()._load_rng_state)
        if self._session:
            self._session.evaluation.put_back_generators()

    def _load_callback_state(self) -> None:
        if not self._session:
            super()._load_callback_state()
            return
        callbacks, saved = self.callback_handler.callbacks, self.state.stateful_callbacks
        callback_state.restore_in_place(callbacks, saved)
        callback_state.admit_newcomers([*callbacks, self.control], saved)

    @_seeing_fsdp
    def _load_best_model(self) -> None:
        if session := self._session:
            session.engine.wait_for_previous_save()
            session.job.best.fetch(session.engine)
            session.job.best.point_to(self.state)
            if not self.state.best_model_checkpoint:
                return
        extra, best = self._loader("_load_best_model"), self.state.best_model_checkpoint
        if self._loads_plainly("_load_best_model") and (not session or session.extra.loads_the_best_as_saved()):
            self._load_from_checkpoint(best)  # this one is checked, and knows all adapters
        elif not getattr(self, "is_fsdp_enabled", False):
            with models.loading_adapters_in_place(self.model):
                super()._load_best_model()
            if extra:
                extra.load_best_slices(Path(best))
        elif not (extra and extra.load_best_slices(Path(best))):
            with load_checks.every_weight_restored(self.model, best):
                super()._load_best_model()
