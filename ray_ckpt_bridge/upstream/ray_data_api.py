"""The internals of Ray Data: its iterables, the stages that make their batches, and a dataset's plan."""

import inspect
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import numpy
import pyarrow as pa
import ray
from packaging.version import Version

from .patching import patched

Digest = Callable[[Any], "numpy.ndarray | None"]
Batches = Generator[tuple[Any, "numpy.ndarray | None"], None, None]


# Iterables, in every release.


def is_data_shard(dataset: Any) -> bool:
    """Whether this is what a Ray Data shard's `iter_torch_batches` returns."""
    iterators = sys.modules.get("ray.data.iterator")
    return iterators is not None and isinstance(dataset, iterators._IterableFromIterator)


def intercept(begin: Callable[[Any], Iterator[Any] | None]) -> None:
    """From now on `begin` may make the pass over any iterable, also over one that exists already."""
    if iterators := sys.modules.get("ray.data.iterator"):
        iterators._IterableFromIterator.__iter__ = lambda iterable: begin(iterable) or iterable.iterator_gen()


def _closure(iterable: Any) -> dict[str, Any]:
    function = iterable.iterator_gen
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}


def iterator_of(iterable: Any) -> Any:
    """The `DataIterator` that made it. None for the iterable of blocks inside one of `iter_rows`."""
    names = _closure(iterable)
    if inner := names.get("batch_iterable"):
        inner.is_read_by_row = True
        return _closure(inner).get("self")
    return None if hasattr(iterable, "is_read_by_row") else names.get("self")


def batch_size_of(loader: Any) -> int | None:
    """Of what a shard's `iter_torch_batches` has returned. None for any other loader."""
    return _closure(loader).get("batch_size") if is_data_shard(loader) else None


def is_split(iterator: Any) -> bool:
    return hasattr(iterator, "_coord_actor")


def is_being_read(iterator: Any) -> bool:
    return getattr(iterator, "_active_epoch", None) is not None


def shows_rows(iterator: Any) -> bool:
    """Whether the functions below work for it. `batches` always does, but else gives no digests."""
    is_known = type(iterator).__name__ in ("StreamSplitDataIterator", "DataIteratorImpl")
    return is_known and Version(ray.__version__).release >= (2, 61)


# The stages of a pass.


def batches(
    iterable: Any, digest: Digest, block_filter: Callable[[Iterator[Any]], Iterator[Any]] | None = None
) -> Batches:
    """One pass: each batch, with `digest` of its block before it was collated. `block_filter` comes first.

    Both run in Ray's prefetching thread. With a `DatasetCheckpointConfig`, `digest` gets only the column of IDs.
    """
    iterator, latest = iterator_of(iterable), None

    def create(*args: Any, **options: Any) -> Any:
        from ray.data._internal.block_batching.interfaces import ResolvedBlock

        stages = type(iterator)._create_batch_iterator(iterator, *args, **options)
        resolve, to_batches, giving = stages._resolve_block_refs, stages._blocks_to_batches, stages.yield_batch_context

        def digested(blocks: Iterator[Any]) -> Iterator[Any]:
            for batch in to_batches(blocks):
                ids = batch.metadata.row_ids
                batch.metadata.digests = digest(batch.data if ids is None else ids)
                yield batch

        def give(batch: Any) -> Any:
            nonlocal latest
            latest = batch.metadata.digests
            return giving(batch)

        stages._blocks_to_batches, stages.yield_batch_context = digested, give
        if block_filter:
            stages._resolve_block_refs = lambda refs: map(
                ResolvedBlock, block_filter(each.block for each in resolve(refs))
            )
        return stages

    with closing(iterable.iterator_gen()) as items:
        with patched(iterator, **({"_create_batch_iterator": create} if shows_rows(iterator) else {})):
            first = [*islice(items, 1)]
        is_by_row = "batch_iterable" in _closure(iterable)
        while first or (first := [*islice(items, 1)]):
            digests = latest
            if is_by_row and latest is not None:
                digests, latest = latest[:1], latest[1:]
            yield first.pop(), digests


def _accessor(block: Any) -> Any:
    from ray.data.block import BlockAccessor

    return BlockAccessor.for_block(block)


