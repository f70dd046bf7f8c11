"""One rank's position in the training data. Lightning's own resume would train on the epoch's first batches again."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ..cluster.group import Group
from ..cluster.ray import shards
from ..cluster.run import Run
from ..core.batching import Split
from ..core.log import logger
from ..state import devices
from ..state.data import rows_left
from ..state.data.cursor import Cursor, Record
from ..state.data.same_steps import can_be_split_anew
from ..state.generators import HostGenerators
from ..upstream import serialization_api
from . import lightning_api
from .resize import Resize


def unpacked(ahead: Any, *, weights_only: bool) -> list[Any]:
    """In a record of release 0.1.0, the batches that were read ahead are a pickle within the file."""
    with serialization_api.loading_onto(devices.placing(dict)):
        return (serialization_api.loads if weights_only else pickle.loads)(ahead) if isinstance(ahead, bytes) else ahead


def upgraded(saved: Record, *, weights_only: bool, has_rows: bool) -> Record:
    """A record of release 0.1.0 has the cursor's fields among its own."""
    if "cursor" in saved:
        return saved
    ahead = unpacked(saved["ahead"], weights_only=weights_only)
    cursor = {key: saved[key] for key in ("taken", "draws", "epochs", "position")} | {"workers": [saved["carried"]]}
    cursor |= {"pass": {"draws": saved["start"], "epochs": saved["epochs"]}, "given": saved["taken"] + len(ahead)}
    (workers, (_, rows, _), *_), accumulation = saved["shape"], saved["batches"][1]
    return {
        **saved,
        "cursor": cursor,
        "ahead": ahead,
        "meant": (rows or 1, accumulation, workers),
        "has_rows": has_rows,
    }


