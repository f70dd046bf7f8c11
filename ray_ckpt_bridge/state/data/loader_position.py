"""The place of a plain `DataLoader` within a pass, with every draw that its dataset and collator have made.

Whoever reads the loader may be some batches ahead of training. Those batches were made before the save, from generators
that have moved since, so each of the latest fetches keeps the states that it found. A resume makes them again from
those. A worker process sends its states along with each batch.

torchdata's loader would have to take the place of the user's. It knows neither of reading ahead nor of these draws.
"""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import xxhash
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ...core.log import logger
from ...upstream import dataloader_api, datasets_api
from ..randomness.draws import Draws
from ..step_probe import digest_into

Position = dict[str, Any]  # `generators.to_json` can write it
_PROGRESS_EVERY = 10  # seconds


@dataclass
class _After:
    """Of the process that has made a batch. It is no tuple or dict, which the loader would search for tensors."""

    worker: int | None
    draws: dict[str, Any]
    stream: Any


@dataclass
class _Fetch:
    before: dict[str, Any]
    batch: Any = None
    after: _After | None = None  # None at the end of the pass


class _Maker:
    """Around the collator, in each process that makes batches."""

    def __init__(self, loader: DataLoader, seeks: bool, saved: list[Any]) -> None:
        self._collate, self._start, self._seeks, self._saved = loader.collate_fn, loader.worker_init_fn, seeks, saved
        self._made = 0

    def start_worker(self, worker: int) -> None:
        if self._start:
            self._start(worker)
        dataset = get_worker_info().dataset
        self.settle(worker, dataset, Draws(dataset=dataset, collator=self._collate))
        if saved := self._saved[worker]:
            self._draws.put_back(saved["draws"])

    def settle(self, worker: int | None, dataset: Any, draws: Draws) -> None:
        self._worker, self._dataset, self._draws = worker, dataset, draws
        if (saved := self._saved[worker or 0]) and saved["stream"]:
            dataset.load_state_dict(saved["stream"])

    def collate(self, rows: Any) -> tuple[Any, _After]:
        batch = self._collate(rows)
        self._made += 1
        if self._made.bit_count() == 1:
            self._draws.find()
        draws = self._draws.states() if self._seeks or self._worker is not None else {}
        return batch, _After(self._worker, draws, self._dataset.state_dict() if self._seeks else None)


