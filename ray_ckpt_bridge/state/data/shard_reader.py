"""Resume a Ray Data shard at its saved position. The Trainer would skip as many batches as all passes had taken."""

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
        self._restore_random_state: Callable[[], None] = lambda: None
        self._evaluates_epochs = False

    def loader(self) -> DataLoader:
        return DataLoader(self, batch_size=1, collate_fn=lambda batches: batches[0])

    def position(self) -> dict[str, Any]:
        return {"batches": self._taken}

    def resume_at(
        self, batches: int, restore_random_state: Callable[[], None], *, left_out: bool, evaluates_epochs: bool
    ) -> None:
        """`restore_random_state` is called once the position is reached, as starting a pass draws random numbers.

        With `left_out`, the shard itself leaves out the rows of those batches.
        """
        self._resumed_at, self._restore_random_state = batches, restore_random_state
        self._left_out, self._evaluates_epochs = left_out, evaluates_epochs

    def __iter__(self) -> Iterator[Any]:
        skip, self._resumed_at = self._resumed_at, 0
        self._taken = skip if self._left_out else 0
        for batch in self._shard:
            if self._left_out and skip and self._taken == skip:
                self._restore_random_state()
            self._taken += 1
            if self._taken > skip:
                yield batch
            elif self._taken == skip:
                self._restore_random_state()
        taken, self._taken = self._taken, 0
        if skip and taken <= skip:
            # The save fell on the end of a pass. An empty epoch would make the Trainer stop for good.
            self._restore_random_state()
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