class FitPosition:
    def __init__(self, trainer: Any, run: Run, group: Group, resize: Resize) -> None:
        self._trainer, self._run, self._group, self._resize = trainer, run, group, resize
        self.awaits_resume = False
        self._cursor: Cursor | None = None
        self._shards: list[Any] = []  # of Ray Data, which go on by themselves
        self._awaits_pass = False  # whether a pass that begins now is the Trainer's
        self._idle_loaders = ExitStack()

    def close(self) -> None:
        if self._cursor:
            self._cursor.close()
        self._cursor = None

    # While training.

    def make_loaders(self, make: Callable[[], None]) -> None:
        with self._idle_loaders:
            make()
        self._awaits_pass = False

    def loaders_made(self, load_states: Callable[[], None]) -> None:
        self._resize.plan()
        if self.awaits_resume:
            self._idle_loaders.enter_context(lightning_api.idle_loaders(self._trainer))
        else:
            load_states()
            self._track()
            self._awaits_pass = True

    def _track(self) -> Cursor:
        self.close()
        loaders, parts = (
            lightning_api.loaders(self._trainer),
            ("dataset", "collate_fn", "batch_sampler", "sampler", "generator"),
        )
        found = HostGenerators(
            loaders=[[getattr(each, p) for p in parts] if isinstance(each, DataLoader) else each for each in loaders]
        )
        self._shards = [*filter(None, (shards.follow(self._run, each) for each in loaders))]
        cursor = self._cursor = Cursor(
            lightning_api.combined_loader(self._trainer), self._group.keep_alive, found=found
        )
        cursor.follow(self._begin)
        return cursor

    def _begin(self) -> Iterator[Any] | None:
        return self._cursor.begin() if self._awaits_pass and self._cursor else None

    def begin_pass(self, begin: Callable[[], None]) -> None:
        if lightning_api.begins_a_pass(self._trainer):
            self._awaits_pass = True
        begin()
        self._awaits_pass = False

    # The save.

    def _settings(self) -> list[Any]:
        """A saved position is useless once one of these has changed."""
        each = [
            [type(loader).__name__, *(getattr(loader, name, None) for name in ("batch_size", "num_workers"))]
            for loader in lightning_api.loaders(self._trainer)
        ]
        return [self._trainer.world_size, *each]

    def record(self, *, between_epochs: bool) -> Record:
        assert self._cursor and self._resize.meant
        fetcher, cursor = lightning_api.fetcher(self._trainer), self._cursor
        taken = 0 if between_epochs else fetcher.fetched - len(fetcher.batches)
        for shard in self._shards:
            shard.untrained = len(fetcher.batches) if taken else 0
            if not taken:
                shard.forget_pass()
        return {
            "shape": self._settings(),
            "batches": (self._trainer.num_training_batches, self._trainer.accumulate_grad_batches),
            "meant": tuple(self._resize.meant),
            "taken": taken,
            "is_in_order": self._is_in_order() and not cursor.earlier_rows,
            "cursor": cursor.within_the_pass(taken) if taken and not self._shards else cursor.between_passes(),
        }

    # The resume.

    def resume(self, saved: Record) -> bool:
        """Call it before the first epoch begins. Returns whether the batches will be those that followed the save."""
        self.awaits_resume = False
        self._track()
        trainer = self._trainer
        is_same_epoch = saved["batches"] == (trainer.num_training_batches, trainer.accumulate_grad_batches)
        return saved["shape"] == self._settings() and bool(saved["cursor"]) and (is_same_epoch or not saved["taken"])

    def before_the_next_epoch(self, saved: Record, *, fits: bool) -> None:
        assert self._cursor
        if fits:
            self._load_first_states(saved, is_over=True)
            self._cursor.carry(saved["cursor"])
            self._cursor.generators.restore(saved["cursor"]["draws"])
        elif (saved.get("states") or (saved["cursor"] or {}).get("states")) and self._group.rank == 0:
            logger.warning("The data is split in another way than at the save, so the loaders' state is not used.")

    def _load_first_states(self, saved: Record, *, is_over: bool) -> bool:
        """Release 0.1.0 went on from each loader's own state, if all had one."""
        for loader, state in zip(lightning_api.loaders(self._trainer), saved.get("states") or (), strict=False):
            loader.load_state_dict(state)
            if is_over and isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
                next(iter(loader), None)  # Lightning leaves a pass before its end, so the state is still of that pass
        return bool(saved.get("states"))

    def go_to(self, saved: Record, all_ranks: Callable[[], list[Record]], *, fits: bool) -> None:
        """Go to the saved position within its epoch. All ranks call it. `all_ranks` reads every saved rank's cursor."""
        assert self._cursor
        trainer, cursor, taken, ahead, self._awaits_pass = (
            self._trainer,
            self._cursor,
            saved["taken"],
            saved.get("ahead", []),
            True,
        )
        with self._group.together():
            if self._shards:
                for shard in () if saved.get("has_rows", True) else self._shards:
                    shard.skip(taken + len(ahead))
                taken = taken if fits else self._in_whole_steps(saved)
                cursor.go_on(taken, ahead if fits else [])
            elif not fits:
                taken = self._skip_trained_rows(saved, all_ranks)
            elif not lightning_api.hides_its_sampler(trainer) and self._load_first_states(saved, is_over=False):
                cursor.go_on(taken, ahead)
            else:
                cursor.resume_at(saved["cursor"])
            if fits:
                cursor.generators.restore(saved["cursor"]["draws"])
            lightning_api.begin_pass(trainer)
        self._group.agree("find the place in the data")
        self._awaits_pass, fetcher = False, lightning_api.fetcher(trainer)
        fetcher.fetched = len(fetcher.batches)  # Lightning adds the batches that it has counted itself
        lightning_api.count_batches(trainer, taken)

    def _is_in_order(self) -> bool:
        """Whether a step has the same rows on any number of ranks."""
        assert self._cursor
        return self._cursor.has_indexes() and bool(self._resize.sampler or can_be_split_anew(self._cursor.leaves[0]))

    def _in_whole_steps(self, saved: Record) -> int:
        """As many steps as were taken of this epoch, in this job's batches."""
        return saved["taken"] * self._trainer.accumulate_grad_batches // saved["batches"][1]

    def _skip_trained_rows(self, saved: Record, all_ranks: Callable[[], list[Record]]) -> int:
        """Returns the number of batches that count as taken."""
        assert self._cursor and self._resize.meant
        cursor, total = self._cursor, self._trainer.num_training_batches
        is_in_order = saved.get("is_in_order", True) and self._is_in_order()
        is_same_batch = Split(*saved["meant"]).batch == self._resize.meant.batch
        if is_in_order and is_same_batch and (self._resize.sampler or self._resize.meant.replicas == self._group.size):
            cursor.skip(taken := min(self._in_whole_steps(saved), total))
            return taken
        group, done = self._group, saved["taken"] / saved["batches"][0]
        if (counted := rows_left.go_on(cursor, all_ranks(), done, total, group.rank, group.size)) is not None:
            return counted
        if self._group.rank == 0:
            logger.warning(
                "The data is split in another way than at the save, so the epoch so far is trained on again."
            )
        return 0
