"""`fit(weights_only=True)` under each strategy, most of which Lightning alone would load without that limit."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from harness.jobs.cues import note, rank
from harness.jobs.lightning_recipes import Net, build, fit, pl
from harness.second_device import as_under_nccl
from ray_ckpt_bridge import ConfigurationError, ResumeError
from ray_ckpt_bridge.cluster.hosts.local import LocalHost
from ray_ckpt_bridge.cluster.run import hosted_by
from ray_ckpt_bridge.lightning import RayTrainReportCallback, prepare_trainer
from tests.state.test_stored_code import MakesAFolder

STRATEGIES = ["fsdp-full", "fsdp-sharded", "deepspeed", "zero2"]


class Stop(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 3:
            raise InterruptedError


class WithCode(Net):
    """In the optimizer's settings, which lie among the shards."""

    def on_train_start(self):
        self.trainer.optimizers[0].param_groups[0]["own"] = MakesAFolder(Path(os.environ["JOB_FOLDER"], f"{rank()}"))


def train(run, strategy, *callbacks, **options):
    host = LocalHost(Path(os.environ["JOB_FOLDER"], "runs", run))
    ours = RayTrainReportCallback(checkpoint_frequency=9, every_n_train_steps=2, background=False)
    trainer = prepare_trainer(build(strategy, *callbacks, ours, max_steps=4))
    outcome = None
    try:
        with hosted_by(host), suppress(InterruptedError):
            outcome = fit(trainer, **options)
    except (ConfigurationError, ResumeError) as error:
        outcome = str(error)
    dist.barrier()
    return outcome


def work():
    for strategy in STRATEGIES:
        expected = fit(build(strategy, max_steps=4))
        with as_under_nccl() as on_the_default_group:
            train(strategy, strategy, Stop())
            resumed = train(strategy, strategy, weights_only=True)
        train(f"{strategy}-code", strategy, Stop(), module=WithCode)
        shutil.rmtree(Path(os.environ["JOB_FOLDER"], f"{rank()}"), ignore_errors=True)  # a save tries its own pickle
        note(strategy, [expected, resumed, train(f"{strategy}-code", strategy, weights_only=True)])
        note("plans", on_the_default_group)
    note("at the save", train("refused", "ddp", module=WithCode, weights_only=True))


def test_it_resumes_exactly_or_refuses_the_code_and_plans_its_shards_on_the_cpu(job):
    done = job.run(work)

    for strategy in STRATEGIES:
        for expected, resumed, refusal in done.notes(strategy):
            assert resumed == expected, strategy
            assert "weights_only=True" in refusal and "mkdir" in refusal, strategy
    assert {"was not stored" in each and "mkdir" in each for each in done.notes("at the save")} == {True}
    assert not any((job.folder / name).exists() for name in "01")
    assert {each for plans in done.notes("plans") for each in plans} == {False}
