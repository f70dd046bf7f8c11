"""One rank's position in the training data. Lightning's own resume would train on the epoch's first batches again."""

import pickle
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ..cluster.group import Group
from ..core.log import logger
from ..state import devices, objects
from ..state.data.loader_position import LoaderTracker
from ..state.generators import HostGenerators
from ..upstream import dataloader_api, serialization_api
from . import lightning_api


def unpack(saved: dict[str, Any], *, weights_only: bool) -> None:
    """In a record of release 0.1.0, the batches that were read ahead are a pickle within the file."""
    if isinstance(saved["ahead"], bytes):
        with serialization_api.loading_onto(devices.placing(dict)):
            saved["ahead"] = (serialization_api.loads if weights_only else pickle.loads)(saved["ahead"])


class FitPosition:
    """A single plain `DataLoader` seeks. Stateful loaders and Ray Data restore their own state. Others are replayed."""

    def __init__(self, trainer: Any, group: Group) -> None:
        self._trainer, self._group = trainer, group
        self.awaits_resume = False
        self._loaders: list[Any] = []
        self._tracker: LoaderTracker | None = None  # if there is one plain loader
        self._awaits_pass = False  # whether a pass that begins now is the Trainer's
        self._idle_loaders = ExitStack()

    def close(self) -> None:
        if self._tracker:
            self._tracker.close()
        self._tracker = None

    # While training.

    def make_loaders(self, make: Callable[[], None]) -> None:
        with self._idle_loaders:
            make()
        self._awaits_pass = False

    def loaders_made(self, load_states: Callable[[], None]) -> None:
        if self.awaits_resume:
            self._idle_loaders.enter_context(lightning_api.idle_loaders(self._trainer))
        else:
            load_states()
            self._track()
            self._awaits_pass = True

    def _track(self) -> None:
        self.close()
        self._loaders = loaders = lightning_api.loaders(self._trainer)
        parts = ("dataset", "collate_fn", "batch_sampler", "sampler", "generator")
        self._generators = HostGenerators(
            loaders=[[getattr(each, p) for p in parts] if isinstance(each, DataLoader) else each for each in loaders]
        )
        self._random_at_pass_start = self._generators.states()
        if len(loaders) == 1 and dataloader_api.can_be_tracked(loaders[0]) and not objects.has_state_dict(loaders[0]):
            self._tracker = LoaderTracker(loaders[0], self._generators, self._claim_pass, self._group.keep_alive)

    def begin_pass(self, begin: Callable[[], None]) -> None:
        if lightning_api.begins_a_pass(self._trainer):
            self._random_at_pass_start, self._awaits_pass = self._generators.states(), True
        begin()
        self._awaits_pass = False

    def _claim_pass(self, is_restart: bool) -> bool:
        return self._awaits_pass or self._loaders[0].persistent_workers

    # The save.

    def _settings(self) -> list[Any]:
        """A saved position is useless once one of these has changed."""
        each = [
            [type(loader).__name__, *(getattr(loader, name, None) for name in ("batch_size", "num_workers"))]
            for loader in self._loaders
        ]
        return [self._trainer.world_size, *each]

    def record(self, *, between_epochs: bool) -> dict[str, Any]:
        self._generators.search()
        fetcher, tracker = lightning_api.fetcher(self._trainer), self._tracker
        taken = 0 if between_epochs else fetcher.fetched - len(fetcher.batches)
        return {
            "shape": self._settings(),
            "batches": (self._trainer.num_training_batches, self._trainer.accumulate_grad_batches),
            "taken": taken,
            "rows": taken * self._rows_per_batch(),
            "start": self._random_at_pass_start,
            "draws": self._generators.states(),
            "epochs": [dataset.epoch for dataset in self._datasets_with_epochs()],
            "position": tracker.position(taken) if tracker and taken else None,
            "carried": tracker.between_passes() if tracker else {},
            "states": [each.state_dict() for each in self._loaders] if self._are_stateful() else None,
            "ahead": [] if (tracker and tracker.iterator) or between_epochs else fetcher.batches,
        }

    def _rows_per_batch(self) -> int:
        """Summed over all ranks, if any number of ranks would take the rows in the same order. Otherwise 0."""
        if self._tracker and type((loader := self._tracker.loader).sampler) is DistributedSampler:
            return loader.sampler.num_replicas * (loader.batch_size or 0)
        return 0

    def _are_stateful(self) -> bool:
        return all(map(objects.has_state_dict, self._loaders))

    def _datasets_with_epochs(self) -> list[Any]:
        datasets = [getattr(loader, "dataset", None) for loader in self._loaders]
        return [each for each in datasets if hasattr(each, "set_epoch") and hasattr(each, "epoch")]

    # The resume.

    def resume(self, saved: dict[str, Any]) -> bool:
        """Call it before the first epoch begins. Returns whether the batches will be those that followed the save."""
        self.awaits_resume = False
        self._track()
        for dataset, epoch in zip(self._datasets_with_epochs(), saved["epochs"], strict=False):
            dataset.set_epoch(epoch)
        trainer = self._trainer
        is_same_epoch = saved["batches"] == (trainer.num_training_batches, trainer.accumulate_grad_batches)
        return saved["shape"] == self._settings() and (is_same_epoch or not saved["taken"])

    def before_the_next_epoch(self, saved: dict[str, Any], *, fits: bool) -> None:
        if not fits:
            if saved["states"] and self._group.rank == 0:
                logger.warning("The data is split in another way than at the save, so the loaders' state is not used.")
            return
        if self._tracker:
            self._tracker.carried = saved["carried"]
        for loader, state in zip(self._loaders, saved["states"] or (), strict=False):
            loader.load_state_dict(state)
            if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
                next(iter(loader), None)  # Lightning leaves a pass before its end, so the state is still of that pass
        self._generators.restore(saved["draws"])

    def go_to(self, saved: dict[str, Any], *, fits: bool) -> None:
        """Go to the saved position within its epoch. All ranks call it."""
        trainer, taken, self._awaits_pass = self._trainer, saved["taken"], True
        with self._group.together():
            if any(hasattr(loader, "shard") and type(loader).__module__.startswith("ray") for loader in self._loaders):
                lightning_api.begin_pass(trainer, ahead=saved["ahead"] if fits else None)
                if not fits and self._group.rank == 0:
                    logger.warning("The batch that each worker had read ahead from Ray Data is left out of this epoch.")
            elif not fits:
                taken = self._skip_trained_rows(saved)
            elif saved["position"] and self._tracker:
                self._tracker.resume_at(saved["position"])
                lightning_api.begin_pass(trainer)
            elif saved["states"] and not any(map(lightning_api.hides_its_sampler, self._loaders)):
                for loader, state in zip(self._loaders, saved["states"], strict=True):
                    loader.load_state_dict(state)
                lightning_api.begin_pass(trainer, ahead=saved["ahead"])
            else:
                self._replay(saved)
        self._group.agree("find the place in the data")
        self._awaits_pass, fetcher = False, lightning_api.fetcher(trainer)
        fetcher.fetched = len(fetcher.batches)  # Lightning adds the batches that it has counted itself
        lightning_api.count_batches(trainer, taken)
        if fits:
            self._random_at_pass_start = saved["start"]
            self._generators.restore(saved["draws"])

    def _replay(self, saved: dict[str, Any]) -> None:
        if self._group.rank == 0:
            logger.info(f"The data cannot seek, so the {saved['taken']} batches of this epoch so far are read again.")
        self._generators.restore(saved["start"])
        lightning_api.begin_pass(self._trainer)
        fetcher = lightning_api.fetcher(self._trainer)
        for _ in range(saved["taken"]):
            next(fetcher, None)
            self._group.keep_alive()
        fetcher.batches = saved["ahead"]

    def _skip_trained_rows(self, saved: dict[str, Any]) -> int:
        """Go to the latest whole step that skips no untrained row. Returns the number of batches skipped."""
        trainer, rows, taken = self._trainer, self._rows_per_batch(), 0
        repeated = "the epoch so far is"
        if self._tracker and rows and saved["rows"]:
            taken = min(saved["rows"] // rows, trainer.num_training_batches - 1)
            taken -= taken % trainer.accumulate_grad_batches
            self._tracker.skip(taken)
            repeated = f"{saved['rows'] - taken * rows} rows are"
        if self._group.rank == 0:
            logger.warning(f"The data is split in another way than at the save, so {repeated} trained on again.")
        lightning_api.begin_pass(trainer)
        return taken
