"""The position of a plain `DataLoader` within a pass, with the random state of its dataset, collator and workers.

A framework may read some batches ahead of training. Those batches were made before the save, from generators that have
moved since, so each of the latest fetches keeps the random state that it started from. A resume fetches them again from
those states. A worker process sends its random state along with each batch.

torchdata's loader is tracked like torch's, as its own state has neither that nor the random state of the pass's start.
"""

import copy
import time
from array import array
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import xxhash
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ...core.log import logger
from ...upstream import dataloader_api, datasets_api
from .. import objects
from ..generators import HostGenerators, to_json
from ..step_probe import digest_into

Position = dict[str, Any]  # `generators.to_json` can write it
_PROGRESS_EVERY = 10  # seconds


class LoaderTracker:
    """Supplies the iterators of one `DataLoader`, to tell its position at a save and to go back there on a resume."""

    def __init__(
        self,
        loader: DataLoader,
        generators: HostGenerators,
        claim_pass: Callable[[bool], bool],
        keep_alive: Callable[[], None],
        *,
        ahead: int = 1,
        may_seek: bool = True,
        trusts_state: bool = False,
    ) -> None:
        """`claim_pass(is_restart)` is called as each pass begins, and says whether training is what reads it.

        An unclaimed pass gets torch's own iterator, unless it restarts the persistent workers of a claimed one.
        Training reads at most `ahead` batches ahead. `keep_alive` is called all through a replay. With
        `trusts_state`, the dataset of torchdata's loader goes on from its own `state_dict`, whatever that holds.
        """
        self.loader, self._generators, self._claim_pass, self._keep_alive = loader, generators, claim_pass, keep_alive
        self._ahead, self._may_seek = ahead, may_seek
        is_stateful = objects.has_state_dict(loader.dataset) and not datasets_api.is_a_stream(loader.dataset)
        self.trusts_state = trusts_state and is_stateful and dataloader_api.is_torchdatas(loader)
        self._resume_at: tuple[Position, AbstractContextManager[Any]] | None = None
        self.carried: dict[str, Any] = {}  # set it to a saved `between_passes()` for the next pass
        self.iterator: _TrackedIterator | None = None
        dataloader_api.supply_iterators(loader, self._begin, self._restart)

    def close(self) -> None:
        dataloader_api.release_loader(self.loader)
        self.iterator = None

    def position(self, batches: int) -> Position | None:
        """After that many batches of the current pass. None if it is not known."""
        return self.iterator.position(batches) if self.iterator else None

    def between_passes(self) -> dict[str, Any]:
        """The state that persistent workers carry into the next pass."""
        return self.iterator.between_passes() if self.iterator else self.carried

    def resume_at(self, position: Position, within: AbstractContextManager[Any] | None = None) -> None:
        """The next claimed pass begins there, and finds that position inside the block `within`."""
        self._resume_at = position, within or nullcontext()

    def skip(self, batches: int, rows: list[list[int]] | None = None) -> None:
        """The next claimed pass leaves out that many batches: of the sampler, or of `rows`, which take its place."""
        producers = [None] * max(self.loader.num_workers, 1)
        start = {"draws": self._generators.states(), "makers": producers, "seed": None, "rows": rows}
        self.resume_at({"start": start, "batches": batches, "makers": producers, "turn": 0, "ahead": []})

    def _begin(self) -> "_TrackedIterator | None":
        if not self._claim_pass(False):
            return None
        position, within = self._resume_at or ({}, nullcontext())
        carried, self.carried, self._resume_at = self.carried, {}, None
        ahead = max(self._ahead, len(position.get("ahead", ())))
        seeks = self.trusts_state or (self._may_seek and datasets_api.can_seek(self.loader.dataset))
        self.iterator = _TrackedIterator(
            self.loader, self._generators, ahead=ahead, seeks=seeks, is_trusted=self.trusts_state
        )
        if position:
            with within:
                self.iterator.resume(position, self._keep_alive)
        else:
            self.iterator.begin(carried)
        return self.iterator

    def _restart(self) -> None:
        assert self.iterator
        self._claim_pass(True)
        self.iterator.restart()


@dataclass
class _ProducerState:
    """Of the process that has made a batch. It is no tuple or dict, which the loader would search for tensors."""

    worker: int | None
    random: dict[str, Any]
    stream: Any


@dataclass
class _Fetch:
    before: dict[str, Any]
    batch: Any = None
    after: _ProducerState | None = None  # None at the end of the pass


class _Rows:
    """The indexes of a pass's batches so far, at 8 bytes each, for as long as they are whole numbers."""

    def __init__(self) -> None:
        self._indexes, self._ends = array("q"), array("q", [0])

    def clear(self) -> None:
        del self._indexes[:], self._ends[1:]

    def add(self, batch: Any) -> None:
        with suppress(TypeError, OverflowError):
            self._indexes.extend(batch)
            self._ends.append(len(self._indexes))

    def of_the_first(self, batches: int) -> Any:
        return self._indexes[: self._ends[batches]] if 0 <= batches < len(self._ends) else None


