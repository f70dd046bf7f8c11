import math

import pytest

from ray_ckpt_bridge.core import scores
from ray_ckpt_bridge.core.manifest import Manifest

HISTORY = [{"step": 2, "loss": 3.0}, {"step": 2, "eval_loss": 2.0}, {"step": 4, "loss": 1.0}]
METRICS, STEPS = scores.merge_history(HISTORY)


def test_the_newest_value_of_each_key_and_its_step():
    assert (METRICS, STEPS) == ({"step": 4, "loss": 1.0, "eval_loss": 2.0}, {"step": 4, "loss": 4, "eval_loss": 2})


def test_another_steps_evaluation_ranks_nothing():
    manifest = Manifest(5, metrics=METRICS, metric_steps=STEPS, ranking={"key": "eval_loss"})
    assert (scores.own_score(manifest, "eval_loss"), scores.own_score(manifest, "loss")) == (None, 1.0)
    assert scores.for_ray(manifest) == {"step": 4, "loss": 1.0}
    assert scores.for_ray(Manifest(5, metrics=METRICS, metric_steps=STEPS)) == METRICS


@pytest.mark.parametrize("value", [math.nan, "high", None])
def test_only_numbers_rank(value):
    assert scores.own_score(Manifest(1, metrics={"x": value}), "x") is None


@pytest.mark.parametrize(("mode", "worse"), [("min", math.inf), ("max", -math.inf)])
def test_a_tie_goes_to_the_trainers_best(mode, worse):
    def reported(best_step):
        ranking = {"key": "eval_loss", "mode": mode, "guards_best": True}
        manifest = Manifest(
            2, metrics=METRICS, metric_steps=STEPS, ranking=ranking, best_step=best_step, best_metric=2.0
        )
        return scores.for_ray(manifest)["eval_loss"]

    assert (reported(best_step=2), reported(best_step=1)) == (2.0, math.nextafter(2.0, worse))
