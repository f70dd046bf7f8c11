"""Let a changed learning rate, weight decay or other setting of an optimizer apply after a resume.

Loading puts the saved settings back, and a scheduler has moved those. So each save records the settings as the job
built them, and a resume compares its own with that record.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import torch

from ..upstream import torch_api

KEY = "hyperparameters"  # in a manifest's state
Settings = list[list[dict[str, Any]]]  # by optimizer and group
_SCHEDULED = ("max_lrs", "min_lrs", "eta_min")  # the rates that only a scheduler holds, for each group or for all


class Change(NamedTuple):
    optimizer: int
    group: int
    name: str
    old: Any
    new: Any

    def is_in(self, settings: Settings) -> bool:
        """A rank that holds another part of the model may have built another optimizer."""
        groups = settings[self.optimizer] if self.optimizer < len(settings) else []
        return self.group < len(groups) and groups[self.group].get(self.name) == self.new

    def __str__(self) -> str:
        return f"{self.name} {self.old} -> {self.new}"


def as_built(optimizers: Iterable[Any], schedulers: Iterable[Any]) -> Settings:
    """Call it before anything is loaded. The learning rate is the one that the schedule starts from."""
    found, schedulers = [], list(schedulers)
    for optimizer in map(torch_api.innermost, optimizers):
        groups = []
        for index, group in enumerate(optimizer.param_groups):
            values = {**group, "lr": group.get("initial_lr", group.get("lr")), "initial_lr": None, "params": None}
            for scheduler in _schedulers_of(optimizer, schedulers):
                values |= {name: _of_group(scheduler, name, index) for name in _SCHEDULED if name in vars(scheduler)}
            groups.append({name: each for name, value in values.items() if (each := _numbers(value)) is not None})
        found.append(groups)
    return found


def changes(first: Settings, now: Settings) -> list[Change]:
    return [
        Change(optimizer, group, name, old[name], value)
        for optimizer, pair in enumerate(zip(first, now, strict=False))
        for group, (old, new) in enumerate(zip(*pair, strict=False))
        for name, value in new.items()
        if old.get(name, value) != value
    ]


def apply(changed: Iterable[Change], optimizers: Iterable[Any], schedulers: Iterable[Any]) -> None:
    """Call it once the optimizers and the schedulers are loaded."""
    inner, schedulers = [*map(torch_api.innermost, optimizers)], list(schedulers)
    floors = [_floor(_schedulers_of(optimizer, schedulers)) for optimizer in inner]
    for (at, index), each in groupby(changed, lambda change: (change.optimizer, change.group)):
        by_name = {change.name: change for change in each}
        _apply_to(inner[at].param_groups[index], index, _schedulers_of(inner[at], schedulers), by_name, floors[at])


def snapshot(optimizers: Iterable[Any], schedulers: Iterable[Any]) -> Callable[[], None]:
    """Returns a function that puts the optimizers' settings and the schedulers back as they are now."""
    inner = [*map(torch_api.innermost, optimizers)]
    settings = [[_copied(group, "params") for group in each.param_groups] for each in inner]
    attributes = [(each, _copied(vars(each))) for outer in schedulers for each in _unwrapped(outer)]

    def put_back() -> None:
        for optimizer, groups in zip(inner, settings, strict=True):
            for group, values in zip(optimizer.param_groups, groups, strict=False):
                for name, value in values.items():
                    _set(group, name, value)
        for scheduler, values in attributes:
            vars(scheduler).update(_copied(values))

    return put_back


def _copied(values: dict[str, Any], without: str = "") -> dict[str, Any]:
    def copied(value: Any) -> Any:
        return value.clone() if torch.is_tensor(value) else list(value) if type(value) is list else value

    return {name: copied(value) for name, value in values.items() if name != without}


def _apply_to(
    group: dict[str, Any], index: int, schedulers: list[Any], changed: dict[str, Change], old_floor: float
) -> None:
    for name, (*_, old, new) in changed.items():
        if name in _SCHEDULED:
            for scheduler in schedulers:
                _set_for_group(scheduler, name, index, new)
        elif isinstance(new, list):  # a scheduler may move one of the betas
            group[name] = tuple(now if a == b else b for now, a, b in zip(group[name], old, new, strict=False))
        elif name != "lr":
            _set(group, name, new)
    if changed.keys().isdisjoint(["lr", *_SCHEDULED]):
        return

    # The rate moves to the same point of the new schedule.
    old = new = float(group.get("initial_lr", group["lr"]))
    if "lr" in changed:
        *_, old, new = changed["lr"]
        if "initial_lr" in group:
            _set(group, "initial_lr", new)
        for scheduler in schedulers:
            _set_for_group(scheduler, "base_lrs", index, new)
    only, floor = schedulers[0] if len(schedulers) == 1 else None, _floor(schedulers)
    if isinstance(only, torch.optim.lr_scheduler.LambdaLR):
        rate = new * only.lr_lambdas[index](only.last_epoch)
    elif only and type(only).__module__.startswith("deepspeed."):
        rate = only.get_lr()[index]
    else:
        share = (float(group["lr"]) - old_floor) / (old - old_floor) if old != old_floor else 1
        rate = floor + share * (new - floor)
    _set(group, "lr", rate)
    for scheduler in schedulers:
        _set_for_group(scheduler, "_last_lr", index, rate)


def _floor(schedulers: list[Any]) -> float:
    """The rate that a cosine schedule decays to."""
    return max((vars(each).get("eta_min", 0) for each in schedulers), default=0)


def _schedulers_of(optimizer: Any, schedulers: list[Any]) -> list[Any]:
    return [each for outer in schedulers for each in _unwrapped(outer) if torch_api.innermost(each) is optimizer]


def _unwrapped(scheduler: Any) -> Iterator[Any]:
    """The scheduler inside Accelerate's wrapper, and all that it chains."""
    scheduler = getattr(scheduler, "scheduler", scheduler)
    if scheduler is not None:
        yield scheduler
        for each in getattr(scheduler, "_schedulers", ()):
            yield from _unwrapped(each)


def _of_group(scheduler: Any, name: str, index: int) -> Any:
    value = vars(scheduler)[name]
    return (value[index] if index < len(value) else None) if isinstance(value, list) else value


def _set_for_group(scheduler: Any, name: str, index: int, new: Any) -> None:
    if isinstance(value := vars(scheduler).get(name), list):
        value[index : index + 1] = [new]
    elif value is not None:
        setattr(scheduler, name, new)


def _set(group: dict[str, Any], name: str, new: Any) -> None:
    if isinstance(old := group.get(name), torch.Tensor):  # a captured CUDA graph reads this very tensor
        old.copy_(torch.as_tensor(new, dtype=old.dtype))
    else:
        group[name] = new


def _numbers(value: Any) -> Any:
    """A finite number or several, as JSON gives them back. None for anything else."""
    if isinstance(value, list | tuple):
        return None if None in (each := [*map(_numbers, value)]) else each
    if hasattr(value, "item") and getattr(value, "ndim", 1) == 0:
        value = value.item()
    return value if type(value) in (int, float) and abs(value) < float("inf") else None
