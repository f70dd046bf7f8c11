"""Under each strategy: weights that are not finite, and a notice in a validation."""

import math
from unittest.mock import patch

import pytest

from harness.jobs.cues import note
from harness.jobs.lightning_recipes import build, fit
from ray_ckpt_bridge import NotFiniteError
from ray_ckpt_bridge.lightning import RayTrainReportCallback
from tests.local_runs import LocalRun, Stopped, lightning_at, spoil, stop, unchecked

STRATEGIES = ["ddp", "fsdp-sharded", "zero2", "deepspeed"]


def test_under_each_strategy(job):
    shared = job.folder

    def train(run, strategy, *callbacks):
        with run.attempt():
            run.trainer = build(strategy, RayTrainReportCallback(), *callbacks, max_epochs=2)
            return fit(run.trainer)

    def try_both(strategy):
        run, steps = LocalRun(shared / f"spoilt-{strategy}", "out"), set()

        def blow_up(net):
            spoil(run.trainer.strategy.model, rank=0)
            for masters in getattr(run.trainer.optimizers[0], "fp32_partitioned_groups_flat", ()):  # what ZeRO-3 stores
                masters.data[0] = math.nan

        spoiling = lightning_at("train_batch_end", 6, blow_up)
        with unchecked():
            train(run, strategy, spoiling)
        with pytest.raises(NotFiniteError, match="Step 6 was not committed"):
            train(
                run, strategy, spoiling, lightning_at("train_batch_start", None, lambda net: steps.add(net.global_step))
            )
        assert (steps, run.steps) == ({3, 4, 5}, [3, 6])

        run = LocalRun(shared / f"preempted-{strategy}", "out")
        notice = lightning_at("validation_start", 3, lambda _: run.give_notice())
        with patch("ray_ckpt_bridge.engine.triggers._LONG_EVALUATION", 0), pytest.raises(Stopped):
            train(run, strategy, notice, lightning_at("validation_end", 3, stop))
        assert run.steps == [3]
        assert train(run, strategy) == fit(build(strategy, max_epochs=2))
        note("tried", strategy)

    done = job.submit(lambda: [*map(try_both, STRATEGIES)]).succeeded(timeout=800)
    assert done.notes("tried", rank=0) == STRATEGIES
