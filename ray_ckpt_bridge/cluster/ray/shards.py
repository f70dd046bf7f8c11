"""Ray Data shards that leave out, after a resume, the rows that their pass has given."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from weakref import WeakSet

import ray.train
from torch.utils.data import IterableDataset

from ...core import layouts
from ...core.log import logger
from ...upstream import ray_data_api
from ..run import Run, current_run
from .rows import record
from .rows.shard import Shard

__all__ = ["Shard", "are_recorded_in", "follow", "get_dataset_shard", "load", "save"]

_latest: "_Shards | None" = None


def get_dataset_shard(dataset_name: str = "train") -> Any:
    """Ray's shard, for a loop that trains on it. A resume then gives each row of the pass once, in any order."""
    shard = ray.train.get_dataset_shard(dataset_name)
    if run := current_run():
        _of(run).name(dataset_name)
    return shard


def follow(run: Run, loader: Any) -> Shard | None:
    """Record the passes over a loader that is trained on. None unless it is an iterable of one of the job's shards."""
    return _of(run).follow(loader)


def save(run: Run, folder: Path) -> None:
    _of(run).save(folder)


def load(run: Run, folder: Path | None) -> None:
    _of(run).load(folder)


def are_recorded_in(folder: Path) -> bool:
    """Whether the steps after this checkpoint may get other rows than in their first run."""
    return not all(map(record.is_ordered, (folder / layouts.ROW_IDS).glob("*")))


def _of(run: Run) -> "_Shards":
    global _latest
    if _latest is None or _latest.run is not run:
        _latest = _Shards(run)
    if run.host.datasets():
        ray_data_api.intercept(_latest.begin)
    return _latest


class _Shards:
    """A shard's passes are those over the iterables that `follow` was given, so that an evaluation gets all rows.

    If it was given none in this stage, they are all passes over "train", and over a shard of `get_dataset_shard`.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self._shards: dict[str, Shard] = {}
        self._named: set[str] = {"train"}
        self._followed: WeakSet[Any] = WeakSet()
        self._stages: dict[str | None, int] = {}  # of each shard's latest `follow`; under None, of another stream's
        self._unrecorded: Path | None = None  # the loaded checkpoint, if it may lack the record of a shard
        self._warned: set[tuple[str, str]] = set()

    def _shard(self, name: str) -> Shard:
        if name not in self._shards:
            self._shards[name] = Shard(self.run, name)
            self._shards[name].load(self._unrecorded)
        return self._shards[name]

    def _name_of(self, iterable: Any) -> str | None:
        iterator = ray_data_api.iterator_of(iterable) if ray_data_api.is_data_shard(iterable) else None
        taken = self.run.host.datasets() if iterator is not None else {}
        return next((name for name in taken if taken[name] is iterator), None)

    def name(self, name: str) -> None:
        self._named.add(name)
        self._shard(name)

    def follow(self, loader: Any) -> Shard | None:
        name = self._name_of(loader)
        if name is None:
            if _may_wrap_a_shard(loader):
                self._stages[None] = self.run.stage
            return None
        self._followed.add(loader)
        self._stages[name] = self.run.stage
        return self._shard(name)

    def save(self, folder: Path) -> None:
        for name, shard in self._shards.items():
            shard.save(folder)
            is_direct = name not in self._stages and not shard.is_in_a_pass
            if is_direct and ray_data_api.is_being_read(self.run.host.datasets().get(name)):
                self._warn(name, "is in a pass that began before the resume", "Call iter() on it after resume()")

    def load(self, folder: Path | None) -> None:
        paths = [*(folder / layouts.ROW_IDS).glob("*")] if folder else []
        stored = {unquote(path.name) for path in paths}
        # Beside a record of this release, a shard that has none had not been read.
        self._unrecorded = None if any(map(record.is_in, paths)) else folder
        for name in (stored | self._named | self._shards.keys()) & self.run.host.datasets().keys():
            self._shard(name).load(folder if name in stored else self._unrecorded)

    def begin(self, iterable: Any) -> Iterator[Any] | None:
        if (name := self._name_of(iterable)) is None:
            return None
        if iterable not in self._followed:
            if name not in self._named or self._stages.get(name) == self.run.stage:
                return None
            if self._stages.get(None) == self.run.stage:
                # That stream finds its own place, and would lose rows if a shard inside it did so too.
                self._shards.pop(name, None)
                remedy = "Train on what iter_torch_batches() returns, with any changes in its collate_fn"
                self._warn(name, "is read inside or beside another stream", remedy)
                return None
        return self._shard(name).read(iterable)

    def _warn(self, name: str, cause: str, remedy: str) -> None:
        if self.run.host.rank == 0 and (name, cause) not in self._warned:
            self._warned.add((name, cause))
            logger.warning(
                f"The shard {name!r} {cause}, so its rows are not recorded, and a resume may train on some twice and "
                f"on others never. {remedy}."
            )


def _may_wrap_a_shard(loader: Any) -> bool:
    data = getattr(loader, "dataset", loader)
    return isinstance(data, IterableDataset) or (isinstance(data, Iterable) and not hasattr(data, "__getitem__"))