class _Producer:
    """Wraps the collator in each process that makes batches. Its state is stored under the key "makers"."""

    def __init__(self, loader: DataLoader, seeks: bool, saved: list[Any]) -> None:
        self._collate, self._start, self._seeks, self._saved = loader.collate_fn, loader.worker_init_fn, seeks, saved
        self._count = 0

    def start_worker(self, worker: int) -> None:
        if self._start:
            self._start(worker)
        dataset = get_worker_info().dataset
        self.attach(worker, dataset, HostGenerators(dataset=dataset, collator=self._collate))
        if saved := self._saved[worker]:
            self._generators.restore(saved["draws"])

    def attach(self, worker: int | None, dataset: Any, generators: HostGenerators) -> None:
        self._worker, self._dataset, self._generators = worker, dataset, generators
        if (saved := self._saved[worker or 0]) and saved["stream"]:
            dataset.load_state_dict(saved["stream"])

    def collate(self, rows: Any) -> tuple[Any, _ProducerState]:
        batch = self._collate(rows)
        self._count += 1
        if self._count.bit_count() == 1:  # ever more rarely, as a search is slow
            self._generators.search()
        random = self._generators.states() if self._seeks or self._worker is not None else {}
        return batch, _ProducerState(
            self._worker, random, copy.deepcopy(self._dataset.state_dict()) if self._seeks else None
        )


