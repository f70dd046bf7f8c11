"""One tracker run across restarts: real MLflow on SQLite, real TensorBoard, and W&B offline."""

import json
import os
import subprocess
import sys
import time
import urllib.request
import uuid
from contextlib import suppress
from unittest.mock import patch

import pytest
import torch

from harness.jobs.lightning_recipes import Net, pl, shuffled
from harness.jobs.recipes import build
from harness.s3 import free_port, wait_until
from ray_ckpt_bridge import lightning, prepare_trainer
from ray_ckpt_bridge.engine.trackers import tensorboard_copy
from tests.local_runs import Stopped, at, lightning_at, stop

pytestmark = pytest.mark.slow
SECRET = "s3cr3t-of-the-test"


class Tuned(Net):
    def __init__(self, rate, api_key=SECRET):
        super().__init__()
        self.save_hyperparameters()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.rate)


def trainer(run, tracker, rate, stop_at=-1, *, evaluates=False, **own):
    """Six steps, with a save after every second, and a log of each."""
    with run.attempt(), suppress(Stopped):
        made = build(
            output_dir=str(run.disk),
            report_to=[tracker],
            learning_rate=rate,
            max_steps=6,
            save_steps=2,
            logging_steps=1,
        )
        made.model.config.reward_api_key = SECRET
        made.add_callback(at("step_begin", stop_at, stop))
        calls = [prepare_trainer(made).evaluate, made.train, made.evaluate]
        for call in calls if evaluates else calls[1:2]:
            call()


def fit(run, tracker, rate, stop_at=-1, *, evaluates=False, **own):
    makers = {
        "mlflow": lambda: pl.loggers.MLFlowLogger(
            os.environ["MLFLOW_EXPERIMENT_NAME"], tracking_uri=os.environ["MLFLOW_TRACKING_URI"], **own
        ),
        "wandb": lambda: pl.loggers.WandbLogger(save_dir=os.environ["WANDB_DIR"], **own),
        "tensorboard": lambda: pl.loggers.TensorBoardLogger(run.disk),
    }
    quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    callbacks = [
        lightning.RayTrainReportCallback(every_n_train_steps=2),
        lightning_at("train_batch_start", stop_at, stop),
    ]
    pl.seed_everything(0, verbose=False)
    with run.attempt(), suppress(Stopped), patch("ray.train.lightning.prepare_trainer"):  # it wants Ray's strategies
        made = pl.Trainer(
            logger=makers[tracker](),
            callbacks=callbacks,
            max_steps=6,
            log_every_n_steps=1,
            default_root_dir=run.disk,
            **quiet,
        )
        lightning.prepare_trainer(made).fit(model := Tuned(rate), shuffled())
        if evaluates:
            made.validate(model, shuffled(), verbose=False)


both = pytest.mark.parametrize("train", [trainer, fit])


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def mlflow(database, monkeypatch, tmp_path):
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", name := uuid.uuid4().hex)
    mlflow.set_tracking_uri(database)

    def runs():
        mlflow.flush_async_logging()
        return mlflow.search_runs(
            experiment_names=[name], output_format="list", run_view_type=mlflow.entities.ViewType.ALL
        )

    monkeypatch.setattr(mlflow, "runs", runs, raising=False)
    with patch.dict("os.environ"):
        yield mlflow
    mlflow.end_run()


@pytest.mark.parametrize(("train", "rate", "loss"), [(trainer, "learning_rate", "loss"), (fit, "rate", "loss_step")])
def test_mlflow_has_one_run_through_a_failure_and_a_changed_rate(run, mlflow, train, rate, loss):
    train(run, "mlflow", 0.01, 3)
    assert [each.info.status for each in mlflow.runs()] == ["FAILED"]
    train(run, "mlflow", 0.002, evaluates=True)

    [found] = mlflow.runs()
    assert (found.info.status, mlflow.active_run()) == ("FINISHED", None)
    assert (found.data.params[rate], found.data.tags[f"ray_ckpt.now.{rate}"]) == ("0.01", "0.002")
    assert len({each.step for each in mlflow.MlflowClient().get_metric_history(found.info.run_id, loss)}) == 6


