"""On two ranks with disks of their own: weights that are not finite, a new rate, and a notice in an evaluation."""

import math
from functools import partial
from unittest.mock import patch

import pytest

from harness.jobs.cues import digest, note, rank
from harness.jobs.recipes import build, fsdp, zero
from ray_ckpt_bridge import NotFiniteError
from tests.local_runs import LocalRun, Stopped, at, spoil, stop, unchecked

FAMILIES = {
    "fsdp": [partial(fsdp, 1, "SHARDED_STATE_DICT"), partial(fsdp, 2, "SHARDED_STATE_DICT")],
    "zero": [partial(zero, 2), partial(zero, 3)],
}


def try_weights_that_are_not_finite(run, make):
    def spoil_what_is_stored(model):
        """DeepSpeed skips the step that would spread it. ZeRO-2 stores rank 0's weights, and ZeRO-3 only masters."""
        spoil(model, rank=0 if run.trainer.is_deepspeed_enabled else -1)
        for masters in getattr(run.trainer.optimizer.optimizer, "fp32_partitioned_groups_flat", ()):
            masters.data[0] = math.nan

    with unchecked():
        run.train(make, at("step_end", 3, spoil_what_is_stored))
    rates = []
    noting = at("step_begin", None, lambda _: rates.append(run.trainer.optimizer.param_groups[0]["lr"]))
    with pytest.raises(NotFiniteError, match="Step 4 was not committed"):
        run.train(partial(make, learning_rate=0.004), noting, at("step_end", 3, spoil))
    assert rates == [0.002, 0.001]
    assert run.steps == [2, 4]


def try_a_notice_in_an_evaluation(run, make):
    (plain := make(output_dir="plain", save_strategy="no")).train()
    expected, notice = digest(plain.model), at("step_end", 2, lambda _: run.give_notice())
    with patch("ray_ckpt_bridge.engine.triggers._LONG_EVALUATION", 0), pytest.raises(Stopped):
        run.train(make, notice, at("evaluate", 2, stop))
    assert run.steps == [2]
    assert digest(run.train(make).model) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_under_sharding(job, family):
    shared = job.folder

    def work():
        for index, layout in enumerate(FAMILIES[family]):

            def make(layout=layout, **changes):
                return build(**layout(), max_steps=4, save_steps=2, **changes)

            evaluating = partial(make, eval_strategy="steps", eval_steps=2, per_device_eval_batch_size=1)
            try_weights_that_are_not_finite(LocalRun(shared / f"spoilt-{index}", "out"), make)
            try_a_notice_in_an_evaluation(LocalRun(shared / f"preempted-{index}", "out"), evaluating)
            note("tried", rank())

    assert job.submit(work).succeeded(timeout=800).notes("tried") == [0, 0, 1, 1]
