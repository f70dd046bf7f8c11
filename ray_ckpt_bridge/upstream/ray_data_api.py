"""The internals of Ray Data: its shards, and its record of the rows that they have given."""

import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow.parquet as pq
import ray
import ray.train
from pyarrow.fs import FileSelector

from ..core.errors import ConfigurationError
from ..core.units import some


def is_data_shard(dataset: Any) -> bool:
    """Whether this is what a Ray Data shard's `iter_torch_batches` returns."""
    iterators = sys.modules.get("ray.data.iterator")
    return iterators is not None and isinstance(dataset, iterators._IterableFromIterator)


def data_shard(begin: Callable[[], Iterator[Any]]) -> Any:
    """An object for which `is_data_shard` is true. Each pass calls `begin`."""
    from ray.data.iterator import _IterableFromIterator

    return _IterableFromIterator(begin)


def open_shard(name: str, column: str, epoch: int, given: Any, on_batch: Callable[[int, Any], None]) -> Any:
    """Ray's iterator for that epoch, without the rows in any rank's table `given`. All ranks call it.

    `on_batch` gets the epoch and the row IDs of each batch. Ray reads its folder only once every rank has asked for a
    batch.
    """
    from ray.data.block import BlockAccessor

    place = {"epoch_idx": epoch, "checkpoint_idx": 0 if len(given) else -1}
    iterator = ray.train.get_dataset_shard(name, state_dict={**place, "root_checkpoint_path": "", "id_column": column})
    _refuse_rows_in_memory(name, iterator)
    recorder = iterator._checkpointer
    _replace_row_ids(recorder, f"epoch={epoch}", given)
    record = recorder.record_yielded_batch

    def record_and_report(batch: Any) -> None:
        record(batch)
        on_batch(epoch_of(iterator), BlockAccessor.for_block(batch.metadata.row_ids).to_arrow()[column])

    recorder.record_yielded_batch = record_and_report
    return iterator


def _refuse_rows_in_memory(name: str, iterator: Any) -> None:
    """Ray filters rows out as it reads files. It silently gives the rows of any other source again."""

    def unread_sources(coordinator: Any) -> list[str]:
        from ray.data._internal.planner.planner import Planner

        def below(step: Any) -> list[str]:
            if isinstance(step, Planner._CHECKPOINT_FILTER_OPS):
                return []
            sources = step.input_dependencies
            return [name for source in sources for name in below(source)] if sources else [step.name]

        return below(coordinator._base_dataset._logical_plan.dag)

    if sources := ray.get(iterator._coord_actor.__ray_call__.remote(unread_sources)):
        raise ConfigurationError(
            f"The dataset {name!r} is held in memory ({some(sources)}), so Ray could not leave out its rows after a "
            "resume. Begin it with a reader such as ray.data.read_parquet, and do not materialize it; or remove its "
            "DatasetCheckpointConfig."
        )


def epoch_of(iterator: Any) -> int:
    return iterator._checkpointer._epoch_idx


def _replace_row_ids(recorder: Any, epoch: str, given: Any) -> None:
    """Each rank clears its own folder, and a share of those of ranks that are gone."""
    filesystem, root = recorder._fs, recorder._checkpoint_path_unwrapped
    for folder in filesystem.get_file_info(FileSelector(root, allow_not_found=True)):
        rank = re.fullmatch(r"rank=(\d+)", folder.base_name)
        if rank and int(rank[1]) % recorder.world_size == recorder.world_rank:
            filesystem.delete_dir_contents(f"{folder.path}/{epoch}", missing_dir_ok=True)
    if len(given):
        own = f"{root}/rank={recorder.world_rank}/{epoch}/checkpoint=0"
        filesystem.create_dir(own)
        pq.write_table(given, f"{own}/chunk_0.parquet", filesystem=filesystem)
