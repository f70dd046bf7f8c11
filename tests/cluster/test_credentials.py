"""No credential among a job's arguments reaches its run, under any framework, and the job still resumes exactly."""

import argparse
import io
import json
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from harness.jobs import recipes
from harness.jobs.cues import digest
from harness.jobs.lightning_recipes import Net, pl, shuffled
from ray_ckpt_bridge import Checkpointer, CheckpointStore, RayTrainReportCallback, export, prepare_trainer, restore
from ray_ckpt_bridge import lightning as ours
from ray_ckpt_bridge.cluster.disks import redacting
from ray_ckpt_bridge.cluster.disks.disk import Disk
from ray_ckpt_bridge.cluster.disks.early_upload import uploading_early
from ray_ckpt_bridge.cluster.hosts.local import LocalHost
from ray_ckpt_bridge.cluster.run import Run, hosted_by
from ray_ckpt_bridge.core.manifest import Manifest
from ray_ckpt_bridge.state.staging.stager import Stager
from ray_ckpt_bridge.store.transfer.reuse import Reuse

SECRET = "s3cr3t"  # every credential here has it
URI = f"s3://KEY:{SECRET}/1@bucket/earlier"


@contextmanager
def as_a_worker(folder):
    with hosted_by(LocalHost(folder)), suppress(InterruptedError):
        yield


