"""Resume a Ray Data shard where it stood. The Trainer would skip as many batches as all passes had taken."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ...core.log import logger


class ShardReader(IterableDataset):
    def __init__(self, shard: Any) -> None:
        self._shard = shard
        self._taken = 0  # batches of this pass
        self._resumed_at = 0
        self._left_out = False
        self._in_place: Callable[[], None] = lambda: None
        self._evaluates_epochs = False

    def loader(self) -> DataLoader:
        return DataLoader(self, batch_size=1, collate_fn=lambda batches: batches[0])

    def position(self) -> dict[str, Any]:
        return {"batches": self._taken}

    def resume_at(self, batches: int, in_place: Callable[[], None], *, left_out: bool, evaluates_epochs: bool) -> None:
        """`in_place` restores the random state, which starting a pass has moved. With `left_out`, Ray does not give
        those batches' rows again."""
        self._resumed_at, self._in_place = batches, in_place
        self._left_out, self._evaluates_epochs = left_out, evaluates_epochs

    def __iter__(self) -> Iterator[Any]:
        skip, self._resumed_at = self._resumed_at, 0
        self._taken = skip if self._left_out else 0
        if self._taken:
            self._in_place()
        for batch in self._shard:
            self._taken += 1
            if self._taken > skip:
                yield batch
            elif self._taken == skip:
                self._in_place()
        taken, self._taken = self._taken, 0
        if skip and taken <= skip:
            # The save fell on the end of a pass. An empty epoch would make the Trainer stop for good.
            if taken < skip:
                logger.warning(
                    f"The Ray Data shard has {taken} batches, and had given {skip} before the restart. The next pass "
                    "begins, and the result will differ from an uninterrupted run's."
                )
            elif self._evaluates_epochs:
                logger.warning(
                    "The checkpoint was saved just before an end-of-epoch evaluation, which this resume misses. The "
                    "result may differ from an uninterrupted run's."
                )
            yield from self.loader()
