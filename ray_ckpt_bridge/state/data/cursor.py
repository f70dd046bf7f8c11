"""The position of any loader in its data, for every adapter.

A `DataLoader` seeks, also within Ray's, Accelerate's or Lightning's wrapper. Another loader with `state_dict` goes on
from that. Anything else is replayed: its pass is read again, from the random state that each read began with.
"""

import copy
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, IterableDataset

from ...core.log import logger
from ...upstream import accelerate_api, dataloader_api, deepspeed_api
from ...upstream.patching import subclassed
from .. import generators, objects
from ..generators import HostGenerators, States
from .loader_position import LoaderTracker
from .samplers import Samplers

Record = dict[str, Any]
_READS = 4  # of the latest, whose random state a replay gets back, beside those of the workers' prefetching


class Cursor:
    """Create it before the loader's first pass. `begin` then takes the place of `iter(loader)`."""

    def __init__(
        self,
        loader: Any,
        keep_alive: Callable[[], None],
        *,
        found: HostGenerators | None = None,
        may_seek: bool = True,
        trusts_state: bool = True,
    ) -> None:
        """The caller may read one batch ahead. Without `trusts_state`, a record holds only what JSON can."""
        self.loader, self._keep_alive = loader, keep_alive
        self._source = deepspeed_api.plain_loader(loader)
        self._iter = getattr(type(self._source), "__iter__", iter)
        self.leaves = leaves = dataloader_api.leaves(self._source)
        self.generators = found or _generators_of(leaves)
        self.samplers = Samplers([self._source, *leaves])
        wrappers = self._source.flattened if hasattr(self._source, "flattened") else [self._source]
        self._fetches = accelerate_api.fetches_per_batch(wrappers[0])
        self._trackers = [
            LoaderTracker(
                each,
                self.generators,
                self._claim,
                keep_alive,
                ahead=self._fetches + 1,
                may_seek=may_seek,
                trusts_state=trusts_state,
            )
            for each in leaves
            if dataloader_api.can_be_tracked(each)
        ]
        self.tracker = self._only_tracker = self._trackers[0] if len(leaves) == len(self._trackers) == 1 else None
        self._trusts_state = trusts_state
        tracked = [each.loader for each in self._trackers]
        others = [
            each
            for each in leaves
            if trusts_state and objects.has_state_dict(each) and not any(each is t for t in tracked)
        ]
        self._goes_on_by_itself = len(others) == len(leaves) and all(map(objects.has_state_dict, wrappers))
        self._stateful = [
            *others,
            *(each.loader.dataset for each in self._trackers if each.trusts_state and not each.loader.num_workers),
        ]
        self._prefetched = _READS + sum(
            (getattr(each, "prefetch_factor", 0) or 0) * getattr(each, "num_workers", 0) for each in leaves
        )
        self._undo = ExitStack()
        self._is_reading = self.is_disturbed = self.is_over = False
        self._reads: dict[int, States] = {}  # by the number of the read
        self._kept: set[int] = set()  # the reads that began a pass of an inner loader
        self._latest: deque[Any] = deque(maxlen=1)
        self._start: Record = {}
        self.given = 0  # batches of this pass
        self.earlier_rows: list[torch.Tensor] = []  # of this pass, from before the data was split as it is now
        self.base = 0  # fetches of the inner loader that `given` does not count
        self._pending: tuple[Record, Callable[[], None]] | None = None

    def follow(self, iterate: Callable[[], Iterator[Any] | None]) -> None:
        """From now on `iter(loader)` gives what `iterate` returns, unless that is None."""
        real = type(self.loader).__iter__

        def __iter__(loader: Any) -> Iterator[Any]:
            ours = iterate() if loader is self.loader else None
            return real(loader) if ours is None else ours

        self._undo.enter_context(subclassed(self.loader, __iter__=__iter__))

    def close(self) -> None:
        self._undo.close()
        while self._trackers:
            self._trackers.pop().close()
        self.tracker = self._only_tracker = None

    def settings(self) -> list[Any]:
        """A saved position is useless once one of these has changed."""
        return [
            [type(each).__name__, *(getattr(each, name, None) for name in ("batch_size", "num_workers"))]
            for each in self.leaves
        ]

    # While training.

    def begin(self) -> Iterator[Any]:
        """A pass; or the rest of one, after `resume_at`."""
        pending, self._pending = self._pending, None
        self._reads, self._kept, self.given, self.is_disturbed, self.is_over = {}, set(), 0, False, False
        if pending:
            return self._resume(*pending)
        self.base, self.earlier_rows = 0, []
        self._start = {"samplers": self.samplers.changed(), "epochs": self._epochs()}
        if any(unused := [*map(dataloader_api.has_an_unused_iterator, self.leaves)]):  # which is not ours to seek in
            pairs = zip(self.leaves, unused, strict=True)
            self._start["unused"] = [[self._trusts_state and each.state_dict()] if has else None for each, has in pairs]
        self.tracker = None if any(unused) else self._only_tracker
        if not (self.tracker or self._goes_on_by_itself):
            self._start |= {"draws": self.generators.states(), **self._carried()}
        return self._open()

    def _open(self, ready: Iterable[Any] = ()) -> "_Pass":
        with self._reading():
            return _Pass(self, self._iter(self._source), ready)

    def _claim(self, is_restart: bool) -> bool:
        """Persistent workers are ours whoever starts them, as they will serve training too."""
        self._kept.add(self.given)
        self.is_disturbed |= is_restart and not self._is_reading
        return self._is_reading or any(each.loader.persistent_workers for each in self._trackers)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        self._is_reading = True
        try:
            yield
        finally:
            self._is_reading = False

    def read(self, iterator: Iterator[Any]) -> Any:
        if not (self.tracker or self._goes_on_by_itself):
            self._reads[self.given] = self.generators.states()
            if (old := self.given - self._prefetched) > 0 and (old not in self._kept or len(self._reads) > 64):
                self._reads.pop(old, None)
        self.is_over = True
        with self._reading():
            batch = next(iterator)
        self.is_over, self.given = False, self.given + 1
        if self._goes_on_by_itself:
            self._latest.append(batch)
        return batch

    def _epochs(self) -> list[Any]:
        return [each.epoch for each in self._counting_datasets()]

    def _counting_datasets(self) -> list[Any]:
        datasets = [getattr(each, "dataset", None) for each in self.leaves]
        return [each for each in datasets if hasattr(each, "set_epoch") and hasattr(each, "epoch")]

    def _carried(self) -> Record:
        states = [copy.deepcopy(each.state_dict()) for each in self._stateful]
        return {"workers": [each.between_passes() for each in self._trackers], "states": states}

    # The save.

    def between_passes(self, without: Collection[tuple[int, str]] = ()) -> Record:
        """What the next pass depends on, without those attributes of the samplers."""
        self.generators.search()
        samplers = self.samplers.changed(without)
        return {"draws": self.generators.states(), "samplers": samplers, "epochs": self._epochs(), **self._carried()}

    def within_the_pass(self, taken: int) -> Record | None:
        """After that many batches were trained on. None if that is not known."""
        self.generators.search()
        record = {"taken": taken, "draws": self.generators.states(), "samplers": self.samplers.changed()}
        record |= {"pass": self._start, "base": self.base}
        if self.tracker:
            position = self.tracker.position(self.base + taken * self._fetches)
            return {**record, "position": position, **self._rows(taken)} if position and not self.is_disturbed else None
        if self._goes_on_by_itself:
            return {**record, "states": self._carried()["states"], "ahead": [*self._latest][: self.given - taken]}
        return {**record, "reads": [[*pair] for pair in self._reads.items()], "given": self.given}

    def _rows(self, taken: int) -> Record:
        """The indexes that this rank has trained on in this pass, for a resume that splits the data in another way."""
        iterator = self.tracker.iterator if self.tracker and self._trusts_state and self.has_indexes() else None
        if iterator is None or (own := iterator.rows.of_the_first(self.base + taken)) is None:
            return {}
        return {"rows": torch.from_numpy(numpy.array(own, dtype=numpy.int64)), "earlier_rows": self.earlier_rows}

    def has_indexes(self) -> bool:
        if not self._only_tracker:
            return False
        inner = self._only_tracker.loader
        is_indexed = not isinstance(inner.dataset, IterableDataset) and inner.batch_sampler is not None
        return is_indexed and not accelerate_api.dispatches(self._source)

    # The resume.

    def carry(self, record: Record, old: Collection[int] | None = None) -> None:
        """From `between_passes`, but for the global generators. With `old`, only into the objects of those ids."""
        is_whole = old is None or id(self.loader) in old
        values = record.get("samplers", {})
        self.samplers.restore(
            {key: each for key, each in values.items() if is_whole or id(self.samplers.holders[key[0]]) in (old or ())}
        )
        own = {path: each for path, each in record["draws"].items() if path not in generators.GLOBAL}
        self.generators.restore(own if is_whole else self.generators.among(own, old or ()))
        if is_whole:
            self._take_up(record)

    def _take_up(self, record: Record) -> None:
        for dataset, epoch in zip(self._counting_datasets(), record.get("epochs", ()), strict=False):
            dataset.set_epoch(epoch)
        for tracker, carried in zip(self._trackers, record.get("workers", ()), strict=False):
            tracker.carried = carried
        for tracker in () if "unused" in record else self._trackers:
            dataloader_api.forget_iterator(tracker.loader)
        for each, state in zip(self._stateful, record.get("states") or (), strict=False):
            each.load_state_dict(copy.deepcopy(state))

    def resume_at(self, record: Record, then: Callable[[], None] | None = None) -> None:
        """The next `begin` goes there, and leaves the global generators as it finds them. `then` follows."""
        self._pending = record, then or (lambda: None)

    def skip(self, batches: int) -> None:
        """The next `begin` leaves out that many batches of the sampler."""
        self.resume_at({"taken": batches, "skip": batches, "draws": {}})

    def give(self, batches: list[list[int]], taken: int, earlier_rows: list[torch.Tensor]) -> None:
        """The next `begin` gives these instead of the sampler's, and counts on from `taken`."""
        self.resume_at(
            {"taken": taken, "base": -taken, "skip": 0, "batches": batches, "earlier_rows": earlier_rows, "draws": {}}
        )

    def go_on(self, taken: int, ahead: list[Any]) -> None:
        """For a loader that stands where it did by itself: the next `begin` gives `ahead` first, and then reads on."""
        self.resume_at({"taken": taken, "base": -(taken + len(ahead)) * self._fetches, "ahead": ahead, "draws": {}})

    def order_as_at(self, record: Record) -> None:
        """Put the samplers and their generators back to the start of the saved pass, which another split has made."""
        self.samplers.restore(record["pass"].get("samplers", {}))
        states = record["position"]["start"]["draws"] if "position" in record else {}
        self.generators.restore({path: each for path, each in states.items() if path not in generators.GLOBAL})

    def resume_dispatching(self, record: Record, *, is_reader: bool) -> None:
        """On another number of ranks, for which rank 0 still reads all. `record` is rank 0's."""
        position = record["position"] if is_reader else {**record["position"], "batches": 0, "ahead": [], "again": 0}
        base = record["position"]["batches"] + position["again"] - record["taken"] * self._fetches
        self.resume_at({**record, "position": position, "base": base})

    def _resume(self, record: Record, then: Callable[[], None]) -> Iterator[Any]:
        self._start, self.base = record.get("pass") or {"samplers": self.samplers.changed()}, record.get("base", 0)
        self.earlier_rows = record.get("earlier_rows", [])
        self.tracker = None if "unused" in self._start else self._only_tracker
        for leaf, unused in zip(self.leaves, self._start.get("unused", ()), strict=False):
            if unused and unused[0] and not dataloader_api.has_an_unused_iterator(leaf):
                dataloader_api.resume_loader(leaf, unused[0], [])
        self.samplers.restore(self._start.get("samplers", {}))
        self._take_up({**self._start, "states": record.get("states") or self._start.get("states")})
        arriving = self._arriving(record, then)
        if self.tracker and "skip" in record:
            self.tracker.skip(record["skip"], record.get("batches"))
        elif self.tracker and record.get("position"):
            self.tracker.resume_at(record["position"], arriving)  # a wrapper may start it only at its first read
        else:
            with arriving:
                return self._go_on(record) if "ahead" in record else self._replay(record)
        self.given = record["taken"]
        return self._open()

    @contextmanager
    def _arriving(self, record: Record, then: Callable[[], None]) -> Iterator[None]:
        """What training itself has changed in a sampler since the pass began comes back last."""
        before, random = self.samplers.fingerprints(), HostGenerators().states()
        yield
        now = self.samplers.fingerprints()
        self.samplers.restore(
            {key: each for key, each in record.get("samplers", {}).items() if now.get(key) == before.get(key)}
        )
        self.generators.restore({**record["draws"], **random})
        then()

    def _go_on(self, record: Record) -> Iterator[Any]:
        self.given = record["taken"] + len(record["ahead"])
        self._latest.extend(record["ahead"])
        return self._open(record["ahead"])

    def _replay(self, record: Record) -> Iterator[Any]:
        taken, reads = record["taken"], dict(record.get("reads", ()))
        if taken:
            logger.info(f"The data cannot seek, so the {taken} batches of this pass so far are read again.")
        self.generators.restore(self._start["draws"])
        batches, ahead = self._open(), []
        for at in range(record["given"]):
            if at in reads:
                self.generators.restore(reads[at])
            ahead += [batch for batch in islice(batches, 1) if at >= taken]
            self._keep_alive()
        batches.ready.extend(ahead)
        return batches


class _Pass:
    def __init__(self, cursor: Cursor, iterator: Iterator[Any], ready: Iterable[Any]) -> None:
        self._cursor, self._iterator, self.ready = cursor, iterator, deque(ready)

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        return self.ready.popleft() if self.ready else self._cursor.read(self._iterator)


def _generators_of(leaves: list[Any]) -> HostGenerators:
    if len(leaves) > 1 or not isinstance(inner := leaves[0], DataLoader):
        return HostGenerators(loaders=leaves)
    order = [inner.batch_sampler, inner.sampler, inner.generator]
    return HostGenerators(dataset=inner.dataset, collator=inner.collate_fn, order=order)