class Interrupt(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 6:
            raise InterruptedError


def assert_clean(run):
    store = CheckpointStore(run)
    assert store.list() and [problem for found in store.list() for problem in store.verify(found)] == []
    assert [file for file in run.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()] == []


@pytest.mark.parametrize("staged", [True, False])
def test_a_trainers_arguments_and_configuration_files(staged, tmp_path):
    def build(disk, *callbacks):
        tokenizer = recipes.tokenizer()
        tokenizer.init_kwargs["use_auth_token"] = f"{SECRET}-2"
        settings = {"output_dir": str(tmp_path / disk), "max_steps": 8, "resume_from_checkpoint": URI}
        trainer = recipes.build(extras={"processing_class": tokenizer, "callbacks": [*callbacks]}, **settings)
        trainer.args.wandb_token, trainer.model.config.reward_api_key = f"{SECRET}-3", f"{SECRET}-4"
        return trainer

    (plain := build("plain")).train()
    with as_a_worker(run := tmp_path / "run"):
        prepare_trainer(build("first", RayTrainReportCallback(staged=staged), Interrupt())).train()
    with as_a_worker(run):
        (resumed := prepare_trainer(build("second", RayTrainReportCallback(staged=staged)))).train()
        resumed.save_model(tmp_path / "final")
        written = {file: file.read_bytes() for file in (tmp_path / "final").iterdir()}
        export(tmp_path / "final")

    assert_clean(run)
    assert (resumed._initial_global_step, digest(resumed.model)) == (4, digest(plain.model))
    assert (resumed.args.wandb_token, resumed.args.resume_from_checkpoint) == (f"{SECRET}-3", URI)
    assert {file: file.read_bytes() for file in (tmp_path / "final").iterdir()} == written
    for choice in ({"step": 8}, {"export": "model"}):
        folder = restore(run, tmp_path / next(iter(choice)), **choice)
        arguments = torch.load(Path(folder, "training_args.bin"), weights_only=False)
        assert (arguments.wandb_token, arguments.resume_from_checkpoint) == (None, "s3://bucket/earlier")
        assert digest(AutoModelForCausalLM.from_pretrained(folder)) == digest(plain.model)
        assert AutoTokenizer.from_pretrained(folder).pad_token == "[PAD]"


class Tuned(Net):
    def __init__(self, hf_token, options, pad_token="[PADDING]", max_tokens=8):
        super().__init__()
        self.save_hyperparameters()


class Data(pl.LightningDataModule):
    def __init__(self, uri):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return shuffled()


class InterruptLightning(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 6:
            raise InterruptedError


@pytest.mark.parametrize("staged", [True, False])
def test_lightnings_hyperparameters(staged, tmp_path):
    def fit(disk, *callbacks):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        settings = {"enable_model_summary": False, "limit_val_batches": 0, "default_root_dir": tmp_path / disk, **quiet}
        pl.seed_everything(0, verbose=False)
        module = Tuned(f"{SECRET}-2", argparse.Namespace(api_key=f"{SECRET}-3", tokenizer="distilgpt2"))
        pl.Trainer(accelerator="cpu", max_steps=8, callbacks=[*callbacks], **settings).fit(module, Data(URI))
        return module

    plain = fit("plain")
    with as_a_worker(run := tmp_path / "run"):
        fit("first", ours.RayTrainReportCallback(every_n_train_steps=4, staged=staged), InterruptLightning())
    with as_a_worker(run):
        resumed = fit("second", ours.RayTrainReportCallback(every_n_train_steps=4, staged=staged))

    assert_clean(run)
    assert [found.step for found in CheckpointStore(run).list()] == [4, 8]
    assert digest(resumed) == digest(plain)
    assert (resumed.hparams.hf_token, resumed.hparams.options.api_key) == (f"{SECRET}-2", f"{SECRET}-3")
    file = Path(restore(run, tmp_path / "restored"), "checkpoint.ckpt")
    loaded = Tuned.load_from_checkpoint(file, weights_only=False)
    options = argparse.Namespace(api_key=None, tokenizer="distilgpt2")
    assert loaded.hparams == {**plain.hparams, "hf_token": None, "options": options}
    assert digest(loaded) == digest(plain)
    assert Data.load_from_checkpoint(file, weights_only=False).hparams.uri == "s3://bucket/earlier"


def test_a_loops_metrics_and_configuration_file(tmp_path):
    arguments = {"wandb_token": f"{SECRET}-2", "tokenizer": "distilgpt2"}
    with (
        as_a_worker(run := tmp_path / "run"),
        Checkpointer(tmp_path / "disk") as saves,
        saves.writing(1, {"loss": 0.5, **arguments}) as folder,
    ):
        (folder / "args.json").write_text(json.dumps(arguments))

    assert_clean(run)
    stored = {**arguments, "wandb_token": None}
    assert CheckpointStore(run).latest().metrics == {"loss": 0.5, **stored}
    assert json.loads(Path(restore(run, tmp_path / "restored"), "args.json").read_text()) == stored


def named_state(token):
    arguments = {"hf_token": token, "data": [URI], "more": argparse.Namespace(api_key=f"{token}-2", tokenizer="gpt2")}
    return {"arguments": arguments, "progress": {"shard_token": "0-start", "seen": 0}}


def train_in_a_loop(state, disk, steps):
    with Checkpointer(disk, state) as saves:
        if saves.resume() < steps:
            state["progress"].update(shard_token="7-later", seen=7)
            saves.save(steps)


def train_under_lightning(state, disk, steps):
    class Progress(pl.Callback):
        def on_train_batch_end(self, *_):
            state["progress"].update(shard_token="7-later", seen=7)

    settings = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0, "default_root_dir": disk}
    trainer = pl.Trainer(accelerator="cpu", max_steps=steps, callbacks=[Progress()], **settings)
    with patch("ray.train.lightning.prepare_trainer"):  # it insists on Ray's strategies
        ours.prepare_trainer(trainer, state=state).fit(Net(), shuffled())


@pytest.mark.parametrize("train", [train_in_a_loop, train_under_lightning])
def test_named_state_is_resumed_with_the_new_jobs_credentials_and_all_that_training_changed(train, tmp_path):
    for disk, token in (("first", f"{SECRET}-old"), ("second", f"{SECRET}-new")):
        with as_a_worker(tmp_path / "run"):
            train(state := named_state(token), tmp_path / disk, steps=1)
        assert state == {**named_state(token), "progress": {"shard_token": "7-later", "seen": 7}}

    assert_clean(tmp_path / "run")
    assert len(CheckpointStore(tmp_path / "run").list()) == 1


def test_the_configuration_in_a_manifest():
    configs = {"config.json": json.dumps({"token": f"{SECRET}-2"}), "generation_config.json": '{"top_k":5}'}
    found = redacting.of_manifest(Manifest(1, configs=configs)).configs
    assert (json.loads(found["config.json"]), found["generation_config.json"]) == ({"token": None}, '{"top_k":5}')


def test_a_cleaned_archive_keeps_its_tensors_and_other_files_are_not_copied(tmp_path):
    state = {"weight": torch.arange(5.0), "ds_config": {"comet": {"api_key": f"{SECRET}-2"}}}
    torch.save(state, tmp_path / "mp_rank_00_model_states.pt")
    torch.save({**state, "ds_config": {}}, tmp_path / "zero_pp_rank_0_mp_rank_00_optim_states.pt")
    (tmp_path / "training_args.bin").write_bytes(b"not from torch")
    names = sorted(file.name for file in tmp_path.iterdir())

    with redacting.copies(tmp_path, names, lambda _: None) as (scratch, sizes):
        [name] = sizes
        for found in (torch.load(scratch / name, mmap=True), torch.load(io.BytesIO((scratch / name).read_bytes()))):
            assert (found["weight"].tolist(), found["ds_config"]) == ([0, 1, 2, 3, 4], {"comet": {"api_key": None}})

    assert sorted(file.name for file in tmp_path.iterdir()) == names


def test_a_file_with_credentials_is_not_sent_during_its_write(tmp_path):
    run, stager = Run(LocalHost(tmp_path / "run")), Stager(print)
    run.join(group := run.group())
    disk, names = Disk(group, tmp_path / "out", "run"), ["mp_rank_00_model_states.pt", "optimizer.pt"]
    with stager.intercepting(disk.folder(1), lambda path: True):
        for name in names:
            torch.save({"weight": torch.ones(2 << 20), "ds_config": {"api_key": SECRET}}, disk.folder(1) / name)
    with uploading_early(group, run, disk, "save", Manifest(1), stager.take(), Reuse()) as early:
        assert [*early.sizes] == ["optimizer.pt"]
