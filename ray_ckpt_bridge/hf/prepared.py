"""`prepare_trainer`: a Trainer that saves in the background and resumes by itself."""

from typing import Any, TypeVar

from ray.train.huggingface import transformers as rays
from transformers import Trainer
from transformers.trainer_utils import TrainOutput

from ..cluster.run import Run, current_run, keeping_random_state, warn_outside_ray
from ..core.errors import ConfigurationError
from .callback import RayTrainReportCallback
from .driving import Driver, NothingToTrain
from .overrides import Overrides
from .resuming import find_start
from .session import Session

T = TypeVar("T", bound=Trainer)


def prepare_trainer(trainer: T) -> T:
    """Do all that Ray's `prepare_trainer` does, and add background saves, resuming and the best model.

    It changes this one instance and returns it. `RayTrainReportCallback` is added if it is absent, and takes the
    place of Ray's. Outside a Ray Train worker the Trainer stays as it is.
    """
    if not isinstance(trainer, Trainer):
        raise ConfigurationError(f"prepare_trainer takes a transformers.Trainer, not a {type(trainer).__name__}.")
    if current_run() is None:
        warn_outside_ray()
    elif not isinstance(trainer, _Prepared):
        _put_our_callback_last(trainer)
        name = type(trainer).__name__
        rays.prepare_trainer(trainer)
        trainer.__class__ = type(name, (_Prepared, type(trainer)), {})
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


class _Prepared(Overrides):
    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        run = current_run()
        assert run
        _refuse_unsupported(run, args[0] if args else kwargs.get("trial"))
        callback = _put_our_callback_last(self)
        callback._folder_name()
        session = Session(run, self.args, self.model, self.train_dataset, callback, trainer=type(self))
        try:
            with keeping_random_state(), run.stopping_if_superseded():
                start = find_start(session, resume_from_checkpoint, needs_best=self.args.load_best_model_at_end)
            callback._session, self._driver = session, Driver(self, session, start)
            self.callback_handler.callbacks.append(self._driver)
            try:
                output = super().train(start.folder, *args, **kwargs)
            except NothingToTrain:
                self._driver.say_nothing_is_left()
                self._end_without_a_step()
                output = TrainOutput(self.state.global_step, 0.0, {"train_loss": 0.0, "epoch": self.state.epoch})
            session.close()
        except BaseException as error:
            session.group.fail(error)
            session.saver.abandon(error, run.timeout if isinstance(error, Exception) else 0)
            raise
        finally:
            if self._driver:
                self._driver.give_back_arguments()
                self.callback_handler.remove_callback(self._driver)
            callback._session = self._driver = None
        return output


def _refuse_unsupported(run: Run, trial: Any) -> None:
    if trial is not None:
        raise ConfigurationError(
            "hyperparameter_search would mix its trials in one run. Use Ray Tune, with a TorchTrainer for each trial."
        )
    if run.stage and run.worker.retention.keep is not None:
        raise ConfigurationError(
            "This is a second train() call in one run, and num_to_keep would delete the first call's checkpoints, "
            "which a restart needs. Give each stage of training its own run name, or remove num_to_keep."
        )
