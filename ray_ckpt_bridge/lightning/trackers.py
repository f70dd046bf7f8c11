"""Lightning's MLflow, W&B and TensorBoard loggers, made to go on where the attempt before them stopped."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from ..cluster.run import Run, current_run, keeping_random_state
from ..engine.trackers import mlflow_runs
from ..engine.trackers.run_ids import RunId, wandb_options
from ..engine.trackers.tensorboard_copy import TensorBoardCopy, is_wanted
from . import lightning_api
from .lightning_api import pl


def prepare(trainer: Any) -> None:
    """Lightning starts its loggers before it calls any callback, and after it has set the environment up."""
    strategy = trainer.strategy
    has_ids = any(isinstance(each, pl.loggers.MLFlowLogger | pl.loggers.WandbLogger) for each in trainer.loggers)
    if has_ids and "setup_environment" not in vars(strategy):
        strategy.setup_environment = partial(_start_loggers, trainer, strategy.setup_environment)


def _start_loggers(trainer: Any, set_up: Callable[[], None]) -> None:
    del trainer.strategy.setup_environment  # a later call of this Trainer finds them running
    set_up()
    if not ((run := current_run()) and trainer.is_global_zero):
        return
    with keeping_random_state():
        for number, logger in enumerate(_of_kind(trainer, pl.loggers.WandbLogger)):
            run_id = RunId(run, "wandb", number)
            was_running = lightning_api.suggest_to_wandb(logger, wandb_options(run_id))
            run_id.remember(logger.experiment.id, is_the_scripts=was_running)
        for number, logger in enumerate(_of_kind(trainer, pl.loggers.MLFlowLogger)):
            run_id = RunId(run, "mlflow", number)
            was_running = lightning_api.suggest_to_mlflow(logger, run_id.stored, mlflow_runs.can_go_on)
            run_id.remember(logger.run_id, is_the_scripts=was_running)
            client = logger.experiment
            client.update_run(logger.run_id, status="RUNNING")
            client.log_batch = partial(_log_new, client, client.log_batch)  # also `validate` and `test` log parameters


class Boards:
    """The TensorBoard loggers of one `fit()`, until `undo` is closed."""

    def __init__(self, run: Run, trainer: Any, undo: ExitStack) -> None:
        self._run, self._trainer, self._undo = run, trainer, undo
        self._copies: list[TensorBoardCopy] = []

    def training_begins(self) -> None:
        trainer = self._trainer
        settings = [dict(each.hparams) for each in (trainer.lightning_module, trainer.datamodule) if each is not None]
        for number, logger in enumerate(_of_kind(trainer, pl.loggers.TensorBoardLogger)):
            if is_wanted(self._run, logger.log_dir):
                step = lightning_api.next_logged_step(trainer)
                copy = TensorBoardCopy(self._run, logger.log_dir, step, [*settings, logger.hparams], number)
                self._copies.append(copy)
                self._undo.callback(copy.writes.stop)

    def saving(self) -> None:
        for copy in self._copies:
            copy.writes.soon()


def _log_new(client: Any, log_batch: Callable[..., Any], run_id: str, *args: Any, **options: Any) -> Any:
    if given := options.get("params"):
        new = mlflow_runs.new_parameters(client, run_id, {each.key: each.value for each in given})
        options["params"] = [each for each in given if each.key in new]
    return log_batch(run_id, *args, **options)


def _of_kind(trainer: Any, kind: Any) -> list[Any]:
    return [logger for logger in trainer.loggers if isinstance(logger, kind) and trainer.is_global_zero]
