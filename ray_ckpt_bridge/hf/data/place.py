"""The place of the Trainer's loader, found again in place of the Trainer's own skipping.

The Trainer counts a stream's batches as if there were one pass, reads them all again, and restores the random state
only after the first batches are made.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers.trainer_utils import has_length

from ...cluster.group import Group
from ...state.data.loader_position import Position, Reading
from ...state.randomness import generators
from ...state.randomness.draws import Draws
from ...upstream import dataloader_api, datasets_api
from .. import transformers_api


class Place:
    """Follows one loader, from before its first pass."""

    def __init__(self, trainer: Any, group: Group, loader: Any, load_random_state: Callable[[], None]) -> None:
        self._trainer, self._group, self.loader, self._load_random_state = trainer, group, loader, load_random_state
        inner = self._inner = transformers_api.inner_loader(loader)
        self._draws = Draws(
            dataset=inner.dataset,
            collator=inner.collate_fn,
            order=[inner.batch_sampler, inner.sampler, inner.generator],
        )
        self._width = transformers_api.fetches_per_batch(loader)
        self._padding = transformers_api.Padding(loader)
        self._reading: Reading | None = None
        self._awaited = False  # whether the next iterator is the Trainer's
        self._saved: dict[str, Any] | None = None  # until the Trainer asks to skip
        self._position: Position | None = None  # that the next pass begins at
        self._carried: dict[str, Any] = {}  # into the next pass, by persistent workers
        self._resumed = self._closed = self._followed = False
        self._taken = 0  # batches of this pass that were trained on
        self._base = 0  # fetches of this pass from before a resize
        self.epoch = -1  # of a stream
        self.has_random_state = False  # so that the Trainer must not load it again
        dataloader_api.follow_loader(inner, self._begin, self._begin_again)

    def close(self) -> None:
        dataloader_api.release_loader(self._inner)
        self._padding.release()
        self._reading = None

    def _shape(self) -> list[Any]:
        """A place means nothing once one of these has changed."""
        args, inner = self._trainer.args, self._inner
        length = len(self.loader) if has_length(self.loader) else None
        batch = [args.world_size, self._trainer._train_batch_size, args.gradient_accumulation_steps, self._width]
        return [*batch, length, type(self.loader).__name__, inner.num_workers, inner.persistent_workers]

    # While training.

    def epoch_began(self) -> None:
        self.epoch, self._base = self.epoch + 1, 0
        self._taken, self._awaited, self._closed, self._followed = 0, True, False, False
        self._padding.watch()

    def batch_trained(self) -> None:
        self._taken += 1

    def epoch_ended(self, control: Any) -> None:
        self._closed = self._is_over() or not control.should_training_stop

    def _is_over(self) -> bool:
        if has_length(self.loader) and not self._base:
            return self._taken >= len(self.loader)
        return not self._reading or getattr(self.loader, "end_of_dataloader", self._reading.is_over)

    def _number_the_pass(self) -> None:
        """After a resume the Trainer counts a stream's passes from 0."""
        self._awaited, self._followed, dataset = False, True, self._inner.dataset
        is_told = hasattr(self.loader, "set_epoch") and hasattr(dataset, "set_epoch")
        if self._resumed and is_told and not has_length(self.loader):
            dataset.set_epoch(self.epoch)

    def _begin(self) -> Reading | None:
        if not self._awaited:
            return None
        self._number_the_pass()
        seeks = hasattr(self.loader, "set_epoch") and datasets_api.can_seek(self._inner.dataset)
        position, carried, self._position, self._carried = self._position, self._carried, None, {}
        ahead = max(self._width, len(position["ahead"]) if position else 0)
        self._reading = Reading(self._inner, self._draws, ahead=ahead, seeks=seeks)
        if position:
            with self._group.together():
                self._reading.go_to(position, self._group.pulse)
            self._group.agree("find the place in the data")
            self._as_saved(position["draws"])
        else:
            self._reading.begin(**carried)
        return self._reading

    def _begin_again(self) -> None:
        assert self._reading
        if self._awaited:
            self._number_the_pass()
        else:  # another reader takes the Trainer's own iterator
            self._followed = False
        self._reading.begin_again()

    # The save.

    def record(self) -> dict[str, Any] | None:
        """For `torch.save`. None for a pass that the Trainer's own skipping began."""
        if not self._followed:
            return None
        self._draws.find()
        place = {
            "shape": self._shape(),
            "epoch": self.epoch,
            "taken": self._taken,
            "base": self._base,
            "closed": self._closed,
            "draws": self._draws.states(),
            "evaluated": transformers_api.persistent_evaluations(self._trainer),
        }
        if self._closed or self._is_over():
            place["carried"] = self._reading.between_passes() if self._reading else self._carried
        elif self._reading and (position := self._reading.position(self._base + self._taken * self._width)):
            place["position"] = position
        else:
            return None
        return {"place": generators.to_json(place), "padding": _plain(self._padding.rows)}

    # The resume, after the first `epoch_began`.

    def fits(self, record: dict[str, Any] | None) -> bool:
        return record is not None and json.loads(record["place"])["shape"] == self._shape()

    def moved_here(self, record: dict[str, Any]) -> dict[str, Any]:
        """Rank 0's place in a stream that it read for all, as this rank's under another split of the batch."""
        saved, shape = json.loads(record["place"]), self._shape()
        if saved["shape"][5:] != shape[5:] or (saved["shape"][1] != shape[1] and self._inner.num_workers):
            return record
        if position := saved.get("position"):
            if saved["shape"][1] != shape[1]:
                rows = position["batches"] * saved["shape"][1] + position["start"].get("dropped", 0)
                position["batches"], position["start"]["dropped"] = divmod(rows, shape[1])
                position["ahead"] = []
            saved["base"] = position["batches"]
            if self._group.rank:
                position.update(batches=0, ahead=[], makers=[None] * len(position["makers"]), turn=0)
                position["start"]["dropped"] = 0
        return {"place": json.dumps({**saved, "shape": shape, "taken": 0}), "padding": None}

    def resume(self, record: dict[str, Any]) -> None:
        saved = self._saved = {**json.loads(record["place"]), "padding": record["padding"]}
        transformers_api.skip_the_draws_of(self._trainer, saved["evaluated"])
        if "carried" in saved and has_length(self.loader):  # the Trainer begins the next epoch by itself
            self._saved, self._carried = None, saved["carried"]
            self._draws.put_back(saved["draws"])
        elif has_length(self.loader) and not saved["taken"]:  # so it will not ask to skip
            self.skipping(self.loader, 0)

    def skipping(self, loader: Any, batches: int) -> Any:
        """What the Trainer is to read in place of the loader without its first batches. None leaves that to it."""
        saved, self._saved = self._saved, None
        if not saved or loader is not self.loader or (has_length(loader) and batches != saved["taken"]):
            return None
        self.epoch, self._resumed, self.has_random_state = saved["epoch"], True, True
        if "position" in saved:
            self._taken, self._position = saved["taken"], {**saved["position"], "draws": saved["draws"]}
            self._base = saved.get("base", 0)
            self._padding.rows = saved["padding"]
            return loader
        self._carried = saved["carried"]
        self._as_saved(saved["draws"])
        if saved["closed"] or not transformers_api.ENDS_AN_EMPTY_REST:
            self.epoch += 1
            return loader
        self._awaited, self._followed = False, True
        return []  # the pass has no batch left, but its evaluation and its callbacks are still to come

    def _as_saved(self, draws: dict[str, Any]) -> None:
        self._draws.put_back(draws)
        self._load_random_state()


def _plain(batch: Any) -> Any:
    """In the types that `weights_only` admits."""
    if isinstance(batch, Mapping):
        return {key: _plain(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return [_plain(value) for value in batch]
    return batch.detach().to("cpu", copy=True) if isinstance(batch, torch.Tensor) else batch
