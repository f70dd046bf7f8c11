"""Move the pieces of flattened weights and moments from one division among ranks to another."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..core.units import some
from ..upstream.deepspeed_api import Flat, Shard


class _Piece(NamedTuple):
    rank: int
    flat: int
    offset: int  # in that flat tensor
    values: range  # of the weight


def fill(new: Shard, saved: Mapping[int, Shard], group: Any, progress: Callable[[], None]) -> Any:
    """Collective, in host memory. Each saved shard is given by one rank. Returns the `settings` of the first."""
    gathered: list[Any] = [None] * group.size()
    dist.all_gather_object(gathered, (new, {rank: _outline(shard) for rank, shard in saved.items()}), group)
    old = dict(sorted(pair for _, shards in gathered for pair in shards.items()))
    readers = {rank: reader for reader, (_, shards) in enumerate(gathered) for rank in shards}
    now = {rank: shard for rank, (shard, _) in enumerate(gathered)}
    sources, targets = _pieces(old), _pieces(now)
    if differing := {name for name, *_ in _sizes(old, sources) ^ _sizes(now, targets)}:
        raise ValueError(f"the job and the checkpoint differ in {some(sorted(differing))}")
    _allocate(new, old)

    me, requests = group.rank(), []
    tags: Counter[tuple[int, int]] = Counter()
    for name in sorted(targets):
        pairs = [(source, target) for source in sources[name] if source.rank in saved for target in targets[name]]
        pairs += [(source, target) for target in targets[name] if target.rank == me for source in sources[name]]
        for source, target in sorted({*pairs}, key=lambda pair: (pair[0].rank, pair[1].rank)):
            both = range(max(source.values.start, target.values.start), min(source.values.stop, target.values.stop))
            reader = readers[source.rank]
            for key in sorted(old[source.rank].flats[source.flat].tensors) if both else ():
                tags[reader, target.rank] += 1
                tag = tags[reader, target.rank]
                if reader != me:
                    requests.append(dist.irecv(_part(new, target, key, both), reader, group, tag))
                elif target.rank != me:
                    requests.append(dist.isend(_part(saved[source.rank], source, key, both), target.rank, group, tag))
                else:
                    _part(new, target, key, both).copy_(_part(saved[source.rank], source, key, both))
    for request in requests:
        request.wait()
        progress()
    return old[0].settings


def _outline(shard: Shard) -> Shard:
    """With no values in its tensors."""
    flats = [
        replace(flat, tensors={key: each.new_empty(0) for key, each in flat.tensors.items()}) for flat in shard.flats
    ]
    return replace(shard, flats=flats)


def _pieces(shards: Mapping[int, Shard]) -> dict[str, list[_Piece]]:
    """Of each weight. They follow each other in the order of the ranks."""
    found: dict[str, list[_Piece]] = defaultdict(list)
    for rank, shard in shards.items():
        for index, flat in enumerate(shard.flats):
            for name, (offset, count) in flat.weights.items():
                start = found[name][-1].values.stop if found[name] else 0
                found[name].append(_Piece(rank, index, offset, range(start, start + count)))
    return found


def _sizes(shards: Mapping[int, Shard], pieces: dict[str, list[_Piece]]) -> set[tuple[str, int, int | str]]:
    return {(name, last.values.stop, shards[last.rank].flats[last.flat].group) for name, (*_, last) in pieces.items()}


def _allocate(new: Shard, old: Mapping[int, Shard]) -> None:
    """Each flat tensor gets the kinds of state, and the step count, that its group had."""
    groups: dict[int | str, Flat] = {}
    for flat in (flat for shard in old.values() for flat in shard.flats if flat.weights):
        if groups.setdefault(flat.group, flat).tensors.keys() != flat.tensors.keys():
            raise ValueError(f"only a part of group {flat.group} has been trained")
    for flat in new.flats:
        like = groups[flat.group]
        flat.tensors = {key: each.new_zeros(flat.size) for key, each in like.tensors.items()}
        flat.step = like.step.clone() if torch.is_tensor(like.step) else like.step


def _part(shard: Shard, piece: _Piece, key: str, values: range) -> torch.Tensor:
    whole = shard.flats[piece.flat].tensors[key]
    return whole.narrow(0, piece.offset + values.start - piece.values.start, len(values)).view(torch.uint8)
