"""The internals of torch's `DataLoader`, and of torchdata's."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from packaging.version import Version
from torch.utils.data import DataLoader, IterDataPipe, dataloader


def can_be_tracked(loader: Any) -> bool:
    """Whether this is torch's own loader, has no workers yet, and gives its batches in order."""
    is_plain = Version(torch.__version__).release >= (2, 1) and type(loader) is DataLoader
    is_piped = is_plain and isinstance(loader.dataset, IterDataPipe)
    return is_plain and not is_piped and loader._iterator is None and getattr(loader, "in_order", True)


def supply_iterators(loader: Any, begin: Callable[[], Any], restart: Callable[[], None]) -> None:
    """The loader's iterators come from `begin`, unless that returns None. Persistent workers call `restart`."""

    def get_iterator() -> Any:
        if (iterator := begin()) is None:
            return DataLoader._get_iterator(loader)
        iterator._reset = lambda loader: restart()
        return iterator

    loader._get_iterator = get_iterator


def release_loader(loader: Any) -> None:
    del loader._get_iterator
    loader._iterator = None


def start_loader(loader: Any, collate: Any, start_worker: Any, *, skip: int, next_worker: int, seed: int | None) -> Any:
    """An iterator that skips `skip` batches of the sampler, and asks `next_worker` for its first batch.

    With a `seed`, the workers get that seed, and none is drawn.
    """
    copy = object.__new__(DataLoader)
    vars(copy).update(vars(loader), collate_fn=collate, worker_init_fn=start_worker)

    def skip_batches(iterator: Any) -> Any:
        with suppress(StopIteration):
            for _ in range(skip):
                iterator._next_index()
        return iterator

    class PositionedIterator(dataloader._MultiProcessingDataLoaderIter):
        is_positioned = False

        def _try_put_index(self) -> None:
            if not self.is_positioned:
                self.is_positioned = True
                skip_batches(self)
                for _ in range(next_worker):
                    next(self._worker_queue_idx_cycle)
            super()._try_put_index()

    if not loader.num_workers:
        return skip_batches(DataLoader._get_iterator(copy))
    if seed is not None:
        copy.generator, PositionedIterator._base_seed = (
            torch.Generator(),
            property(lambda self: seed, lambda self, drawn: None),
        )
    return PositionedIterator(copy)


def restart_workers(iterator: Any, loader: Any) -> None:
    iterator._reset(loader)


def workers_seed(iterator: Any) -> int:
    return iterator._base_seed


def resume_loader(loader: Any, position: dict[str, Any], parts: list[Any]) -> None:
    """For torchdata's `StatefulDataLoader`, whose samplers are among `parts`."""
    loader.load_state_dict(position)
    loader.state_dict()  # starts its iterator now, which would otherwise draw from generators that are restored
    if position.get("_iterator_finished"):
        # `StatefulDistributedSampler` would skip a whole epoch's rows in the next.
        for part in (part for part in parts if getattr(part, "next_yielded", None)):
            part.next_yielded = None


def drop_rows(iterator: Any, count: int) -> None:
    """Skip rows of a stream that is read in this process."""
    for _ in range(count):
        next(iterator._dataset_fetcher.dataset_iter, None)
