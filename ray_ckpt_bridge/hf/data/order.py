"""Restore the order of an epoch and the position in it, and warn where that cannot be done.

The Trainer saves the random state at the time of the save. But a sampler shuffled with the state at the epoch's start,
and may have a generator of its own, as with `group_by_length` and with the default sampler before Transformers 4.38.
The missing state goes under more keys of each rank's random-state file, which the Trainer ignores.
"""

from collections.abc import Iterator, Sized
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset
from transformers.trainer_utils import get_last_checkpoint

from ...cluster.group import Group
from ...cluster.ray import shards
from ...cluster.run import Run
from ...core.log import logger
from ...core.manifest import Manifest
from ...engine.parts import Part, Save, Start, with_state
from ...state import generators
from ...state.data.shard_reader import ShardReader
from ...state.random_state import RandomState
from ...upstream import accelerate_api, dataloader_api
from .. import transformers_api
from ..schedule import is_between_epochs
from .position import TrainerPosition
from .resize import Resize

KEY, PLACE_KEY = "ray_ckpt_bridge", "ray_ckpt_bridge_place"
_DIFFERS = "so the result will differ from an uninterrupted run's."


class DataOrder(Part):
    def __init__(self, trainer: Any, run: Run, group: Group, resize: Resize) -> None:
        self._trainer, self._run, self._group, self._resize = trainer, run, group, resize
        self.folder = ""  # the checkpoint that training resumes from
        self.passes = 0  # that have begun, over the data
        self.reader: ShardReader | None = None
        self.seeks = False  # whether the reader seeks by itself, so that the Trainer must skip nothing
        self._start: Start | None = None
        self._random_data_check: _RandomDataCheck | None = None
        self._loader: Any = None
        self._position: TrainerPosition | None = None
        self._loading = False
        self._before_hooks: str | None = None  # the random state of a resume between epochs
        self._after_hooks: RandomState | None = None  # if the callbacks have drawn from that
        self._epoch_start: str | None = None  # the generators' states at the start of this epoch

    def resume_from(self, folder: str | bool | None, start: Start | None) -> None:
        self.folder = get_last_checkpoint(self._trainer.args.output_dir) if folder is True else str(folder)
        self._start = start

    def describe(self, draft: Manifest, name: str) -> Manifest:
        return with_state(draft, {"passes": self.passes})

    def rank_notes(self) -> dict[str, Any]:
        return {"data": self.reader.position()} if self.reader else {}

    @property
    def goes_on_within_an_epoch(self) -> bool:
        return bool(self._position or self.reader) and (self.seeks or not self._trainer.args.ignore_data_skip)

    def read_shard(self, iterable: Any) -> Any:
        is_first = self.reader is None
        self.reader, start, args = ShardReader(iterable), self._start, self._trainer.args
        position = start and (start.notes or (start.manifest.state.get("ranks") or [{}])[0]).get("data")
        self.seeks = bool(position) and (self.seeks or not args.ignore_data_skip)
        shard, batches = shards.follow(self._run, iterable), 0
        if start and position and self.seeks:
            batches = position["batches"] * start.manifest.world_size // self._group.size
            self.reader.resume_at(
                position["batches"] if shard else batches,
                self._load_random_state,
                left_out=shard is not None,
                evaluates_epochs=transformers_api.eval_strategy(args) == "epoch",
            )
        if shard and is_first and not shard.load(Path(self.folder) if self.seeks else None) and self.seeks:
            shard.skip(batches)
        return self.reader.loader()

    def _load_random_state(self) -> None:
        self._loading = True
        self._trainer._load_rng_state(self.folder)
        self._loading = False

    @property
    def has_random_state(self) -> bool:
        """Whether the random state was loaded before the first batches were made. Loading it again would undo them."""
        is_loaded = (
            self._after_hooks
            or self._resize.restore_own_random_state
            or (self._position and self._position.has_random_state)
        )
        return bool(is_loaded) and not self._loading

    @contextmanager
    def following(self) -> Iterator[None]:
        """Wraps the Trainer's loop."""
        try:
            with transformers_api.skipping_by(lambda *rest: self._position and self._position.skipping(*rest)):
                yield
        finally:
            self._track(None)

    def _track(self, loader: Any) -> None:
        if self._position:
            self._position.close()
        self._position = None
        if transformers_api.SKIPS_IN_ONE_PLACE and _can_be_followed(loader):
            self._position = TrainerPosition(self._trainer, self._group, loader, self._load_random_state)

    def epoch_begins(self) -> None:
        """Before the callbacks. The Trainer would load the random state only after they have drawn from it."""
        state = self._trainer.state
        if self._loader is None and self._start and state.global_step and is_between_epochs(state):
            self._load_random_state()
            self._before_hooks = generators.dump_states(generators.GLOBAL)

    def callbacks_began(self) -> None:
        if self._before_hooks not in (None, generators.dump_states(generators.GLOBAL)):
            self._after_hooks = RandomState.capture()
        self._before_hooks = None

    def epoch_began(self, loader: Any, *, after_an_evaluation: bool) -> None:
        trainer, is_first, self._loader = self._trainer, loader is not self._loader, loader
        is_tracked = not self.reader and self._group.size == trainer.args.world_size
        if is_first and is_tracked:
            self._track(loader)
            shards.follow(self._run, loader)
        if self._position:
            self._position.epoch_began()
        if is_first and trainer.state.global_step:
            self._resume(loader, is_tracked)
            if after_an_evaluation and is_between_epochs(trainer.state):
                self._load_random_state()  # the epoch starts from the random state after that evaluation
            elif self._after_hooks:
                self._after_hooks.restore()
        if self._resize.batching and is_tracked and not (is_first and not is_between_epochs(trainer.state)):
            self._shuffle_like_rank_0(loader, is_resumed=is_first and trainer.state.global_step > 0)
        if self._random_data_check:
            self._random_data_check.epoch_began()
        self.passes += 1
        if is_tracked:
            self._epoch_start = generators.dump_states(_order_generators(loader))

    def _shuffle_like_rank_0(self, loader: Any, *, is_resumed: bool) -> None:
        """A rank that a resize added has random state of its own, but must shuffle as the others do."""
        if not generators.shuffles_by_history(loader):
            return
        if is_resumed:
            self._load_random_state()
        own, rank = generators.dump_states(generators.GLOBAL), self._group.rank
        generators.load_states(generators.GLOBAL, self._group.agree("shuffle alike", None if rank else own))
        self._resize.restore_own_random_state = partial(generators.load_states, generators.GLOBAL if rank else {}, own)

    def _resume(self, loader: Any, is_tracked: bool) -> None:
        trainer, notes = self._trainer, self._start.manifest.state if self._start else {}
        self.passes = max(0, notes.get("passes", 2) - 1)
        has_position = self._restore(loader) if is_tracked else self.seeks
        if self._group.rank == 0 and not has_position:
            _warn_of_data_order(trainer.args, loader, notes.get("passes", 0))
            self._random_data_check = _RandomDataCheck(trainer, within_epoch=not is_between_epochs(trainer.state))

    def _restore(self, loader: Any) -> bool:
        """Returns whether the position was restored, and not only the order."""
        trainer, position = self._trainer, self._position
        is_resized = self._resize.is_new or bool(self._start and self._start.manifest.world_size != self._group.size)
        file = transformers_api.saved_random_state(Path(self.folder), 0 if is_resized else self._group.rank)
        saved = transformers_api.read_random_state(file) if file else {}
        is_moved = is_resized and self._resize.counts_rows and isinstance(loader.dataset, IterableDataset)
        if position and is_moved and saved.get(PLACE_KEY):
            saved[PLACE_KEY] = position.for_this_split(saved[PLACE_KEY])
        fits = bool(position and position.fits(saved.get(PLACE_KEY))) and not trainer.args.ignore_data_skip
        # On all ranks or on none, as each rank takes its share of one common order.
        has_order, fits = self._group.agree(
            "restore the order of the data", [KEY in saved, fits], lambda ranks: [*map(all, zip(*ranks, strict=True))]
        )
        if has_order:
            generators.load_states(_order_generators(loader), saved[KEY])
        else:
            if self._group.rank == 0:
                warn_of_a_lost_shuffle(loader, trainer.state)
            if is_between_epochs(trainer.state):
                self._load_random_state()  # the Trainer is about to, and this epoch starts from there
        if position and fits:
            position.resume(saved[PLACE_KEY])
        elif is_moved and self._group.rank == 0:
            logger.warning("The checkpoint's place in the stream does not fit this loader, so rows may be repeated.")
        elif is_resized and has_order and not is_between_epochs(trainer.state):
            self._resize.restore_own_random_state = self._load_random_state  # the epoch's order is drawn first
        return fits

    def step_began(self) -> None:
        if self._random_data_check:
            self._random_data_check.step_began()

    def batch_trained(self) -> None:
        if self._position:
            self._position.batch_trained()

    def step_ended(self, control: Any) -> None:
        self.batch_trained()
        if self._random_data_check:
            self._random_data_check.step_ended(control)

    def epoch_ended(self, control: Any) -> None:
        if self._position:
            self._position.epoch_ended(control)

    def save(self, save: Save) -> None:
        file, states = save.folder / transformers_api.random_state_name(self._trainer.args), self._epoch_start
        if states and is_between_epochs(self._trainer.state):
            states = generators.dump_states(_order_generators(self._loader)) if transformers_api.READS_AHEAD else None
        if states and file.is_file():
            position = self._position and self._position.record()
            transformers_api.add_to_random_state(file, {KEY: states, PLACE_KEY: position})


