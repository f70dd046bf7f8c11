"""Bring back the order of an epoch and the place in it, and say so where that cannot be done.

The Trainer saves the random state of the moment, but a sampler shuffled with the one of the epoch's start, and may
keep a generator of its own. `group_by_length` does, and so does the default sampler before Transformers 4.38.
What is missing goes under one more key of each rank's random-state file, which the Trainer ignores.
"""

from collections.abc import Sized
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import get_last_checkpoint

from ..cluster.engine import Start
from ..cluster.group import Group
from ..core.log import logger
from ..state import generators
from ..state.data_position import ShardReader
from . import transformers_api
from .schedule import is_between_epochs

KEY = "ray_ckpt_bridge"
_DIFFERS = "so the result will differ from an uninterrupted run's."


class DataOrder:
    def __init__(self, trainer: Any, group: Group) -> None:
        self._trainer, self._group = trainer, group
        self.folder = ""  # that training resumes from
        self.passes = 0  # that have begun
        self.reader: ShardReader | None = None
        self.seeks = False  # whether the reader finds its place, so that the Trainer must skip nothing
        self._start: Start | None = None
        self._watch: DrawWatch | None = None
        self._loader: Any = None
        self._epoch_start: str | None = None  # the generators, as this epoch found them

    def resume_from(self, folder: str | bool | None, start: Start | None) -> None:
        self.folder = get_last_checkpoint(self._trainer.args.output_dir) if folder is True else str(folder)
        self._start = start

    def notes(self) -> dict[str, Any]:
        return {"data": self.reader.position()} if self.reader else {}

    def read_shard(self, shard: Any) -> Any:
        self.reader, start, args = ShardReader(shard), self._start, self._trainer.args
        position = start and (start.notes or (start.manifest.state.get("ranks") or [{}])[0]).get("data")
        if position and (self.seeks or not args.ignore_data_skip):
            self.seeks = True
            by_epoch = transformers_api.eval_strategy(args) == "epoch"
            self.reader.resume_at(position, self._load_random_state, evaluates_epochs=by_epoch)
        return self.reader.loader()

    def _load_random_state(self) -> None:
        self._trainer._load_rng_state(self.folder)

    def resumed(self, loader: Any) -> None:
        saved = self._start.manifest.state if self._start else {}
        if self._group.rank == 0 and not self.seeks:
            _warn_of_data_order(self._trainer.args, loader, saved.get("passes", 0))
            self._watch = DrawWatch(self._trainer, within_epoch=not is_between_epochs(self._trainer.state))
        self.passes = max(0, saved.get("passes", 2) - 1)

    def epoch_began(self, loader: Any) -> None:
        self.passes += 1
        if self._watch:
            self._watch.epoch_began()
        if not self.reader and self._group.size == self._trainer.args.world_size:
            self._loader = loader
            if self._trainer.state.global_step and self._epoch_start is None:
                self._restore(loader)
            self._epoch_start = generators.states_of(generators.behind(self._loader))

    def _restore(self, loader: Any) -> None:
        file = Path(self.folder, transformers_api.random_state_name(self._trainer.args))
        states = transformers_api.read_random_state(file).get(KEY) if file.is_file() else None
        # On all ranks or on none: each takes its share of what must be the same order.
        if self._group.agree("restore the order of the data", states is not None, all) and states:
            generators.put_back(generators.behind(loader), states)
            return
        if self._group.rank == 0:
            warn_of_a_lost_shuffle(loader, self._trainer.state)
        if is_between_epochs(self._trainer.state):
            self._load_random_state()  # the Trainer is about to, and this epoch starts from there

    def step_began(self) -> None:
        if self._watch:
            self._watch.step_began()

    def step_ended(self, control: Any) -> None:
        if self._watch:
            self._watch.step_ended(control)

    def save(self, folder: Path) -> None:
        file, states = folder / transformers_api.random_state_name(self._trainer.args), self._epoch_start
        if states and is_between_epochs(self._trainer.state):
            states = generators.states_of(generators.behind(self._loader)) if transformers_api.READS_AHEAD else None
        if states and file.is_file():
            torch.save({**transformers_api.read_random_state(file), KEY: states}, file)


def _warn_of_data_order(args: Any, loader: Any, passes: int) -> None:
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
    """For a resume that has no record of the epoch's generators."""
    if (state.epoch or 0) >= 1 and generators.shuffles_by_history(loader):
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
        self._global = generators.global_generators() if within_epoch else {}
        self._before: str | None = None
        self.done = False

    def _random_state(self) -> str:
        own = {name: each for holder in self._holders for name, each in generators.own_generators(holder).items()}
        return generators.states_of({**self._global, **own})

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
