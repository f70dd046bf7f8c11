"""The rows that a pass has left, shared among another number of ranks."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch

from ...upstream import dataloader_api, dcp_api
from .cursor import Cursor, Record


def part_of(saved: Sequence[Record | None], rank: int, size: int) -> Record | None:
    """Rank 0's record, with this rank's part of the rows that all saved ranks had trained on."""
    if not all(each and "rows" in each for each in saved):
        return saved[0] and {key: each for key, each in saved[0].items() if key != "rows"}
    trained = [rows for each in saved if each for rows in (*each["earlier_rows"], each["rows"])]
    return {**(saved[0] or {}), "rows": trained[0][:0], "earlier_rows": trained[rank::size]}


def go_on(cursor: Cursor, saved: Sequence[Record | None], done: float, length: int, rank: int, size: int) -> int | None:
    """All ranks call it, with every saved rank's record and the part of the pass that was done.

    The cursor's next pass then gives this rank's share. Returns how many of the loader's `length` batches count as
    taken, or None if the rows are not known.
    """
    records = [each for each in saved if each and "rows" in each]
    if not cursor.has_indexes() or len(records) < len(saved):
        return None
    cursor.order_as_at(records[0])
    trained = [rows for each in records for rows in (*each["earlier_rows"], each["rows"])]
    batches = _share(cursor, torch.cat(trained).numpy(), done, rank)
    cursor.give(batches, taken := max(0, length - len(batches)), trained[rank::size])
    return taken


def _share(cursor: Cursor, trained: Any, done: float, rank: int) -> list[list[int]]:
    """Where the samplers do not give each row once, as when they draw with replacement, `done` is skipped by count."""
    [loader] = cursor.leaves
    own = [numpy.asarray(batch, dtype=numpy.int64) for batch in dataloader_api.batches_of(loader)]
    ranks = dcp_api.gather(own)
    batches = [each[at] for at in range(max(map(len, ranks))) for each in ranks if at < len(each)]
    order, size, width = numpy.concatenate(batches), len(ranks), max(map(len, batches))
    _, first = numpy.unique(order, return_index=True)
    if _repeats_early(order, size * width):
        return [batch.tolist() for batch in own[round(done * len(own)) :]]
    is_left = numpy.zeros(len(order), dtype=bool)
    is_left[first] = True  # the others are padding
    is_left &= ~numpy.isin(order, trained)
    if all(len(batch) == width for each in ranks for batch in each[:-1]):
        drops = getattr(loader.batch_sampler, "drop_last", False)
        left = _regrouped(order[is_left], width, size, drop_last=drops)
    else:  # a sampler that fills each batch to a budget
        masks = numpy.split(is_left, numpy.cumsum([*map(len, batches)])[:-1])
        left = [batch[mask] for batch, mask in zip(batches, masks, strict=True) if mask.any()]
        while len(left) % size and len(largest := left[at := max(range(len(left)), key=lambda at: len(left[at]))]) > 1:
            left[at : at + 1] = numpy.array_split(largest, 2)
    left = [batch for batch in left if len(batch)]
    left += [left[at % len(left)][:1] for at in range(-len(left) % size)]  # only if there are fewer rows than ranks
    return [batch.tolist() for batch in left[rank::size]]


def _repeats_early(order: Any, tail: int) -> bool:
    """Padding comes only in the last round."""
    return len(numpy.unique(order[:-tail])) < len(order[:-tail])


def _regrouped(rows: Any, width: int, size: int, *, drop_last: bool) -> list[Any]:
    """Each rank gets equally many batches. So that none is nearly empty, the last two rounds may share their rows."""
    rounds, rest = divmod(len(rows), width * size)
    whole = rounds if drop_last or not rest or rest >= 2 * size else max(0, rounds - 1)
    batches, tail = [*rows[: whole * width * size].reshape(-1, width)], rows[whole * width * size :]
    return batches if drop_last or not rest else [*batches, *numpy.array_split(tail, (rounds - whole + 1) * size)]
