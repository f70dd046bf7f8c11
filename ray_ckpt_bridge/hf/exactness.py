"""Say so where the Trainer's data handling keeps a resume from being exact."""

from collections.abc import Sized
from typing import Any

from ..core.log import logger
from . import order, transformers_api

_DIFFERS = "so the result will differ from an uninterrupted run's."


def warn_of_data_order(args: Any, loader: Any, passes: int) -> None:
    """For a resume of anything but a Ray Data shard whose position was saved. `passes` had begun by the save."""
    sized = isinstance(getattr(loader, "dataset", None), Sized)
    if args.ignore_data_skip:
        logger.warning(f"With ignore_data_skip=True the epoch starts over and repeats rows, {_DIFFERS}")
    elif not sized and passes != 1:
        logger.warning(
            "The dataset has no length. If training had gone through it once already, the Trainer starts the "
            f"current pass over and repeats rows, {_DIFFERS}"
        )
    elif sized and transformers_api.ACCUMULATES_ACROSS_EPOCHS and len(loader) % args.gradient_accumulation_steps:
        logger.warning(
            "gradient_accumulation_steps does not divide the batches of an epoch. After the first epoch, this "
            f"Transformers then resumes at another batch, {_DIFFERS} Transformers 4.46 mends that."
        )


def warn_of_a_lost_shuffle(loader: Any, state: Any) -> None:
    """For a resume that has no record of the epoch's order."""
    if (state.epoch or 0) >= 1 and order.shuffles_by_history(loader):
        logger.warning(
            "The sampler shuffles from a running random state, which only a prepared Trainer saves and restores. This "
            "epoch may come in another order and repeat rows, and the result may differ from an uninterrupted run's."
        )


class DrawWatch:
    """Notices a dataset or collator that draws random numbers, between the first steps of a resume.

    The Trainer restores the global generators only after it has fetched a batch, and no others at all.
    """

    def __init__(self, trainer: Any, *, within_epoch: bool) -> None:
        self._holders = [trainer.data_collator, trainer.train_dataset]
        self._global = order.global_generators() if within_epoch else {}
        self._before: str | None = None
        self.done = False

    def _random_state(self) -> str:
        own = {name: each for holder in self._holders for name, each in order.own_generators(holder).items()}
        return order.states_of({**self._global, **own})

    def step_ended(self, control: Any) -> None:
        if not self.done:
            self._before = None if control.should_evaluate else self._random_state()

    def epoch_began(self) -> None:
        self._before = None

    def step_began(self) -> None:
        if self._before is not None and not self.done:
            self.done = True
            if self._before != self._random_state():
                logger.warning(
                    "The dataset or collator draws random numbers, as masking or augmentation does. The Trainer does "
                    "not restore those draws, so the result may differ from an uninterrupted run's. Saves by epoch "
                    "resume exactly if the draws come from the global generators."
                )
