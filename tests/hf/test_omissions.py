"""The Trainer's own code saves and loads random state here, over torch.cuda's functions and a fake of its devices."""

import logging
from types import SimpleNamespace

import pytest
import torch
from transformers import Trainer
from transformers.training_args import ParallelMode

from ray_ckpt_bridge.hf import transformers_api
from ray_ckpt_bridge.hf.resume import omissions
from ray_ckpt_bridge.hf.trainer import PreparedTrainer
from ray_ckpt_bridge.state.random_state import RandomState


@pytest.fixture
def gpus(monkeypatch):
    """`gpus(count, current)` is a new process on a node with so many GPUs. It returns that process's generator."""

    def start(count, current, initialized=True):
        generators = [torch.Generator().manual_seed(42) for _ in range(count)]
        monkeypatch.setattr(torch.cuda, "default_generators", generators)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        for module in (torch.cuda, torch.cuda.random):
            monkeypatch.setattr(module, "device_count", lambda: count)
            monkeypatch.setattr(module, "current_device", lambda: current)
            monkeypatch.setattr(module, "is_initialized", lambda: initialized)
            monkeypatch.setattr(module, "_lazy_init", lambda: None)
            monkeypatch.setattr(module, "_lazy_call", lambda call: call())
        return generators[current]

    return start


def draw(generator):
    return torch.rand(3, generator=generator).tolist()


def rank_1(*kinds):
    class Saving(Trainer):
        def _save_checkpoint(self):
            self._save_rng_state(f"{self.args.output_dir}/checkpoint-4")

    trainer = object.__new__(type("Rank", (*kinds, Saving), {}))
    trainer.args = SimpleNamespace(
        world_size=2, process_index=1, parallel_mode=ParallelMode.DISTRIBUTED, deepspeed=None
    )
    trainer.state, trainer.model = SimpleNamespace(global_step=4), None
    return trainer


def saved_by(trainer, generator, tmp_path):
    """The folder, and what the rank would have drawn next."""
    draw(generator)
    trainer.args.output_dir = str(tmp_path)
    trainer._save_checkpoint()
    return str(tmp_path / "checkpoint-4"), draw(generator)


@pytest.mark.parametrize(("count", "current"), [(2, 1), (2, 0), (1, 0), (4, 3)])
def test_a_ranks_random_state_follows_it_to_any_gpu(gpus, tmp_path, caplog, monkeypatch, count, current):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    folder, following = saved_by(rank_1(PreparedTrainer), gpus(2, 1), tmp_path)

    generator = gpus(count, current)
    rank_1(PreparedTrainer)._load_rng_state(folder)

    assert draw(generator) == following
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("writer", "reader"), [((), (PreparedTrainer,)), ((PreparedTrainer,), ())], ids=["no record", "plain reader"]
)
@pytest.mark.parametrize("current", [0, 1])
def test_without_the_record_the_state_returns_by_index(gpus, tmp_path, writer, reader, current):
    folder, following = saved_by(rank_1(*writer), gpus(2, 1), tmp_path)

    generator = gpus(2, current)
    rank_1(*reader)._load_rng_state(folder)

    assert (draw(generator) == following) == (current == 1)


def test_an_idle_gpu_is_not_woken(gpus):
    gpus(1, 0, initialized=False)
    assert RandomState.capture().accelerators == {}


def test_the_state_of_a_gpu_is_passed_over_where_there_is_none(gpus, monkeypatch):
    generator = gpus(1, 0)
    saved, first = RandomState.capture(), draw(generator)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    saved.restore()

    assert list(saved.accelerators) == ["cuda"]
    assert draw(generator) != first


def test_a_checkpoint_without_its_loss_scale_gets_a_warning(tmp_path, monkeypatch):
    warnings, trainer = [], rank_1()
    monkeypatch.setattr(transformers_api, "FORGETS_THE_SCALER", True)
    monkeypatch.setattr(omissions.logger, "warning", warnings.append)
    trainer.accelerator, trainer.args.process_index = SimpleNamespace(scaler=torch.amp.GradScaler("cpu")), 0

    omissions.load_scaler(trainer, tmp_path)

    assert "loss scale starts over" in warnings[0]
