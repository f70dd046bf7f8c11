"""A run's checkpoints and its kept copies as one sequence, and the stages in it."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from ...core import names
from ...core.errors import ConfigurationError
from ..catalog import StoredCheckpoint


def interleaved(live: Iterable[StoredCheckpoint], kept: Iterable[StoredCheckpoint]) -> Iterator[StoredCheckpoint]:
    """Merge two sequences that are newest first. A copy comes right after its original."""
    return heapq.merge(live, kept, key=lambda found: names.order(found.name), reverse=True)


def every(live: Sequence[StoredCheckpoint], kept: Sequence[StoredCheckpoint]) -> list[StoredCheckpoint]:
    """Oldest first, originals and copies alike."""
    return [*interleaved(live[::-1], kept[::-1])][::-1]


def merged(live: Sequence[StoredCheckpoint], kept: Sequence[StoredCheckpoint]) -> list[StoredCheckpoint]:
    """Oldest first, each save once: the original, unless only a copy is usable."""
    once: dict[str, StoredCheckpoint] = {}
    for found in interleaved(live[::-1], [found for found in kept[::-1] if found.status != "incomplete"]):
        if found.folder not in once or (found.usable and not once[found.folder].usable):
            once[found.folder] = found
    return [*once.values()][::-1]


def current(live: Sequence[StoredCheckpoint], kept: Sequence[StoredCheckpoint]) -> list[StoredCheckpoint]:
    """As `merged`, without the copies that the run has been rolled back past."""
    if newest := next((found for found in live[::-1] if found.status != "incomplete" and not found.plain), None):
        kept = [found for found in kept if names.order(found.name) <= names.order(newest.name)]
    return merged(live, kept)


def comparable(newest_first: Iterable[StoredCheckpoint]) -> Iterator[StoredCheckpoint]:
    """Leave out the `plain` folders if the run also has commits or a Trainer's checkpoints."""
    remaining = iter(newest_first)
    seen: list[StoredCheckpoint] = []
    for found in remaining:
        if found.plain:
            rest = [found, *remaining]
            is_mixed = any(names.parse(each.name) or (each.manifest and not each.plain) for each in seen + rest)
            yield from (each for each in rest if not (is_mixed and each.plain))
            return
        seen.append(found)
        yield found


def stages(checkpoints: Sequence[StoredCheckpoint]) -> dict[str, range]:
    """The possible stages of each checkpoint, by name. Its neighbours bound the stage of one with no manifest."""
    known = [found.stage for found in checkpoints]
    last = max((stage for stage in known if stage is not None), default=0)

    def carried(values: list[int | None], first: int) -> list[int]:
        return [*accumulate(values, lambda before, stage: before if stage is None else stage, initial=first)][1:]

    bounds = zip(carried(known, 0), carried(known[::-1], last)[::-1], strict=True)
    spans = [range(low, high + 1) or range(last + 1) for low, high in bounds]
    return {found.name: span for found, span in zip(checkpoints, spans, strict=True)}


def of_stage(checkpoints: Sequence[StoredCheckpoint], stage: int) -> list[StoredCheckpoint]:
    possible = stages(checkpoints)
    return [found for found in checkpoints if stage in possible[found.name]]


def refuse_if_ambiguous(checkpoints: Sequence[StoredCheckpoint], step: int) -> None:
    """Each stage counts its steps from 0, so one step number can mean several checkpoints."""
    possible = stages(checkpoints)
    matching = [found for found in checkpoints if found.step == step and found.status != "incomplete"]
    if len(matching) > 1 and len({stage for found in matching for stage in possible[found.name]}) > 1:
        choices = [
            f"{found.status if found.stage is None else f'stage {found.stage}'} ({found.name})" for found in matching
        ]
        raise ConfigurationError(
            f"Step {step} is in more than one stage: {', '.join(choices)}. Choose one with --stage, or stage=."
        )
