"""The tolerances, against real training whose sums are rounded in another order."""

import math
from contextlib import nullcontext

import pytest
import torch

from harness.jobs.recipes import gpt2, rows
from ray_ckpt_bridge.core.divergence import Step, compare
from ray_ckpt_bridge.state.step_probe import StepProbe

PRECISIONS = ["float32", "autocast", "bfloat16"]


def three_steps(precision, *, other_sums=False, lose_the_optimizer=False):
    """With `other_sums`, each batch goes in two halves in another order, as another kernel might add it up."""
    model = gpt2(32, 2).eval().to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    probe, steps = None, []
    for number, batch in enumerate(torch.stack([row["input_ids"] for row in rows(64)]).split(8)):
        if number == 5:
            probe = StepProbe([model], [optimizer], mixed_precision=precision == "autocast")
            if lose_the_optimizer:
                optimizer.state.clear()
        parts = batch.flip(0).split(4) if probe and other_sums else [batch]
        for part in parts:
            with torch.autocast("cpu", torch.bfloat16) if precision == "autocast" else nullcontext():
                loss = model(input_ids=part, labels=part).loss / len(parts)
            loss.backward()
            if probe:
                probe.see_loss(loss)
        optimizer.step()
        optimizer.zero_grad()
        steps += [probe.end_step()] if probe else []
    return steps


@pytest.mark.parametrize("precision", PRECISIONS)
def test_rounding_raises_no_alarm_and_a_lost_optimizer_does(precision):
    first = three_steps(precision)
    assert list(map(compare, first, three_steps(precision))) == [None] * 3

    rounded = [found for found in map(compare, first, three_steps(precision, other_sums=True)) if found]
    assert rounded
    assert all(found.is_rounding for found in rounded)

    lost = compare(first[0], three_steps(precision, lose_the_optimizer=True)[0])
    assert (lost.kind, lost.is_rounding) == ("update", False)


def test_the_first_cause_beyond_rounding_is_named_and_nan_repeats():
    step = Step("a", 2.0, [0.1], [1.0, math.nan], 0.01, 1e-7, False)
    other = step._replace(data="b", loss=3.0, rates=[0.2], weights=[2.0, 1.0])
    equal = [{}, {"data": "a"}, {"data": "a", "loss": 2.000001}, {"data": "a", "loss": 2.0, "rates": [0.1]}]
    assert [compare(step, other._replace(**same)).kind for same in equal] == [
        "data",
        "loss",
        "learning rate",
        "update",
    ]
    assert compare(step, step) is None
