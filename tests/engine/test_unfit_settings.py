"""Settings under which a save or a resume would go wrong are named before the first step."""

import os
from pathlib import Path

import pytest
import torch

from harness.jobs import lightning_recipes, recipes
from harness.jobs.cues import note
from harness.jobs.loops import network
from ray_ckpt_bridge import Checkpointer, ConfigurationError, prepare_trainer
from ray_ckpt_bridge.lightning import RayTrainReportCallback
from ray_ckpt_bridge.upstream import deepspeed_api
from tests.job_fixtures import job, jobs  # noqa: F401
from tests.local_runs import LocalRun

DECOUPLED = {"checkpoint": {"writer": {"type": "python", "decoupled": True}}}


@pytest.mark.parametrize(
    ("config", "setting"),
    [
        ({}, None),
        ({"checkpoint": {"writer": None}, "zero_optimization": {"offload_optimizer": None}}, None),
        ({"checkpoint": {"writer": {"type": "fast"}}}, None),
        (DECOUPLED, "checkpoint.writer.decoupled"),
        ({**DECOUPLED, "zero_optimization": {"offload_optimizer": {"super_offload": True}}}, None),
        ({"datastates_ckpt": {}}, "datastates_ckpt"),
        ({"datastates_ckpt": False}, None),
    ],
)
def test_the_writers_of_deepspeed_that_return_early_are_known(config, setting):
    assert deepspeed_api.late_writer(config) == setting


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"zero_optimization": {"stage": 3, "mics_shard_size": 2}}, "ties each file to one rank"),
        ({"tensor_parallel": {"autotp_size": 2}}, "ties each file to one rank"),
        ({"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme"}}}, "NVMe"),
        ({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}, "None"),
        ({}, "None"),
    ],
)
def test_the_shards_that_cannot_be_converted_are_known(config, words):
    assert words in str(deepspeed_api.why_it_cannot_convert(config, torch.optim.AdamW(network().parameters())))


def loop(folder, config, optimizer):
    import deepspeed

    model, plain = network(), lightning_recipes.zero(2).config
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer(model.parameters()), config=plain)
    plain |= config  # only now, as that writer needs DeepSpeed's launcher and a model-parallel unit
    Checkpointer(folder, {"engine": engine}).close()


def lightning(folder, config, optimizer):
    class Module(lightning_recipes.Net):
        def configure_optimizers(self):
            return optimizer(self.parameters())

    strategy = lightning_recipes.zero(2, **config)
    trainer = lightning_recipes.build(lambda: strategy, RayTrainReportCallback(), max_steps=1, default_root_dir=folder)
    lightning_recipes.fit(trainer, Module)


def trainer(folder, config, optimizer):
    (settings := recipes.zero(2))["deepspeed"] |= config
    extras = {"optimizer_cls_and_kwargs": (optimizer, {})}
    prepare_trainer(recipes.build(output_dir=folder, max_steps=1, extras=extras, **settings)).train()


@pytest.mark.parametrize("adapter", [loop, lightning, trainer], ids=lambda each: each.__name__)
def test_every_adapter_refuses_them(job, adapter):  # noqa: F811
    nvme = {"zero_optimization": {"stage": 2, "offload_param": {"device": "nvme"}}}
    cases = {
        "checkpoint.writer.decoupled": (DECOUPLED, torch.optim.AdamW, False),
        "not this Adagrad's": ({}, torch.optim.Adagrad, True),
        "NVMe": (nvme, torch.optim.AdamW, True),
    }

    def work():
        for at, (words, (config, optimizer, is_elastic)) in enumerate(cases.items()):
            run = LocalRun(Path(os.environ["JOB_FOLDER"], str(at)), Path("disk").absolute())
            with pytest.raises(ConfigurationError, match=words), run.attempt():
                run.run.host.is_elastic = is_elastic
                adapter(str(run.disk), config, optimizer)
            note("stored", run.steps)

    assert job.run(work, workers=1).notes("stored") == [[]] * len(cases)
