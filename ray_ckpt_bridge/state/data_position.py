"""Resume a Ray Data shard where it stood. The Trainer would skip as many batches as all passes had taken."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch.utils.data import DataLoader, IterableDataset

from ..core.log import logger


class ShardReader(IterableDataset):
    def __init__(self, shard: Any) -> None:
        self._shard = shard
        self._taken = 0  # batches of this pass
        self._ends: list[Any] = []  # its first and its latest batch
        self._saved: dict[str, Any] | None = None
        self._after_skip: Callable[[], None] = lambda: None
        self._evaluates_epochs = False

    def loader(self) -> DataLoader:
        return DataLoader(self, batch_size=1, collate_fn=lambda batches: batches[0])

    def position(self) -> dict[str, Any]:
        return {"batches": self._taken, "digest": _digest(self._ends)}

    def resume_at(self, position: dict[str, Any], after_skip: Callable[[], None], *, evaluates_epochs: bool) -> None:
        """`after_skip` restores the random state, which starting a pass has moved."""
        self._saved, self._after_skip, self._evaluates_epochs = position, after_skip, evaluates_epochs

    def __iter__(self) -> Iterator[Any]:
        saved, self._saved = self._saved, None
        skip = saved["batches"] if saved else 0
        self._taken, self._ends = 0, []
        for batch in self._shard:
            self._taken += 1
            self._ends[1:] = [dict(batch) if isinstance(batch, Mapping) else batch]
            if self._taken > skip:
                yield batch
            elif self._taken == skip:
                if self.position() != saved:
                    _warn_of_another_order(skip)
                self._after_skip()
        taken, self._taken, self._ends = self._taken, 0, []
        if skip and taken <= skip:
            # The save fell on the end of a pass. An empty epoch would make the Trainer stop for good.
            if taken < skip:
                _warn_of_another_order(skip)
            elif self._evaluates_epochs:
                logger.warning(
                    "The checkpoint was saved just before an end-of-epoch evaluation, which this resume misses. The "
                    "result may differ from an uninterrupted run's."
                )
            yield from self.loader()


def _warn_of_another_order(skipped: int) -> None:
    logger.warning(
        f"The Ray Data shard gave other batches than before the restart. {skipped} batches were skipped, so in this "
        "pass some rows are trained on twice and others never, and the result will differ from an uninterrupted run's. "
        "Seed every shuffle, and set preserve_order in the dataset's execution options."
    )


def _digest(value: Any) -> str:
    if isinstance(value, Mapping):
        data = repr([(key, _digest(item)) for key, item in value.items()]).encode()
    elif isinstance(value, list | tuple):
        data = repr([_digest(item) for item in value]).encode()
    elif isinstance(value, torch.Tensor):
        data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    else:
        data = pickle.dumps(value.tolist() if hasattr(value, "tolist") else value)
    return xxhash.xxh3_64_hexdigest(data)
