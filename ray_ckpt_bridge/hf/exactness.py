"""Say so where the Trainer's data handling keeps a resume from being exact."""

import random
from collections.abc import Sized
from typing import Any

import numpy
import torch

from ..core.log import logger
from . import transformers_api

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


class DrawWatch:
    """Notices a dataset or collator that draws from the global generators, between the first steps of a resume.

    The Trainer restores the random state only after it has fetched a batch, so those draws come out differently.
    """

    def __init__(self) -> None:
        self._before: object = None
        self.done = False

    def step_ended(self, control: Any) -> None:
        if not self.done:
            self._before = None if control.should_evaluate else _random_state()

    def epoch_began(self) -> None:
        self._before = None

    def step_began(self) -> None:
        if self._before is not None and not self.done:
            self.done = True
            if self._before != _random_state():
                logger.warning(
                    "The dataset or collator draws random numbers, as masking or augmentation does. The Trainer does "
                    f"not restore those draws in the middle of an epoch, {_DIFFERS} Saves by epoch resume exactly."
                )


def _random_state() -> object:
    _, keys, position, *_ = numpy.random.get_state()
    return random.getstate(), keys.tobytes(), position, torch.get_rng_state().numpy().tobytes()