def as_table(block: Any) -> pa.Table:
    return _accessor(block).to_arrow()


def rows_of(block: Any, indices: numpy.ndarray) -> Any:
    return block if len(indices) == len(block) else _accessor(block).take(indices)


def joined(pieces: Iterable[tuple[Any, int, int]]) -> Any:
    """One block of these ranges of blocks."""
    from ray.data._internal.delegating_block_builder import DelegatingBlockBuilder

    builder = DelegatingBlockBuilder()
    for block, start, stop in pieces:
        builder.add_block(_accessor(block).slice(start, stop, copy=False))
    return builder.build()


def storage_of(array: pa.ExtensionArray) -> pa.Array:
    """Of a tensor, its values in a flat list. Ray stores the shapes in two ways, by what else is in the block."""
    is_ragged = array.type.extension_name == "ray.data.arrow_variable_shaped_tensor"
    return array.storage.flatten()[array.storage.type.get_field_index("data")] if is_ragged else array.storage


# The dataset behind an iterator.


def _with_dataset(iterator: Any, function: Callable[[Any], Any]) -> Any:
    """A split one is in another process, where this package may be missing: `function` must use nothing of it."""
    if is_split(iterator):
        return ray.get(iterator._coord_actor.__ray_call__.remote(lambda actor: function(actor._base_dataset)))
    return function(iterator._base_dataset)


def set_pass_number(iterator: Any, number: int) -> None:
    """Of the next pass. A `RandomSeedConfig` derives each pass's seed from it."""
    _with_dataset(iterator, lambda dataset: setattr(dataset.context, "_execution_idx", number))


@contextmanager
def keeping_the_remainder(iterator: Any) -> Iterator[None]:
    """A split pass that begins within it drops no rows to make its shards equal."""

    def set_equal(dataset: Any, equal: bool) -> bool:
        split = dataset._logical_plan.dag
        before = split.equal
        object.__setattr__(split, "equal", equal)
        return before

    before = _with_dataset(iterator, lambda dataset: set_equal(dataset, False))
    try:
        yield
    finally:
        _with_dataset(iterator, lambda dataset: set_equal(dataset, before))


def has_a_fixed_order(iterable: Any) -> bool:
    """Whether `preserve_order` is set, and no shuffle is seen to lack a seed."""

    def is_fixed(dataset: Any) -> bool:
        steps = dataset._logical_plan.dag.post_order_iter()
        is_seeded = all(step.seed_config.seed is not None for step in steps if hasattr(step, "seed_config"))
        return is_seeded and dataset.context.execution_options.preserve_order

    names = _closure(iterable)
    is_shuffled = names.get("local_shuffle_buffer_size") is not None and names["local_shuffle_seed"] is None
    return not is_shuffled and _with_dataset(iterator_of(iterable), is_fixed)


def sample_twice(iterator: Any, rows: int) -> list[list[Any]]:
    """The blocks of two runs of the dataset on the same `rows` rows of each source. No run if it transforms nothing."""
    from ray.data._internal.logical.interfaces import LogicalPlan
    from ray.data._internal.logical.operators import AbstractMap, ReadFiles
    from ray.data._internal.stats import DatasetStats

    whole, context = _with_dataset(iterator, lambda dataset: (dataset._logical_plan.dag, dataset.context))

    def dataset_of(step: Any) -> Any:
        own = context.copy()
        return ray.data.Dataset(LogicalPlan(step, own), own, DatasetStats(metadata={}, parent=None))

    def is_source(step: Any) -> bool:
        return isinstance(step, ReadFiles) or not step.input_dependencies

    def cut(step: Any) -> Any:
        if is_source(step):  # in several blocks, as a transform may depend on what else is in its batch
            return dataset_of(step).limit(rows).repartition(2).materialize()._logical_plan.dag
        return step._with_new_input_dependencies([*map(cut, step.input_dependencies)])

    if not any(isinstance(step, AbstractMap) and not is_source(step) for step in whole.post_order_iter()):
        return []
    sample = cut(whole.input_dependencies[0] if is_split(iterator) else whole)
    return [[*dataset_of(sample).iter_batches(batch_size=None, batch_format=None)] for _ in range(2)]
