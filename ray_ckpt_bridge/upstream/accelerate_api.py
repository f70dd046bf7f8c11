"""The internals of Accelerate: its global state and its data loaders."""

import sys
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset, RandomSampler


def shared_state() -> dict[str, Any]:
    """The attributes of `AcceleratorState`, without initializing it."""
    module = sys.modules.get("accelerate.state")
    return module.AcceleratorState._shared_state if module else {}


def inner_loader(loader: Any) -> Any:
    """torch's loader within Accelerate's."""
    return loader.base_dataloader if _is_accelerates(loader, "DataLoaderShard", "DataLoaderDispatcher") else loader


def _is_accelerates(loader: Any, *kinds: str) -> bool:
    return type(loader).__name__ in kinds and "base_dataloader" in vars(loader)


def fetches_per_batch(loader: Any) -> int:
    """A dispatching loader fetches for all ranks on rank 0. Either kind is one of its own batches ahead."""
    if _is_accelerates(loader, "DataLoaderDispatcher") and not (loader.split_batches or vars(loader).get("submesh_tp")):
        return loader.state.num_processes
    return 1


def row_sampler(loader: Any, rows: int) -> Any:
    """The sampler of a loader whose ranks take turns at batches of that many of its rows; None for any other."""
    if not _is_accelerates(loader, "DataLoaderShard"):
        return None
    batches = loader.base_dataloader.batch_sampler
    if type(batches).__name__ == "BatchSamplerShard" and batches.even_batches and not batches.split_batches:
        batches = batches.batch_sampler
    is_plain = type(batches) is BatchSampler and batches.batch_size == rows and hasattr(batches.sampler, "__len__")
    # These give another order on another number of workers.
    return batches.sampler if is_plain and not _depends_on_the_workers(batches.sampler) else None


def _depends_on_the_workers(sampler: Any) -> bool:
    return type(sampler) is RandomSampler or getattr(sampler, "num_replicas", None) is not None


def share_of(loader: Any) -> tuple[int, int]:
    """This rank's turn, and how many there are."""
    batches = loader.base_dataloader.batch_sampler
    return getattr(batches, "process_index", 0), getattr(batches, "num_processes", 1)


def use_batch_sampler(loader: Any, batches: Any) -> None:
    vars(loader.base_dataloader)["batch_sampler"] = batches


def dispatches_a_stream(loader: Any, rows: int) -> bool:
    """Whether rank 0 reads batches of that many rows for all."""
    if not _is_accelerates(loader, "DataLoaderDispatcher") or not isinstance(loader.dataset, IterableDataset):
        return False
    return loader.base_dataloader.batch_size == rows and fetches_per_batch(loader) == loader.state.num_processes


def accumulates_freely(loader: Any, args: Any) -> bool:
    """A loader with larger batches, as GRPO's is, was built for one accumulation."""
    batches = getattr(inner_loader(loader), "batch_sampler", None)
    return getattr(batches, "batch_size", None) in (None, 1, args.per_device_train_batch_size)


class Padding:
    """A dispatching loader fills the last batch of a pass with rows of its first, which are its first slice."""

    def __init__(self, loader: Any) -> None:
        pads = _is_accelerates(loader, "DataLoaderDispatcher") and not loader._drop_last
        self._loader, self._slice = loader, loader.slice_fn if pads else None
        self.rows: Any = None  # set after `watch`, they stand for the first slice

    def watch(self) -> None:
        self.rows = None
        if self._slice:
            self._loader.slice_fn = self._first_slice

    def _first_slice(self, *args: Any, **kwargs: Any) -> Any:
        from accelerate.utils import send_to_device

        assert self._slice
        self.release()
        rows = self._slice(*args, **kwargs) if self.rows is None else self.rows
        self.rows = send_to_device(rows, self._loader.state.device)
        return self.rows

    def release(self) -> None:
        if self._slice:
            self._loader.slice_fn = self._slice