class _TrackedIterator:
    """One iterator of the loader. With persistent workers it lasts for many passes."""

    def __init__(
        self, loader: DataLoader, generators: HostGenerators, *, ahead: int, seeks: bool, is_trusted: bool
    ) -> None:
        """At most `ahead` batches are read ahead. `seeks` says that the dataset has a state to go on from."""
        self._loader, self._generators, self._seeks, self._is_trusted = loader, generators, seeks, is_trusted
        self.rows = _Rows()
        self._latest: deque[_Fetch] = deque(maxlen=ahead + 1)
        self._refetched: deque[_Fetch] = deque()  # fetched again by a resume, and not yet asked for
        self._producers: list[Any] = [None] * max(loader.num_workers, 1)  # their states, before the latest fetches
        self._iterator: Any = None
        self._start: dict[str, Any] = {}  # of this pass
        self._opened: str | None = None  # the random state once it was opened
        self._next_worker = self._fetches = 0

    def begin(self, carried: dict[str, Any]) -> None:
        """Begin a pass. With `carried` from `between_passes`, as if the persistent workers had lived on."""
        producers = carried.get("makers") or self._producers
        self._start = {"draws": self._generators.states(), "makers": producers, "seed": carried.get("seed")}
        self._start |= {"state": state} if (state := dataloader_api.take_loaded_state(self._loader)) else {}
        self._open(producers)

    def restart(self) -> None:
        self._start = {"draws": self._generators.states(), **self.between_passes()}
        self._reset_counts(0, self._start["makers"], 0)
        dataloader_api.restart_workers(self._iterator, self._loader)

    def _reset_counts(self, batches: int, producers: list[Any], next_worker: int) -> None:
        self._fetches, self._producers, self._next_worker, self.is_over = batches, list(producers), next_worker, False
        self.rows.clear()
        self._latest.clear()
        self._refetched.clear()

    def _open(self, producers: list[Any], batches: int = 0, next_worker: int = 0) -> None:
        loader, self._iterator = self._loader, None
        self._reset_counts(batches, producers, next_worker)
        producer = _Producer(loader, self._seeks, producers)
        if not loader.num_workers:
            producer.attach(None, loader.dataset, self._generators)
        skip = 0 if isinstance(loader.dataset, IterableDataset) else batches
        self._iterator = dataloader_api.start_loader(
            loader,
            producer.collate,
            producer.start_worker,
            self.rows.add,
            skip=skip,
            next_worker=next_worker,
            seed=self._start["seed"],
            state=None if self._is_trusted and batches else copy.deepcopy(self._start.get("state")),
            batches=self._start.get("rows"),
            before_sampling=self._before_sampling,
        )

    def _before_sampling(self) -> None:
        """With no workers, the order is drawn at the first fetch. Other code may draw before that, as a `zip` does."""
        if "first" in self._start:
            self._generators.restore(self._start["first"])
        self._opened = to_json(self._generators.states())

    def __getattr__(self, name: str) -> Any:
        own = vars(self)
        return dataloader_api.attribute_of(own.get("_iterator"), name, has_batches=bool(own.get("_refetched")))

    def __iter__(self) -> "_TrackedIterator":
        return self

    def __next__(self) -> Any:
        fetch = self._refetched.popleft() if self._refetched else self._fetch()
        if not fetch.after:
            raise StopIteration
        return fetch.batch

    def _fetch(self) -> _Fetch:
        fetch = _Fetch(self._generators.states())
        if self.is_over:
            return fetch
        if not self._fetches and self._opened not in (None, to_json(fetch.before)):
            self._start = {**self._start, "first": fetch.before}
        try:
            fetch.batch, fetch.after = next(self._iterator)
        except StopIteration:
            self.is_over = True
        if len(self._latest) == self._latest.maxlen:
            self._producers, self._next_worker = self._producers_after([self._latest[0]])
        self._latest.append(fetch)
        self._fetches += 1
        return fetch

    def _producers_after(self, fetches: list[_Fetch]) -> tuple[list[Any], int]:
        """The producers' states after the oldest of the latest fetches, and the worker that makes the next batch."""
        producers, next_worker = list(self._producers), self._next_worker
        for after in (fetch.after for fetch in fetches if fetch.after):
            random = {} if after.worker is None else after.random
            producers[after.worker or 0] = {"draws": random, "stream": after.stream}
            next_worker = (after.worker or 0) + 1
        return producers, next_worker

    def between_passes(self) -> dict[str, Any]:
        """What persistent workers carry into the next pass."""
        if not self._loader.persistent_workers:
            return {"makers": None, "seed": None}
        producers = self._producers_after(list(self._latest))[0]
        producers = producers if self._is_trusted else [each and {**each, "stream": None} for each in producers]
        return {"makers": producers, "seed": dataloader_api.workers_seed(self._iterator)}

    def position(self, batches: int) -> Position | None:
        """After that many batches of this pass. None if the loader was read further ahead than `ahead`."""
        batches = min(batches, self._fetches - self.is_over)
        behind = len(self._latest) - (self._fetches - batches)
        if behind < 0:
            return None
        latest = list(self._latest)
        # A seek is checked against a batch. If none was read ahead, the last one is read again and dropped.
        again = int(
            self._seeks and not self._is_trusted and behind > 0 and not any(each.after for each in latest[behind:])
        )
        batches, behind = batches - again, behind - again
        producers, next_worker = self._producers_after(latest[:behind])
        ahead = [{"draws": fetch.before, "digest": self._seeks and _digest(fetch)} for fetch in latest[behind:]]
        return {
            "start": self._start,
            "batches": batches,
            "makers": producers,
            "turn": next_worker,
            "ahead": ahead,
            "again": again,
        }

    def resume(self, position: Position, keep_alive: Callable[[], None]) -> None:
        """Instead of `begin`. The caller restores the random state afterwards. A replay calls `keep_alive`."""
        self._start = position["start"]
        dataloader_api.take_loaded_state(self._loader)
        if self._is_trusted or not isinstance(self._loader.dataset, IterableDataset):
            self._seek(position)
        elif not (self._seeks and self._try_to_seek(position)):
            self._replay(position["batches"], keep_alive)
            self._refetch(position)
        if position.get("again"):
            self._refetched.popleft()

    def _seek(self, position: Position) -> None:
        self._generators.restore(self._start["draws"])
        self._open(position["makers"], position["batches"], position["turn"])
        self._refetch(position)

    def _try_to_seek(self, position: Position) -> bool:
        """Checked against the batches that were read ahead. A map that draws for many rows at once fails the check."""
        digests = [each["digest"] for each in position["ahead"]]
        try:
            with suppress(Exception):  # a state that does not fit this stream; any other error comes again in a replay
                self._seek(position)
                return any(digests) and digests == [_digest(fetch) for fetch in self._refetched]
            return False
        finally:
            datasets_api.forget_seek(self._loader.dataset)

    def _refetch(self, position: Position) -> None:
        for each in position["ahead"]:
            self._generators.restore(each["draws"])
            self._refetched.append(self._fetch())

    def _replay(self, batches: int, keep_alive: Callable[[], None]) -> None:
        self._generators.restore(self._start["draws"])
        self._open(self._start["makers"])
        dataloader_api.drop_rows(self._iterator, self._start.get("dropped", 0))  # what another batch size has left over
        if batches:
            logger.info(f"The stream cannot seek, so the {batches} batches of this pass so far are read again.")
        logged_at = time.monotonic()
        while self._fetches < batches and self._fetch().after:
            keep_alive()
            if time.monotonic() - logged_at >= _PROGRESS_EVERY:
                logged_at = time.monotonic()
                logger.info(f"Read {self._fetches} of {batches} batches again ({self._fetches / batches:.0%}).")


def _digest(fetch: _Fetch) -> str | None:
    """Of the batch, and of the random state after it."""
    if not fetch.after:
        return None
    digest_into([fetch.batch, fetch.after.random], digest := xxhash.xxh3_64())
    return digest.hexdigest()
