"""A batch sampler that deals one order of rows to any number of ranks, from any row on."""

from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any


class ElasticBatchSampler:
    def __init__(self, sampler: Any, length: int, batch_size: int, rank: int, size: int) -> None:
        """An epoch has `length` rows: those of the sampler, cut short or filled up with its first."""
        self.sampler, self.batch_size, self.num_processes = sampler, batch_size, size  # Accelerate reads these
        self._length, self._rank = length, rank
        self.start = 0

    def __len__(self) -> int:
        return -(-(self._length - self.start) // (self.batch_size * self.num_processes))

    def __iter__(self) -> Iterator[list[int]]:
        """The last batch may be short. It is equally so on every rank, as Trainers gather what they compute per row."""
        order, size = list(self.sampler), self.num_processes
        rows = list(islice(cycle(order), self.start, self._length))
        rows += islice(cycle(order), -len(rows) % size)
        for at in range(0, len(rows), self.batch_size * size):
            share = min(self.batch_size, (len(rows) - at) // size)
            yield rows[at + self._rank * share : at + (self._rank + 1) * share]