class Reading:
    """One iterator of the loader. With persistent workers it lasts for many passes."""

    def __init__(self, loader: DataLoader, draws: Draws, *, ahead: int, seeks: bool) -> None:
        """It is read at most `ahead` batches ahead. `seeks` says that the dataset is a stream that can."""
        self._loader, self._draws, self._seeks = loader, draws, seeks
        self._latest: deque[_Fetch] = deque(maxlen=ahead + 1)
        self._again: deque[_Fetch] = deque()  # made again by a resume, and not yet asked for
        self._makers: list[Any] = [None] * max(loader.num_workers, 1)  # their states, before the latest fetches
        self._iterator: Any = None
        self._start: dict[str, Any] = {}  # of this pass
        self._turn = self._fetches = 0

    def begin(self, makers: list[Any] | None = None, seed: int | None = None) -> None:
        """Begin a pass. With `makers` and `seed` from `between_passes`, as if persistent workers had lived on."""
        self._start = {"draws": self._draws.states(), "makers": makers or self._makers, "seed": seed}
        self._open(self._start["makers"])

    def begin_again(self) -> None:
        self._start = {"draws": self._draws.states(), **self.between_passes()}
        self._stand_at(0, self._start["makers"], 0)
        dataloader_api.restart_workers(self._iterator, self._loader)

    def _stand_at(self, batches: int, makers: list[Any], turn: int) -> None:
        self._fetches, self._makers, self._turn, self.is_over = batches, list(makers), turn, False
        self._latest.clear()
        self._again.clear()

    def _open(self, makers: list[Any], batches: int = 0, turn: int = 0) -> None:
        loader, self._iterator = self._loader, None
        self._stand_at(batches, makers, turn)
        maker = _Maker(loader, self._seeks, makers)
        if not loader.num_workers:
            maker.settle(None, loader.dataset, self._draws)
        skip = 0 if isinstance(loader.dataset, IterableDataset) else batches
        self._iterator = dataloader_api.start_loader(
            loader, maker.collate, maker.start_worker, skip=skip, turn=turn, seed=self._start["seed"]
        )

    def __iter__(self) -> "Reading":
        return self

    def __next__(self) -> Any:
        fetch = self._again.popleft() if self._again else self._fetch()
        if not fetch.after:
            raise StopIteration
        return fetch.batch

    def _fetch(self) -> _Fetch:
        fetch = _Fetch(self._draws.states())
        if self.is_over:
            return fetch
        try:
            fetch.batch, fetch.after = next(self._iterator)
        except StopIteration:
            self.is_over = True
        if len(self._latest) == self._latest.maxlen:
            self._makers, self._turn = self._after([self._latest[0]])
        self._latest.append(fetch)
        self._fetches += 1
        return fetch

    def _after(self, fetches: list[_Fetch]) -> tuple[list[Any], int]:
        """The makers' states after the oldest of the latest fetches, and whose turn it then is."""
        makers, turn = list(self._makers), self._turn
        for after in (fetch.after for fetch in fetches if fetch.after):
            makers[after.worker or 0] = {"draws": {} if after.worker is None else after.draws, "stream": after.stream}
            turn = (after.worker or 0) + 1
        return makers, turn

    def between_passes(self) -> dict[str, Any]:
        """What persistent workers carry into the next pass."""
        if not self._loader.persistent_workers:
            return {"makers": None, "seed": None}
        makers = [each and {**each, "stream": None} for each in self._after(list(self._latest))[0]]
        return {"makers": makers, "seed": dataloader_api.workers_seed(self._iterator)}

    def position(self, batches: int) -> Position | None:
        """After that many batches of this pass. None if the loader was read further ahead than was said."""
        batches = min(batches, self._fetches - self.is_over)
        behind = len(self._latest) - (self._fetches - batches)
        if behind < 0:
            return None
        latest = list(self._latest)
        makers, turn = self._after(latest[:behind])
        ahead = [{"draws": fetch.before, "digest": self._seeks and _digest(fetch)} for fetch in latest[behind:]]
        return {"start": self._start, "batches": batches, "makers": makers, "turn": turn, "ahead": ahead}

    def go_to(self, position: Position, pulse: Callable[[], None]) -> None:
        """In place of `begin`. It leaves the generators anywhere. `pulse` is called all through a replay."""
        self._start = position["start"]
        if not isinstance(self._loader.dataset, IterableDataset):
            self._seek(position)
        elif not (self._seeks and self._seeks_rightly(position)):
            self._replay(position["batches"], pulse)
            self._make_again(position)

    def _seek(self, position: Position) -> None:
        self._draws.put_back(self._start["draws"])
        self._open(position["makers"], position["batches"], position["turn"])
        self._make_again(position)

    def _seeks_rightly(self, position: Position) -> bool:
        """Judged by the batches that were read ahead. A map that draws for many rows at once fails this."""
        digests = [each["digest"] for each in position["ahead"]]
        try:
            with suppress(Exception):  # a state that does not fit this stream; any other error comes again in a replay
                self._seek(position)
                return any(digests) and digests == [_digest(fetch) for fetch in self._again]
            return False
        finally:
            datasets_api.forget_seek(self._loader.dataset)

    def _make_again(self, position: Position) -> None:
        for each in position["ahead"]:
            self._draws.put_back(each["draws"])
            self._again.append(self._fetch())

    def _replay(self, batches: int, pulse: Callable[[], None]) -> None:
        self._draws.put_back(self._start["draws"])
        self._open(self._start["makers"])
        dataloader_api.drop_rows(self._iterator, self._start.get("dropped", 0))  # what another batch size has left over
        if batches:
            logger.info(f"The stream cannot seek, so the {batches} batches of this pass so far are read again.")
        said = time.monotonic()
        while self._fetches < batches and self._fetch().after:
            pulse()
            if time.monotonic() - said >= _PROGRESS_EVERY:
                said = time.monotonic()
                logger.info(f"Read {self._fetches} of {batches} batches again ({self._fetches / batches:.0%}).")


def _digest(fetch: _Fetch) -> str | None:
    """Of the batch, and of the generators as it left them."""
    if not fetch.after:
        return None
    digest_into([fetch.batch, fetch.after.draws], digest := xxhash.xxh3_64())
    return digest.hexdigest()
