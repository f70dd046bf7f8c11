"""`get_dataset_shard`: a Ray Data shard that leaves out, after a resume, the rows that its pass has given.

Ray does the leaving out, by a folder of row IDs. It deletes those after each pass and writes over them after a
fallback, so each checkpoint holds its own, and they are put back into Ray's folder before the first row is read.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote
from weakref import WeakKeyDictionary, WeakSet

import pyarrow as pa
import ray.train

from ...core import layouts
from ...core.errors import ConfigurationError
from ...core.log import logger
from ...upstream import ray_data_api
from ..hosts.host import Host
from ..run import Run, current_run

_shards: "WeakKeyDictionary[Run, dict[str, Shard]]" = WeakKeyDictionary()
_warned: "WeakSet[Run]" = WeakSet()


def get_dataset_shard(dataset_name: str = "train") -> Any:
    """As Ray's, for the dataset that is trained on. A resume then gives each row of the pass once, in any order.

    It needs Ray's `DatasetCheckpointConfig` for this dataset, and warns without one.
    """
    if run := current_run():
        if shard := tracked(run).get(dataset_name):
            shard.is_used = True
            return shard
        warn_of_untracked_rows(run)
    return ray.train.get_dataset_shard(dataset_name)


def tracked(run: Run) -> dict[str, "Shard"]:
    """A shard for each dataset that has a `DatasetCheckpointConfig`. Ray hears of one only when it is read."""
    if run not in _shards:
        worker = run.host
        _shards[run] = {name: Shard(worker, name, column) for name, column in worker.id_columns().items()}
    return _shards[run]


def warn_of_untracked_rows(run: Run) -> None:
    if run.host.rank == 0 and run not in _warned:
        _warned.add(run)
        logger.warning(
            "The rows that Ray Data gives are not recorded, so a resume may train on some twice and on others never. "
            "Take the shard from ray_ckpt_bridge.get_dataset_shard, and give the TorchTrainer dataset_config="
            "DataConfig(dataset_checkpoint_configs={name: DatasetCheckpointConfig(id_column=...)}), which needs a "
            "recent Ray."
        )


def save(run: Run, folder: Path) -> None:
    for shard in tracked(run).values():
        shard.save(folder)


def are_recorded_in(folder: Path) -> bool:
    return any((folder / layouts.ROW_IDS).glob("*/*.arrow"))


def load(run: Run, folder: Path | None) -> None:
    for shard in tracked(run).values():
        shard.load(folder, first_stage=run.stage == 0)


class Shard:
    """Stands for Ray's `DataIterator`, which must be told its place when it is made: before the resume is known."""

    def __init__(self, worker: Host, name: str, column: str) -> None:
        self._worker, self._name, self._column = worker, name, column
        self._iterator: Any = None
        self.is_used = self._is_lost = False
        self._epoch = 0  # Ray's number for the pass that `_ids` are of
        self._ids: list[pa.Array] = []

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self._iterable, name) if name.startswith("iter_") else getattr(self._opened(), name)

    def _iterable(self, method: str, **options: Any) -> Any:
        def begin() -> Iterator[Any]:
            return iter(getattr(self._opened(), method)(**options))

        iterable = ray_data_api.data_shard(begin)
        iterable.shard = self
        return iterable

    def _opened(self) -> Any:
        if self._iterator is None:
            if self._is_lost and self._worker.rank == 0:
                logger.warning(
                    f"The checkpoint has no record of the rows that the shard {self._name!r} had given, so in this "
                    "pass some may be trained on twice and others never."
                )
            self._iterator = ray_data_api.open_shard(self._name, self._column, self._epoch, self._table(), self._note)
        return self._iterator

    def _note(self, epoch: int, ids: pa.ChunkedArray) -> None:
        self._turn_to(epoch)
        self._ids.append(pa.concat_arrays(ids.chunks))  # a copy, which lets go of the block

    def _turn_to(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._ids = epoch, []

    def _table(self) -> pa.Table:
        self._ids = self._ids and [pa.concat_arrays(self._ids)]
        return pa.table({self._column: self._ids[0] if self._ids else pa.nulls(0)})

    def _within(self, folder: Path) -> Path:
        return folder / layouts.ROW_IDS / quote(self._name, safe="").replace(".", "%2E")

    def save(self, folder: Path) -> None:
        if self._iterator is not None:
            self._turn_to(ray_data_api.epoch_of(self._iterator))
        if self.is_used or self._ids:
            self._within(folder).mkdir(parents=True, exist_ok=True)
            table, file = self._table(), self._within(folder) / f"{self._epoch}-{self._worker.rank}.arrow"
            with pa.ipc.new_file(str(file), table.schema) as writer:  # Parquet would change the type of generated IDs
                writer.write(table)

    def load(self, folder: Path | None, *, first_stage: bool) -> bool:
        """Whether the checkpoint has this shard's rows. The ranks share its files out, however many wrote them."""
        files = sorted(self._within(folder).glob("*.arrow")) if folder else []
        if self._iterator is not None and (files or first_stage):
            raise ConfigurationError(
                f"The shard {self._name!r} was read before the resume, and Ray cannot move it afterwards. Before "
                "train() or resume(), only call its iter_ methods, and take no batch."
            )
        if self._iterator is None:
            self._is_lost = bool(folder) and not files
            self._epoch = int(files[0].stem.partition("-")[0]) if files else 0
            tables = (
                pa.ipc.open_file(file.read_bytes()).read_all() for file in files[self._worker.rank :: self._worker.size]
            )
            self._ids = [chunk for table in tables for chunk in table[0].chunks if len(chunk)]
        return bool(files)
