"""The Trainer's MLflow, W&B and TensorBoard callbacks, made to go on where the attempt before them stopped."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ..cluster.run import Run, keeping_random_state
from ..engine.trackers import mlflow_runs
from ..engine.trackers.run_ids import RunId, wandb_options
from ..engine.trackers.tensorboard_copy import TensorBoardCopy, is_wanted
from ..upstream.patching import patched
from . import transformers_api


class Trackers(TrainerCallback):
    """Of one Trainer. As a callback, it comes after theirs."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._mlflow_run: str | None = None  # that the Trainer's callback has started
        self._boards: list[Any] = []
        self._copies: dict[Any, TensorBoardCopy] = {}

    @contextmanager
    def following(self, callbacks: list[Any], *, is_training: bool) -> Iterator[None]:
        """Around `train`, and around each log outside it: any of them may be the one that starts a tracker."""
        callbacks = [] if self._run.host.rank else callbacks
        self._boards = _of_kind(callbacks, "TensorBoardCallback")
        with ExitStack() as undo:
            for kind, set_up in (("MLflowCallback", self._set_up_mlflow), ("WandbCallback", self._set_up_wandb)):
                for callback in _of_kind(callbacks, kind):
                    undo.enter_context(patched(callback, setup=partial(set_up, callback.setup)))
            for callback in _of_kind(callbacks, "MLflowCallback"):
                undo.enter_context(self._in_the_mlflow_run(callback, is_training))
            undo.callback(self._finish_copying)
            yield

    @contextmanager
    def _in_the_mlflow_run(self, callback: Any, is_training: bool) -> Iterator[None]:
        """The callback ends its run with training, and a later evaluation would begin another."""
        import mlflow

        if reopens := bool(self._mlflow_run and not mlflow.active_run()):
            mlflow.start_run(self._mlflow_run)
        status = "FAILED"
        try:
            yield
            status = "FINISHED"
        finally:
            if (reopens or is_training) and (active := mlflow.active_run()) and active.info.run_id == self._mlflow_run:
                mlflow.end_run(status)
            if not mlflow.active_run():
                transformers_api.disown_the_mlflow_run(callback)

    def _set_up_mlflow(self, set_up: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        import mlflow

        run_id, start_run, log_params = RunId(self._run, "mlflow"), mlflow.start_run, mlflow.log_params

        def start(*args: Any, **options: Any) -> Any:
            earlier, experiment = run_id.stored, os.environ.get("MLFLOW_EXPERIMENT_NAME")
            is_chosen = args or options.get("run_id") or os.environ.get("MLFLOW_RUN_ID")
            if earlier and not is_chosen and mlflow_runs.can_go_on(mlflow.MlflowClient(), earlier, experiment):
                options["run_id"] = earlier
            started = start_run(*args, **options)
            self._mlflow_run = started.info.run_id
            return started

        def log_new(parameters: dict[str, Any], *args: Any, **options: Any) -> Any:
            if active := mlflow.active_run():
                parameters = mlflow_runs.new_parameters(mlflow.MlflowClient(), active.info.run_id, parameters)
            return log_params(parameters, *args, **options) if parameters else None

        with keeping_random_state(), patched(mlflow, start_run=start, log_params=log_new):
            set_up(*args, **kwargs)
        if active := mlflow.active_run():
            run_id.remember(active.info.run_id, is_the_scripts=active.info.run_id != self._mlflow_run)

    def _set_up_wandb(self, set_up: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        import wandb

        run_id, was_running = RunId(self._run, "wandb"), wandb.run is not None
        with keeping_random_state(), patched(wandb, init=partial(wandb.init, **wandb_options(run_id))):
            set_up(*args, **kwargs)
        if wandb.run is not None:
            run_id.remember(wandb.run.id, is_the_scripts=was_running)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step, settings = state.global_step, [args, getattr(kwargs.get("model"), "config", None)]
        self._copies = {
            board: TensorBoardCopy(self._run, folder, step and step + 1, settings, number)
            for number, board in enumerate(self._boards)
            if is_wanted(self._run, folder := _folder_of(board))
        }

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        for copy in self._copies.values():
            copy.writes.soon()

    def _finish_copying(self) -> None:
        for board, copy in self._copies.items():
            if is_wanted(self._run, folder := _folder_of(board)):  # a log after training has a new writer
                copy.folder = Path(folder).absolute()
            copy.writes.stop()


def _folder_of(board: Any) -> str:
    writer = board.tb_writer
    return str(getattr(writer, "log_dir", None) or getattr(writer, "logdir", ""))  # torch's, or tensorboardX's


def _of_kind(callbacks: list[Any], name: str) -> list[Any]:
    def is_it(kind: type) -> bool:
        return kind.__name__ == name and kind.__module__.startswith("transformers.")

    return [callback for callback in callbacks if any(map(is_it, type(callback).__mro__))]
