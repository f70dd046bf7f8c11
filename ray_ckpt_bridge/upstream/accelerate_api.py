"""The internals of Accelerate: its global state and its data loaders."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset, RandomSampler

from .patching import patched


def shared_state() -> dict[str, Any]:
    """The attributes of `AcceleratorState`, without initializing it."""
    module = sys.modules.get("accelerate.state")
    return module.AcceleratorState._shared_state if module else {}


def inner_loader(loader: Any) -> Any:
    """torch's loader within Accelerate's."""
    return loader.base_dataloader if _is_loader_of_kind(loader, "DataLoaderShard", "DataLoaderDispatcher") else loader


def _is_loader_of_kind(loader: Any, *kinds: str) -> bool:
    return type(loader).__name__ in kinds and "base_dataloader" in vars(loader)


def dispatches(loader: Any) -> bool:
    return _is_loader_of_kind(loader, "DataLoaderDispatcher")


def is_accelerator(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", ()))


def prepared_by(accelerator: Any) -> dict[str, Any]:
    """All that it has prepared or registered, and its scaler. DeepSpeed's engine saves its own optimizer."""
    is_deepspeeds = ("DeepSpeedOptimizerWrapper", "DeepSpeedSchedulerWrapper")
    lists = ("models", "optimizers", "schedulers", "dataloaders", "custom_objects")
    found = {
        name: [each for each in getattr(accelerator, f"_{name}") if type(each).__name__ not in is_deepspeeds]
        for name in lists
    }
    return {**found, "scaler": accelerator.scaler, "accumulation": _Accumulation(accelerator)}


class _Accumulation:
    """How far `accumulate` has counted."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._accelerator.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._accelerator.step = state["step"]


def skipping_nothing_of(is_positioned: Callable[[Any], bool]) -> AbstractContextManager[None]:
    """Within it, `Accelerator.skip_first_batches` returns such a loader as it is."""
    if not (module := sys.modules.get("accelerate.accelerator")):
        return nullcontext()
    skip = module.skip_first_batches
    return patched(
        module, skip_first_batches=lambda loader, **count: loader if is_positioned(loader) else skip(loader, **count)
    )


def is_accumulating(optimizer: Any) -> bool:
    """Whether this is a prepared optimizer whose latest `step` did nothing, and left the gradients."""
    return type(optimizer).__name__ == "AcceleratedOptimizer" and not optimizer.gradient_state.sync_gradients


def fetches_per_batch(loader: Any) -> int:
    """A dispatching loader fetches for all ranks on rank 0. Either kind of loader reads one of its batches ahead."""
    if _is_loader_of_kind(loader, "DataLoaderDispatcher") and not (
        loader.split_batches or vars(loader).get("submesh_tp")
    ):
        return loader.state.num_processes
    return 1


def row_sampler(loader: Any, rows: int) -> Any:
    """The sampler of a loader that gives its ranks batches of `rows` rows in turn. None for any other loader."""
    if not _is_loader_of_kind(loader, "DataLoaderShard"):
        return None
    batches = loader.base_dataloader.batch_sampler
    if type(batches).__name__ == "BatchSamplerShard" and batches.even_batches and not batches.split_batches:
        batches = batches.batch_sampler
    is_plain = type(batches) is BatchSampler and batches.batch_size == rows and hasattr(batches.sampler, "__len__")
    # These give another order on another number of workers.
    return batches.sampler if is_plain and not _depends_on_the_workers(batches.sampler) else None


def _depends_on_the_workers(sampler: Any) -> bool:
    return type(sampler) is RandomSampler or getattr(sampler, "num_replicas", None) is not None


def rank_and_size(loader: Any) -> tuple[int, int]:
    """This rank's index among those that share the loader's batches, and their number."""
    batches = loader.base_dataloader.batch_sampler
    return getattr(batches, "process_index", 0), getattr(batches, "num_processes", 1)


def use_batch_sampler(loader: Any, batches: Any) -> None:
    vars(loader.base_dataloader)["batch_sampler"] = batches


def dispatches_a_stream(loader: Any, rows: int) -> bool:
    """Whether rank 0 reads batches of that many rows for all."""
    if not _is_loader_of_kind(loader, "DataLoaderDispatcher") or not isinstance(loader.dataset, IterableDataset):
        return False
    return loader.base_dataloader.batch_size == rows and fetches_per_batch(loader) == loader.state.num_processes


def allows_any_accumulation(loader: Any, args: Any) -> bool:
    """A loader with larger batches, as GRPO's has, was built for one value of gradient_accumulation_steps."""
    batches = getattr(inner_loader(loader), "batch_sampler", None)
    return getattr(batches, "batch_size", None) in (None, 1, args.per_device_train_batch_size)


class Padding:
    """A dispatching loader pads the last batch of a pass with the first slice of its first batch, which this keeps."""

    def __init__(self, loader: Any) -> None:
        pads = _is_loader_of_kind(loader, "DataLoaderDispatcher") and not loader._drop_last
        self._loader, self._slice = loader, loader.slice_fn if pads else None
        self.rows: Any = None  # set them after `watch` to replace the first slice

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
