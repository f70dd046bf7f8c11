"""The internals of torch's `DataLoader`, and of torchdata's."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from packaging.version import Version
from torch.utils.data import DataLoader, IterDataPipe, dataloader

CAN_TRACK = Version(torch.__version__).release >= (2, 1)
_STATEFUL = "torchdata.stateful_dataloader.stateful_dataloader"


def is_torchdatas(loader: Any) -> bool:
    return _base_of(loader) not in (None, DataLoader)


def _base_of(loader: Any) -> Any:
    """torch's or torchdata's class, if the loader iterates as that does."""
    for base in (DataLoader, getattr(sys.modules.get(_STATEFUL), "StatefulDataLoader", None)):
        kind = getattr(type(loader), "__wrapped__", type(loader))
        if base and all(
            getattr(kind, name, None) is getattr(base, name) for name in ("__iter__", "_get_iterator", "_index_sampler")
        ):
            return base
    return None


def can_be_tracked(loader: Any) -> bool:
    """Whether this is such a loader, has no workers that have served a pass, and gives its batches in order."""
    if (
        not (CAN_TRACK and _base_of(loader))
        or isinstance(loader.dataset, IterDataPipe)
        or "_get_iterator" in vars(loader)
    ):
        return False
    is_new = loader._iterator is None or not loader.persistent_workers
    return is_new and getattr(loader, "in_order", True)


def has_an_unused_iterator(loader: Any) -> bool:
    """torchdata's `state_dict` starts an iterator, which the next pass then uses."""
    return getattr(loader, "_initial_iter_for_state_dict", False)


def forget_iterator(loader: Any) -> None:
    """The next pass starts its workers anew."""
    vars(loader).update(
        {"_iterator": None} | ({"_initial_iter_for_state_dict": False} if is_torchdatas(loader) else {})
    )


def take_loaded_state(loader: Any) -> Any:
    """What `load_state_dict` has left for the next pass."""
    if state := getattr(loader, "next_iter_state", None):
        loader.next_iter_state = None
    return state


def leaves(loader: Any) -> list[Any]:
    """The loaders within Lightning's `CombinedLoader`, within Ray's and within Accelerate's. Or else itself."""
    names, own = {kind.__name__ for kind in type(loader).__mro__}, getattr(loader, "__dict__", {})
    if "CombinedLoader" in names:
        return [leaf for each in loader.flattened for leaf in leaves(each)]
    if "_WrappedDataLoader" in names:
        return leaves(own["_dataloader"])
    if "base_dataloader" in own and not own.get("skip_batches") and names & {"DataLoaderShard", "DataLoaderDispatcher"}:
        return leaves(own["base_dataloader"])
    return [loader]


def supply_iterators(loader: Any, begin: Callable[[], Any], restart: Callable[[], None]) -> None:
    """The loader's iterators come from `begin`, unless that returns None. Persistent workers call `restart`."""

    def get_iterator() -> Any:
        if (iterator := begin()) is None:
            return _base_of(loader)._get_iterator(loader)
        iterator._reset = lambda loader: restart()
        return iterator

    loader._get_iterator = get_iterator


def release_loader(loader: Any) -> None:
    del loader._get_iterator
    forget_iterator(loader)


def start_loader(
    loader: Any,
    collate: Any,
    start_worker: Any,
    see_rows: Callable[[Any], None],
    *,
    skip: int,
    next_worker: int,
    seed: int | None,
    state: Any = None,
    batches: list[list[int]] | None = None,
    before_sampling: Callable[[], None] = lambda: None,
) -> Any:
    """An iterator that skips `skip` batches of the sampler, and asks `next_worker` for its first batch.

    With a `seed`, the workers get that seed, and none is drawn. `batches` take the place of the sampler, and `state` is
    torchdata's. `see_rows` gets each batch's indexes, also of those that are skipped.
    """
    base = _base_of(loader)
    copy = object.__new__(base)
    vars(copy).update(vars(loader), collate_fn=collate, worker_init_fn=start_worker)
    vars(copy).update({} if batches is None else {"batch_sampler": batches})
    module, prefix = (dataloader, "_") if base is DataLoader else (sys.modules[_STATEFUL], "_Stateful")
    kind: Any = getattr(module, f"{prefix}{'MultiProcessing' if loader.num_workers else 'SingleProcess'}DataLoaderIter")

    class PositionedIterator(kind):
        is_positioned = False

        def _next_index(self) -> Any:
            see_rows(rows := super()._next_index())
            return rows

        def position(self) -> None:
            self.is_positioned = True
            with suppress(StopIteration):
                for _ in range(skip):
                    self._next_index()
            for _ in range(next_worker if loader.num_workers else 0):
                next(self._worker_queue_idx_cycle)

        def _try_put_index(self) -> None:
            if not self.is_positioned:
                self.position()
            super()._try_put_index()

    if seed is not None and loader.num_workers:
        copy.generator, PositionedIterator._base_seed = (
            torch.Generator(),
            property(lambda self: seed, lambda self, drawn: None),
        )
    iterator = PositionedIterator(copy) if base is DataLoader else PositionedIterator(copy, state)
    if not loader.num_workers:
        before_sampling()
        iterator.position()
    return iterator


def attribute_of(iterator: Any, name: str, *, has_batches: bool) -> Any:
    """For what stands in for an iterator. torchdata's loader asks for its state, and would pass over a finished one."""
    return False if name == "_finished" and has_batches else getattr(iterator, name)


def restart_workers(iterator: Any, loader: Any) -> None:
    iterator._index_sampler = loader._index_sampler
    iterator._reset(loader)


def batches_of(loader: Any) -> Iterator[Any]:
    """The indexes of one pass."""
    return iter(loader._index_sampler)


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
