"""Compare a repeated step with its first run. docs/resuming.md justifies the tolerances."""

import math
from typing import NamedTuple

KINDS = ("data", "loss", "learning rate", "update")  # in the order in which one causes the next
CAUSES = {
    "data": "The dataset changed, or its order or its random draws come from something that is not saved.",
    "loss": "The data was the same, so the forward pass uses state that is not saved, such as a counter or a cache.",
    "learning rate": "The schedule changed, or something that is not saved sets the rate.",
    "update": "The data and the loss were the same, so the optimizer, a hook or a callback has unsaved state.",
}
# Relative tolerances for the loss and for the mean update, by whether any arithmetic has fewer bits than float32.
_LOSS = {False: 1e-4, True: 2e-2}
_UPDATE = {False: 1e-2, True: 0.25}


class Step(NamedTuple):
    """What one rank saw of one step."""

    data: str
    loss: float
    rates: list[float]
    weights: list[float]  # a sample, after the update
    moved: float  # how far those have come since the save, on average
    grain: float  # the relative distance between neighbouring values of their type
    coarse: bool  # whether any arithmetic has fewer bits than float32


class Difference(NamedTuple):
    kind: str
    detail: str
    is_rounding: bool = False


def compare(first: Step, again: Step) -> Difference | None:
    """The first thing that differs by more than rounding; or else the first that differs at all."""
    coarse, found = first.coarse or again.coarse, []
    if first.data != again.data:
        found.append(Difference("data", "the batch is another"))
    if not _same([first.loss], [again.loss]):
        is_near = math.isclose(first.loss, again.loss, rel_tol=_LOSS[coarse], abs_tol=_LOSS[coarse] / 100)
        found.append(Difference("loss", f"{again.loss:.8g}, not {first.loss:.8g}", is_near))
    if not _same(first.rates, again.rates):
        # A schedule gives the same rate on any hardware, but an optimizer may work it out from the gradients.
        is_near = len(first.rates) == len(again.rates) and all(
            math.isclose(a, b, rel_tol=_LOSS[coarse]) for a, b in zip(first.rates, again.rates, strict=True)
        )
        found.append(Difference("learning rate", f"{again.rates}, not {first.rates}", is_near))
    if len(first.weights) == len(again.weights) and not _same(first.weights, again.weights):
        # Not the largest: Adam blows the rounding noise of a gradient that should be zero up to a whole step.
        gaps = sorted(_gap(a, b, first.grain) for a, b in zip(first.weights, again.weights, strict=True))
        gap = gaps[len(gaps) * 7 // 8]
        detail = f"weights are off by {gap:.2g}, having moved by {first.moved:.2g}"
        found.append(Difference("update", detail, gap <= _UPDATE[coarse] * first.moved))
    return min(found, key=lambda difference: difference.is_rounding, default=None)


def _same(first: list[float], again: list[float]) -> bool:
    return repr(first) == repr(again)  # so that NaN equals NaN


def _gap(first: float, again: float, grain: float) -> float:
    if not (math.isfinite(first) and math.isfinite(again)):
        return 0 if _same([first], [again]) else math.inf
    return max(0, abs(first - again) - 2 * grain * abs(first))
