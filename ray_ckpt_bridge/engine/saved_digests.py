"""The digests of what the framework saves, which each manifest holds and each resume compares."""

from collections.abc import Callable
from typing import Any

import torch

from ..cluster.group import Group
from ..core import layouts
from ..state import digests
from .parts import Job, Part, Start


class SavedDigests(Part):
    def __init__(self, group: Group, job: Job) -> None:
        self._group, self._job = group, job

    def _read(self, **options: Any) -> Callable[[], digests.Digests]:
        job = self._job
        return digests.of(job.modules(), job.loaded_optimizers(), job.loaded_schedulers() | job.scalers(), **options)

    def of_a_save(self, copy_of: Callable[[torch.Tensor], torch.Tensor | None]) -> Callable[[], digests.Digests]:
        """During its pause. The result is for the background."""
        with self._group.together():
            return self._read(copy_of=copy_of)

    def differences(self, start: Start) -> dict[str, str | None]:
        saved, rank = start.manifest.state.get(layouts.DIGESTS, {}), self._group.rank
        found: dict[str, str | None] = {}
        for name, now in self._read()().items() if saved else ():
            each = saved.get(name, [])
            first = each[0] if len(each) == 1 else each[rank] if len(each) == self._group.size else None
            is_resharded = start.manifest.world_size != self._group.size and len(each) != 1
            if first and not is_resharded and first.partition(":")[0] == now.partition(":")[0]:
                found[name] = None if first == now else name
        return found


def of_all_ranks(ranks: list[digests.Digests]) -> dict[str, list[str | None]]:
    """For the manifest. Replicas have one digest between them."""
    found = {name: [own.get(name) for own in ranks] for name in ranks[0]}
    return {name: each[:1] if len({*each}) == 1 else each for name, each in found.items()}
