"""Leave out the rows that a pass has given, and divide the rest so that every rank gets equally many.

The ranks read their shards as usual, a block in each round, and an actor tells them which rows to keep. As that comes
after all of Ray's tasks, each block is counted once however often Ray has made it.
"""

import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ....upstream import ray_data_api
from . import digests


class Given:
    """Digests, each as often as it was given."""

    def __init__(self, given: numpy.ndarray) -> None:
        self._values, self._counts = numpy.unique(given, return_counts=True)

    def __len__(self) -> int:
        return int(self._counts.sum())

    def filter(self, block: numpy.ndarray) -> numpy.ndarray:
        """The indices of the rows to keep. Each of the others lowers its count."""
        if not len(self._values):
            return numpy.arange(len(block))
        order = numpy.argsort(block, kind="stable")
        rows = block[order]
        at = numpy.searchsorted(self._values, rows).clip(max=len(self._values) - 1)
        copies_before = numpy.arange(len(rows)) - numpy.searchsorted(rows, rows)
        was_given = (self._values[at] == rows) & (copies_before < self._counts[at])
        numpy.subtract.at(self._counts, at[was_given], 1)
        return numpy.sort(order[~was_given])


class Piece(NamedTuple):
    block: Any  # a reference
    start: int
    stop: int


class Assignment(NamedTuple):
    pieces: list[Piece]
    may_read: bool
    unmet: int | None  # in the last round, the number of given rows that did not come


class Balancer:
    """Each rank calls it from a thread of its own. Ranks that each read the whole dataset keep their own rows."""

    def __init__(self, size: int, is_split: bool) -> None:
        self._size, self._is_split, self._lock = size, is_split, threading.Lock()
        self._joined, self._round = threading.Barrier(size, self._count), threading.Barrier(size, self._assign)
        self._offers: list[Any] = [None] * size
        self._pools: list[list[Piece]] = [[]] * size if is_split else [[] for _ in range(size)]
        self._read, self._largest = [0] * size, 0

    def join(self, rank: int, given: numpy.ndarray) -> None:
        self._offers[rank] = given
        self._joined.wait()

    def _count(self) -> None:
        shares = self._offers
        self._given = [Given(digests.concatenated(shares))] * self._size if self._is_split else [*map(Given, shares)]

    def filter(self, rank: int, block: numpy.ndarray) -> numpy.ndarray:
        with self._lock:
            self._read[rank], self._largest = self._read[rank] + len(block), max(self._largest, len(block))
            return self._given[rank].filter(block)

    def exchange(self, rank: int, kept: Piece | None, is_done: bool) -> Assignment:
        self._offers[rank] = kept, is_done
        self._round.wait()
        return self._assignments[rank]

    def _assign(self) -> None:
        pools, ranks = self._pools, range(self._size)
        for pool, (kept, _) in zip(pools, self._offers, strict=True):
            pool += [kept] if kept else []
        count = _rows(pools[0]) // self._size if self._is_split else min(map(_rows, pools))
        shares = [_take(pool, count) for pool in pools]
        reading = {rank for rank in ranks if not self._offers[rank][1]}
        if self._is_split:  # a rank that read far ahead would make Ray hold the others' blocks
            limit = min((self._read[rank] for rank in reading), default=0) + self._largest
            may_read = [rows <= limit for rows in self._read]
        else:
            if any(not pools[rank] for rank in ranks if rank not in reading):
                pools = self._pools = [[] for _ in ranks]  # one has run out, so the others can be given no more
            may_read = [not pool for pool in pools]
        unmet = None
        if not reading:
            unmet, self._given = max(map(len, self._given[: 1 if self._is_split else None])), []
        self._assignments = [Assignment(shares[rank], may_read[rank] and rank in reading, unmet) for rank in ranks]


def _rows(pool: list[Piece]) -> int:
    return sum(piece.stop - piece.start for piece in pool)


def _take(pool: list[Piece], count: int) -> list[Piece]:
    taken = []
    while count:
        block, start, stop = pool[0]
        end = min(stop, start + count)
        taken.append(Piece(block, start, end))
        pool[:1], count = [Piece(block, end, stop)] if end < stop else [], count - (end - start)
    return taken


def start(size: int, is_split: bool) -> tuple[str, Any]:
    """A balancer on this node, and its name. It lives as long as this process holds it."""
    name, here = f"ray-ckpt-{uuid.uuid4().hex}", ray.get_runtime_context().get_node_id()
    options = {
        "num_cpus": 0,
        "max_concurrency": size,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(here, False),
    }
    return name, ray.remote(Balancer).options(name=name, **options).remote(size, is_split)


class BalancedReader:
    """One rank's side."""

    def __init__(self, ask: Callable[..., Any], column: str | None) -> None:
        """`ask` calls a method of the balancer for this rank."""
        self._ask, self._column = ask, column
        self.unmet: int | None = None

    def filter(self, blocks: Iterator[Any]) -> Iterator[Any]:
        """All ranks get blocks of the same sizes, so they need the next at the same batch and none waits in vain."""
        may_read, is_done = True, False
        while self.unmet is None:
            block, kept = next(blocks, None) if may_read else (), None
            if block is None:
                is_done = True
            elif len(block) and len(indices := self._ask("filter", digests.of_block(block, self._column))):
                kept = Piece(ray.put(ray_data_api.rows_of(block, indices)), 0, len(indices))
            pieces, may_read, self.unmet = self._ask("exchange", kept, is_done)
            if pieces:
                yield ray_data_api.joined((ray.get(block), start, stop) for block, start, stop in pieces)
