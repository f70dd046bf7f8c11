"""A run's progress counted in rows, which holds for any number of workers and any batch size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any, NamedTuple


class Split(NamedTuple):
    """How the rows of one optimizer step are spread."""

    rows: int  # of one replica's forward pass
    accumulation: int
    replicas: int

    @property
    def batch(self) -> int:
        return self.rows * self.accumulation * self.replicas

    def epoch_rows(self, length: int, *, drop_last: bool) -> int:
        """Each replica gets a whole last batch: the epoch's first rows pad it, unless it is dropped."""
        width = self.rows * self.replicas
        if drop_last:
            return length // width * width
        return length if self.replicas == 1 else _steps(length, width) * width


class Position(NamedTuple):
    epoch: int
    rows: int  # of that epoch; of the whole run where the data has no length


@dataclass(frozen=True)
class Batching:
    """The splits that a run has had. Each `length` is the rows of an epoch, or None for data without a length."""

    first: Split  # decides what an epoch holds, and the schedule counts its steps
    meant: Split  # the user's arguments, and the workers that they were first used on
    now: Split
    counted_in: int  # the global batch at the time that max_steps was set
    since: int = 0  # the step from which `now` holds
    at: Position = Position(0, 0)  # noqa: RUF009

    @classmethod
    def of(cls, split: Split) -> "Batching":
        return cls(split, split, split, split.batch)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Batching":
        splits = {name: Split(*data[name]) for name in ("first", "meant", "now")}
        return cls(**{**data, **splits, "at": Position(*data["at"])})

    def intent(self, given: Split) -> Split:
        """The split that the user means by `given`. If a worker's rows per step changed, that was on purpose."""
        is_same = given.rows * given.accumulation == self.meant.rows * self.meant.accumulation
        return given._replace(replicas=self.meant.replicas) if is_same else given

    def for_job(self, given: Split, step: int, length: int | None, *, new_max_steps: bool) -> "Batching":
        """From `step` on, with the accumulation that comes nearest to the intended global batch."""
        meant = self.intent(given)
        now = given._replace(accumulation=max(1, round(meant.batch / (given.rows * given.replicas))))
        batching = replace(self, meant=meant, counted_in=meant.batch if new_max_steps else self.counted_in)
        return batching if now == self.now else replace(batching, now=now, since=step, at=self.position(step, length))

    def position(self, step: int, length: int | None) -> Position:
        return _after(self.at, step - self.since, self.now.batch, length)

    def begins_at(self, epoch: int) -> int:
        """The rows of an epoch that were trained under another split."""
        return self.at.rows if epoch == self.at.epoch else 0

    def goal(self, max_steps: int, epochs: float, length: int | None) -> Position:
        """The end of the data that was asked for."""
        if max_steps > 0 or not length:
            return _after(Position(0, 0), max_steps, self.counted_in, length)
        return _after(Position(0, 0), math.ceil(epochs * _steps(length, self.first.batch)), self.first.batch, length)

    def step_at(self, goal: Position, length: int | None) -> int:
        """The first step that reaches a position."""
        (epoch, rows), batch = self.at, self.now.batch
        if goal <= self.at or goal.epoch == epoch or not length:
            return self.since + (_steps(goal.rows - rows, batch) if goal > self.at else 0)
        whole = (goal.epoch - epoch - 1) * _steps(length, batch)
        return self.since + _steps(length - rows, batch) + whole + _steps(goal.rows, batch)

    def in_first_steps(self, position: Position, length: int | None) -> float:
        """A position in steps of the first split, which are what the learning-rate schedule counts."""
        return position.epoch * _steps(length or 0, self.first.batch) + position.rows / self.first.batch


def _steps(rows: int, batch: int) -> int:
    return max(0, -(-rows // batch))


def _after(start: Position, steps: int, batch: int, length: int | None) -> Position:
    if not length or steps < (rest := _steps(length - start.rows, batch)):
        return Position(start.epoch, start.rows + steps * batch)
    epochs, within = divmod(steps - rest, _steps(length, batch))
    return Position(start.epoch + 1 + epochs, within * batch)


class ElasticBatchSampler:
    """Splits one order of rows among any number of ranks, from the row `start` on."""

    def __init__(self, sampler: Any, length: int, batch_size: int, rank: int, size: int) -> None:
        """An epoch has `length` rows: those of the sampler, cut short or padded with its first ones."""
        self.sampler, self.batch_size, self.num_processes = sampler, batch_size, size  # Accelerate reads these
        self._length, self._rank = length, rank
        self.start = 0

    def __len__(self) -> int:
        return -(-(self._length - self.start) // (self.batch_size * self.num_processes))

    def __iter__(self) -> Iterator[list[int]]:
        """The last batch may be short, but equally so on every rank, as Trainers gather their per-row results."""
        order, size = list(self.sampler), self.num_processes
        rows = list(islice(cycle(order), self.start, self._length))
        rows += islice(cycle(order), -len(rows) % size)
        for at in range(0, len(rows), self.batch_size * size):
            share = min(self.batch_size, (len(rows) - at) // size)
            yield rows[at + self._rank * share : at + (self._rank + 1) * share]
