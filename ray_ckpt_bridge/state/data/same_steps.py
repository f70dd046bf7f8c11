"""Give another number of ranks the batches that the first ranks' `DistributedSampler`s made, step by step.

A step's batches go to the ranks as they were. If they do not fill every rank's accumulation, the largest are split, and
each part's loss is weighted by its share of the rows. So the mean over a step's rows stays what it was.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import cycle, islice
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ...core.batching import Split
from .. import classes


def can_be_split_anew(loader: Any) -> bool:
    """Not if a subclass has an order of its own."""
    if not (isinstance(loader, DataLoader) and isinstance(loader.batch_sampler, BatchSampler) and loader.batch_size):
        return False
    home = next(kind for kind in type(loader.sampler).__mro__ if "__iter__" in vars(kind))
    return isinstance(loader.sampler, DistributedSampler) and (
        classes.is_framework(home) or classes.package(home) == "torchdata"
    )


class _Piece(NamedTuple):
    batch: int  # among those of its step
    start: int
    stop: int
    share: float  # of that batch's loss; 0 for a piece that only keeps a rank in step


class SameSteps:
    """A batch sampler."""

    def __init__(self, loader: Any, first: Split, accumulation: int, rank: int, size: int) -> None:
        self._loader, self.sampler, self._first = loader, loader.sampler, first
        self._accumulation, self._rank, self._size = accumulation, rank, size
        total = len(self.sampler.dataset)
        # Of each first rank.
        self._rows = total // first.replicas if self.sampler.drop_last else -(-total // first.replicas)
        self._rows -= self._rows % first.rows if loader.drop_last else 0
        self._steps = -(-self._rows // (first.rows * first.accumulation))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        own, vars(self._loader)["batch_sampler"] = self._loader.batch_sampler, self
        try:
            yield
        finally:
            vars(self._loader)["batch_sampler"] = own

    def _spans(self, step: int) -> list[range]:
        """Of the rows of each first rank, for each batch that it had in this step."""
        rows, count = self._first.rows, self._first.accumulation
        starts = range(step * rows * count, min((step + 1) * rows * count, self._rows), rows)
        return [range(start, min(start + rows, self._rows)) for start in starts]

    def _pieces(self, step: int) -> tuple[_Piece, ...]:
        """This rank's."""
        sizes = tuple(len(span) for span in self._spans(step) for _ in range(self._first.replicas))
        return _split_batches(sizes, self._size)[self._rank :: self._size]

    def __len__(self) -> int:
        return self._steps and (self._steps - 1) * self._accumulation + len(self._pieces(self._steps - 1))

    def __iter__(self) -> Iterator[list[Any]]:
        whole, replicas = copy.copy(self.sampler), self._first.replicas
        whole.num_replicas, whole.rank, whole.num_samples = 1, 0, len(whole.dataset)
        whole.total_size = whole.num_samples
        order = list(islice(cycle(list(whole)), self._rows * replicas))
        for step in range(self._steps):
            batches = [
                order[rank + span.start * replicas : span.stop * replicas : replicas]
                for span in self._spans(step)
                for rank in range(replicas)
            ]
            yield from (batches[piece.batch][piece.start : piece.stop] for piece in self._pieces(step))

    def weight(self, batch: int) -> float:
        """Of the loss of that batch of an epoch, which the framework divides by the ranks and the accumulation."""
        step, at = divmod(batch, self._accumulation)
        pieces, first = self._pieces(step), self._first
        share = pieces[at].share if at < len(pieces) else 1
        return share * self._size * self._accumulation / (first.replicas * first.accumulation)


@cache
def _split_batches(sizes: tuple[int, ...], ranks: int) -> tuple[_Piece, ...]:
    spans = [(batch, 0, size) for batch, size in enumerate(sizes)]
    while len(spans) % ranks and (largest := max(spans, key=lambda span: span[2] - span[1]))[2] - largest[1] > 1:
        (batch, start, stop), at = largest, spans.index(largest)
        spans[at : at + 1] = [(batch, start, middle := (start + stop + 1) // 2), (batch, middle, stop)]
    pieces = [_Piece(batch, start, stop, (stop - start) / sizes[batch]) for batch, start, stop in spans]
    return (*pieces, *[_Piece(0, 0, 1, 0.0)] * (-len(pieces) % ranks))