def _can_be_followed(loader: Any) -> bool:
    is_in_order = getattr(accelerate_api.inner_loader(loader), "in_order", True)
    return dataloader_api.CAN_TRACK and is_in_order and hasattr(loader, "__dict__") and hasattr(loader, "__iter__")


def _order_generators(loader: Any) -> dict[str, Any]:
    """All that the order of an epoch can depend on."""
    return generators.GLOBAL | generators.of_samplers(loader)


def _warn_of_data_order(args: Any, loader: Any, passes: int) -> None:
    """For a resume that leaves the skipping to the Trainer. `passes` had begun by the save."""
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


class _RandomDataCheck:
    """Warns if the dataset or collator draws random numbers after a resume that did not restore their state.

    The Trainer restores the global generators only after it has fetched a batch, and no others at all.
    """

    def __init__(self, trainer: Any, *, within_epoch: bool) -> None:
        self._holders = [trainer.data_collator, trainer.train_dataset]
        self._global = generators.GLOBAL if within_epoch else {}
        self._before: str | None = None
        self.done = False

    def _random_state(self) -> str:
        return generators.dump_states(self._global | generators.among_attributes(*self._holders))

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
                    "The dataset or collator draws random numbers, as masking or augmentation does. The checkpoint has "
                    "no record of those draws that fits this job, so the result may differ from an uninterrupted run's."
                )