@both
def test_mlflow_takes_the_users_id_and_replaces_a_deleted_run(run, mlflow, train, monkeypatch, caplog):
    train(run, "mlflow", 0.01, 1)
    [first], client = mlflow.runs(), mlflow.MlflowClient()
    client.delete_run(first.info.run_id)
    train(run, "mlflow", 0.01, 1)
    assert len(mlflow.runs()) == 2 and "was deleted, so a new one begins" in caplog.text

    own = client.create_run(first.info.experiment_id).info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", own)
    train(run, "mlflow", 0.01, run_id=own)
    assert len(mlflow.runs()) == 3 and client.get_run(own).data.metrics


def test_a_script_that_starts_its_own_mlflow_run_is_told_how_to_have_one(run, mlflow, caplog):
    for stop_at in (1, 3):
        with mlflow.start_run() as own:
            trainer(run, "mlflow", 0.01, stop_at)
            assert mlflow.active_run().info.run_id == own.info.run_id
    assert caplog.text.count("give it a fixed id") == 1


@both
def test_wandb_goes_on_under_one_id_unless_the_user_has_one(run, train, tmp_path, monkeypatch):
    import wandb

    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_CONSOLE", "off")

    def attempt(rate, stop_at, **own):
        try:
            train(run, "wandb", rate, stop_at, **own)
            return wandb.run.id, wandb.run.config.get("learning_rate") or wandb.run.config["rate"]
        finally:
            wandb.finish()

    try:
        first, _ = attempt(0.01, 3)
        assert attempt(0.002, 5) == (first, 0.002)
        wandb.teardown()
        if train is trainer:
            monkeypatch.setenv("WANDB_RUN_ID", "mine")
        assert attempt(0.002, -1, id="mine")[0] == "mine"
    finally:
        wandb.teardown()
    assert {path.name for path in tmp_path.glob("wandb/offline-run-*/*.wandb")} == {
        f"run-{first}.wandb",
        "run-mine.wandb",
    }


def curve(folder, tag):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    return [
        (each.step, each.tensor_proto.float_val[0])
        for each in EventAccumulator(str(folder), {"tensors": 0}).Reload().Tensors(tag)
    ]


@pytest.mark.parametrize(("train", "tag"), [(trainer, "train/loss"), (fit, "loss_step")])
def test_tensorboard_shows_one_curve_from_the_store_also_after_a_rollback(run, other, train, tag, monkeypatch):
    monkeypatch.setattr(tensorboard_copy, "_PER_OBJECT", 400)
    train(other, "tensorboard", 0.01)
    [own] = {path.parent for path in other.disk.rglob("*tfevents*")}
    train(run, "tensorboard", 0.01, 3)
    train(run, "tensorboard", 0.01)
    stored = run.folder / "tensorboard"
    assert curve(stored, tag) == curve(own, tag) and len(curve(own, tag)) == 6

    run.store.rollback(2)
    train(run, "tensorboard", 0.1, 4)
    now = curve(stored, tag)
    assert len(now) == 4 and now[:3] == curve(own, tag)[:3] and now[3] != curve(own, tag)[3]
    assert any(SECRET.encode() in path.read_bytes() for path in own.glob("*tfevents*"))
    assert not any(SECRET.encode() in path.read_bytes() for path in stored.iterdir())


def test_events_that_are_logged_into_the_runs_folder_are_not_copied(run, monkeypatch):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(run.folder / "tensorboard"))
    trainer(run, "tensorboard", 0.01)
    assert len([*(run.folder / "tensorboard").iterdir()]) == 1


def test_the_tensorboard_program_shows_one_run_with_the_evaluations_around_training(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where the Trainer logs an evaluation before training
    trainer(run, "tensorboard", 0.01, 3, evaluates=True)
    trainer(run, "tensorboard", 0.01, evaluates=True)
    port = free_port()

    def steps(tag):
        with suppress(OSError):
            url = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?run=.&tag={tag}"
            return [row[1] for row in json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url))]

    command = [sys.executable, "-m", "tensorboard.main", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([*command, "--logdir", run.folder / "tensorboard"]) as board:
        try:
            wait_until(lambda: 6 in (steps("eval/loss") or time.sleep(0.2) or ()), "TensorBoard to load the run", 60)
            assert (steps("train/loss"), steps("eval/loss")) == ([1, 2, 3, 4, 5, 6], [0, 6])
        finally:
            board.terminate()
