"""Compare a repeated step with its first run. docs/state.md gives the tolerances."""

import math
from statistics import median
from typing import Any, NamedTuple

KINDS = ("data", "loss", "learning rate", "update")  # in the order in which one causes the next
CAUSES = {
    "data": "The dataset changed, or its order or its random draws come from something that is not saved.",
    "loss": "The data was the same, so the forward pass uses state that is not saved, such as a counter or a cache.",
    "learning rate": "The schedule changed, or something that is not saved sets the rate.",
    "update": "The data and the loss were the same, so an optimizer, a hook or a callback has state that is not saved.",
}
# Relative tolerances for the loss and for the mean update, by whether any arithmetic has fewer bits than float32.
# 1e-4 is about 800 of float32's last bits, and 2e-2 is under 3 of bfloat16's.
_LOSS = {False: 1e-4, True: 2e-2}
_UPDATE = {False: 1e-2, True: 0.25}
_SCHEDULED = 1e-12  # for a rate that a schedule works out, which only another libm could change
_NOISE = 0.01  # of the usual size of a gradient, below which a tensor's may be nothing but rounding


class Step(NamedTuple):
    """What one rank saw of one step."""

    data: str
    loss: float
    rates: list[float]
    weights: list[float]  # a sample, after the update
    moved: float  # how far those have come since the save, on average
    grain: float  # the relative distance between neighbouring values of their type
    coarse: bool  # whether any arithmetic has fewer bits than float32
    # For each sampled tensor: its name, how many of the weights are its, how far they moved, and its gradient's size.
    tensors: Any = ()
    is_adaptive: bool = True  # whether an optimizer may work the rates out from the gradients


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
    if not _same(first.rates, rates := again.rates):
        tolerance = _LOSS[coarse] if again.is_adaptive else _SCHEDULED
        is_near = len(first.rates) == len(rates) and all(
            math.isclose(a, b, rel_tol=tolerance) for a, b in zip(first.rates, rates, strict=True)
        )
        found.append(Difference("learning rate", f"{rates}, not {first.rates}", is_near))
    names = [[each[:2] for each in map(list, step.tensors)] for step in (first, again)]
    if names[0] == names[1] and len(first.weights) == len(again.weights) and not _same(first.weights, again.weights):
        found.append(_compare_weights(first, again, _UPDATE[coarse]))
    return min(found, key=lambda difference: difference.is_rounding, default=None)


def _compare_weights(first: Step, again: Step, tolerance: float) -> Difference:
    """Never by the largest gap: Adam blows the rounding noise of a gradient that should be zero up to a whole step."""
    gaps, at = [_gap(a, b, first.grain) for a, b in zip(first.weights, again.weights, strict=True)], 0
    usual = median([size for *_, size in first.tensors if size is not None] or [0])
    for name, count, moved, size in first.tensors:
        gap, at = median(gaps[at : at + count]), at + count
        is_noise = moved < _NOISE * first.moved if size is None else size < _NOISE * usual
        if gap > tolerance * (max(moved, first.moved) if is_noise else moved) and (size is None or not is_noise):
            return Difference("update", f"{name} is off by {gap:.2g}, having moved by {moved:.2g}")
    gap = sorted(gaps)[len(gaps) * 7 // 8]
    detail = f"weights are off by {gap:.2g}, having moved by {first.moved:.2g}"
    return Difference("update", detail, gap <= tolerance * first.moved)


def _same(first: list[float], again: list[float]) -> bool:
    return repr(first) == repr(again)  # so that NaN equals NaN


def _gap(first: float, again: float, grain: float) -> float:
    if not (math.isfinite(first) and math.isfinite(again)):
        return 0 if _same([first], [again]) else math.inf
    return max(0, abs(first - again) - 2 * grain * abs(first))
