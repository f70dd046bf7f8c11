"""A run's progress in rows, which stands whatever the number of workers and the batch."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple


class Split(NamedTuple):
    """How the rows of one step are spread."""

    rows: int  # of one forward pass
    accumulation: int
    replicas: int

    @property
    def batch(self) -> int:
        return self.rows * self.accumulation * self.replicas

    def epoch_rows(self, length: int, *, drop_last: bool) -> int:
        """An epoch ends with a whole pass on every replica: its first rows fill that, unless it is dropped."""
        width = self.rows * self.replicas
        if drop_last:
            return length // width * width
        return length if self.replicas == 1 else _steps(length, width) * width


class Position(NamedTuple):
    epoch: int
    rows: int  # of that epoch; of the whole run where the data has no length


@dataclass(frozen=True)
class Batching:
    """Each `length` is the rows of an epoch, or None where the data does not say."""

    first: Split  # decides what an epoch holds, and the schedule counts its steps
    meant: Split  # the user's arguments, and the workers that they were first used on
    now: Split
    counted_in: int  # the batch that the run had when max_steps was set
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
        """Arguments that give a worker other rows in a step were changed on purpose, and hold as they stand."""
        is_same = given.rows * given.accumulation == self.meant.rows * self.meant.accumulation
        return given._replace(replicas=self.meant.replicas) if is_same else given

    def for_job(self, given: Split, step: int, length: int | None, *, new_max_steps: bool) -> "Batching":
        """From `step` on, with the accumulation that comes nearest to the batch that is meant."""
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
        """Where the schedule stands."""
        return position.epoch * _steps(length or 0, self.first.batch) + position.rows / self.first.batch


def _steps(rows: int, batch: int) -> int:
    return max(0, -(-rows // batch))


def _after(start: Position, steps: int, batch: int, length: int | None) -> Position:
    if not length or steps < (rest := _steps(length - start.rows, batch)):
        return Position(start.epoch, start.rows + steps * batch)
    epochs, within = divmod(steps - rest, _steps(length, batch))
    return Position(start.epoch + 1 + epochs, within * batch)
