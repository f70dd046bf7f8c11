"""One rank's place in the training data. Lightning's own resume reads the epoch's first batches again."""

import pickle
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ..cluster.group import Group
from ..core.log import logger
from ..state import devices, objects
from ..state.data.loader_position import Position, Reading
from ..state.randomness.draws import Draws
from ..upstream import dataloader_api, datasets_api, serialization_api
from . import lightning_api


def unpack(saved: dict[str, Any], *, weights_only: bool) -> None:
    """In a record of release 0.1.0, the batches that were read ahead are a pickle within the file."""
    if isinstance(saved["ahead"], bytes):
        with serialization_api.loading_onto(devices.placing(dict)):
            saved["ahead"] = (serialization_api.loads if weights_only else pickle.loads)(saved["ahead"])


class Place:
    """One plain `DataLoader` seeks. Loaders with a state get it back, Ray Data keeps its own, and others are reread."""

    def __init__(self, trainer: Any, group: Group) -> None:
        self._trainer, self._group = trainer, group
        self.awaits_resume = False
        self._loaders: list[Any] = []
        self._plain: Any = None  # the loader that is followed
        self._reading: Reading | None = None
        self._ours = False  # whether a pass that begins now is the Trainer's
        self._position: Position | None = None  # that the next pass begins at
        self._carried: dict[str, Any] = {}  # into the next pass, by persistent workers
        self._making = ExitStack()

    def close(self) -> None:
        if self._plain is not None:
            dataloader_api.release_loader(self._plain)
        self._plain = self._reading = None

    # While training.

    def make_loaders(self, make: Callable[[], None]) -> None:
        with self._making:
            make()
        self._ours = False

    def loaders_made(self, load_states: Callable[[], None]) -> None:
        if self.awaits_resume:
            self._making.enter_context(lightning_api.idle_loaders(self._trainer))
        else:
            load_states()
            self._follow()
            self._ours = True

    def _follow(self) -> None:
        self.close()
        self._loaders = loaders = lightning_api.loaders(self._trainer)
        parts = ("dataset", "collate_fn", "batch_sampler", "sampler", "generator")
        self._draws = Draws(
            loaders=[[getattr(each, p) for p in parts] if isinstance(each, DataLoader) else each for each in loaders]
        )
        self._start, self._carried = self._draws.states(), {}
        if len(loaders) == 1 and dataloader_api.can_follow(loaders[0]) and not objects.has_state_dict(loaders[0]):
            self._plain = loaders[0]
            dataloader_api.follow_loader(self._plain, self._begin, self._begin_again)

    def begin_pass(self, begin: Callable[[], None]) -> None:
        if lightning_api.begins_a_pass(self._trainer):
            self._start, self._ours = self._draws.states(), True
        begin()
        self._ours = False

    def _begin(self) -> Reading | None:
        if not (self._ours or self._plain.persistent_workers):
            return None
        position, carried, self._position, self._carried = self._position, self._carried, None, {}
        self._reading = Reading(self._plain, self._draws, ahead=1, seeks=datasets_api.can_seek(self._plain.dataset))
        if position:
            self._reading.go_to(position, self._group.pulse)
        else:
            self._reading.begin(**carried)
        return self._reading

    def _begin_again(self) -> None:
        assert self._reading
        self._reading.begin_again()

    # The save.

    def _shape(self) -> list[Any]:
        """A place means nothing once one of these has changed."""
        each = [
            [type(loader).__name__, *(getattr(loader, name, None) for name in ("batch_size", "num_workers"))]
            for loader in self._loaders
        ]
        return [self._trainer.world_size, *each]

    def record(self, *, between_epochs: bool) -> dict[str, Any]:
        self._draws.find()
        fetcher, reading = lightning_api.fetcher(self._trainer), self._reading
        taken = 0 if between_epochs else fetcher.fetched - len(fetcher.batches)
        return {
            "shape": self._shape(),
            "batches": (self._trainer.num_training_batches, self._trainer.accumulate_grad_batches),
            "taken": taken,
            "rows": taken * self._rows_per_batch(),
            "start": self._start,
            "draws": self._draws.states(),
            "epochs": [dataset.epoch for dataset in self._counting_epochs()],
            "position": reading.position(taken) if reading and taken else None,
            "carried": reading.between_passes() if reading else {},
            "states": [each.state_dict() for each in self._loaders] if self._are_stateful() else None,
            "ahead": [] if reading or between_epochs else fetcher.batches,
        }

    def _rows_per_batch(self) -> int:
        """Of all ranks, where any number of them takes the rows in the same order. Otherwise 0."""
        sampler: Any = getattr(self._plain, "sampler", None)
        return sampler.num_replicas * (self._plain.batch_size or 0) if type(sampler) is DistributedSampler else 0

    def _are_stateful(self) -> bool:
        return all(map(objects.has_state_dict, self._loaders))

    def _counting_epochs(self) -> list[Any]:
        datasets = [getattr(loader, "dataset", None) for loader in self._loaders]
        return [each for each in datasets if hasattr(each, "set_epoch") and hasattr(each, "epoch")]

    # The resume.

    def resume(self, saved: dict[str, Any]) -> bool:
        """Before the first epoch begins. Says whether the batches will be those that followed the save."""
        self.awaits_resume = False
        self._follow()
        for dataset, epoch in zip(self._counting_epochs(), saved["epochs"], strict=False):
            dataset.set_epoch(epoch)
        trainer = self._trainer
        is_same_epoch = saved["batches"] == (trainer.num_training_batches, trainer.accumulate_grad_batches)
        return saved["shape"] == self._shape() and (is_same_epoch or not saved["taken"])

    def before_the_next_epoch(self, saved: dict[str, Any], *, fits: bool) -> None:
        if not fits:
            if saved["states"] and self._group.rank == 0:
                logger.warning("The data is split in another way than at the save, so the loaders' state is not used.")
            return
        self._carried = saved["carried"]
        for loader, state in zip(self._loaders, saved["states"] or (), strict=False):
            loader.load_state_dict(state)
            if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
                next(iter(loader), None)  # Lightning leaves a pass before its end, so the state is still of that pass
        self._draws.put_back(saved["draws"])

    def go_to(self, saved: dict[str, Any], *, fits: bool) -> None:
        """Within the epoch of the save. All ranks call it."""
        trainer, taken, self._ours = self._trainer, saved["taken"], True
        with self._group.together():
            if any(hasattr(loader, "shard") and type(loader).__module__.startswith("ray") for loader in self._loaders):
                lightning_api.begin_pass(trainer, ahead=saved["ahead"] if fits else None)
                if not fits and self._group.rank == 0:
                    logger.warning("The batch that each worker had read ahead from Ray Data is left out of this epoch.")
            elif not fits:
                taken = self._go_near(saved)
            elif saved["position"] and self._plain is not None:
                self._position = saved["position"]
                lightning_api.begin_pass(trainer)
            elif saved["states"] and not any(map(lightning_api.hides_its_sampler, self._loaders)):
                for loader, state in zip(self._loaders, saved["states"], strict=True):
                    loader.load_state_dict(state)
                lightning_api.begin_pass(trainer, ahead=saved["ahead"])
            else:
                self._read_again(saved)
        self._group.agree("find the place in the data")
        self._ours, fetcher = False, lightning_api.fetcher(trainer)
        fetcher.fetched = len(fetcher.batches)  # Lightning adds those that it has counted
        lightning_api.count_batches(trainer, taken)
        if fits:
            self._start = saved["start"]
            self._draws.put_back(saved["draws"])

    def _read_again(self, saved: dict[str, Any]) -> None:
        if self._group.rank == 0:
            logger.info(f"The data cannot seek, so the {saved['taken']} batches of this epoch so far are read again.")
        self._draws.put_back(saved["start"])
        lightning_api.begin_pass(self._trainer)
        fetcher = lightning_api.fetcher(self._trainer)
        for _ in range(saved["taken"]):
            next(fetcher, None)
            self._group.pulse()
        fetcher.batches = saved["ahead"]

    def _go_near(self, saved: dict[str, Any]) -> int:
        """To the latest whole step that passes over no untrained row. Returns its count of batches."""
        trainer, rows, taken = self._trainer, self._rows_per_batch(), 0
        if rows and saved["rows"]:
            taken = min(saved["rows"] // rows, trainer.num_training_batches - 1)
            taken -= taken % trainer.accumulate_grad_batches
            makers = [None] * max(self._plain.num_workers, 1)
            start = {"draws": self._draws.states(), "makers": makers, "seed": None}
            self._position = {"start": start, "batches": taken, "makers": makers, "turn": 0, "ahead": []}
        if self._group.rank == 0:
            outcome = f"{saved['rows'] - taken * rows} rows are" if self._position else "the epoch so far is"
            logger.warning(f"The data is split in another way than at the save, so {outcome} trained on again.")
        lightning_api.begin_pass(trainer)
        return taken
