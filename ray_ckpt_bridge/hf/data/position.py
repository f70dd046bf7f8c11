"""The position of the Trainer's loader, which a resume restores instead of the Trainer's own skipping.

The Trainer counts a stream's batches as if there were one pass, reads them all again, and restores the random state
only after the first batches are made.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from transformers.trainer_utils import has_length

from ...cluster.group import Group
from ...state import generators
from ...state.data.cursor import Cursor
from ...upstream import accelerate_api
from .. import transformers_api


class TrainerPosition:
    """Tracks one loader. Create it before that loader's first pass."""

    def __init__(self, trainer: Any, group: Group, loader: Any, load_random_state: Callable[[], None]) -> None:
        self._trainer, self._group, self.loader, self._load_random_state = trainer, group, loader, load_random_state
        self._inner = accelerate_api.inner_loader(loader)
        self._fetches_per_batch = accelerate_api.fetches_per_batch(loader)
        self._padding = accelerate_api.Padding(loader)
        self._awaits_pass = False  # whether the next iterator is the Trainer's
        self._saved: dict[str, Any] | None = None  # until the Trainer asks to skip
        self._epoch_has_ended = self._is_tracked = False
        self._taken = 0  # batches of this pass that were trained on
        self._fetches_before_resize = 0  # in this pass
        self.epoch = -1  # of a stream
        self.has_random_state = False  # whether a resume has restored it, so that the Trainer must not load it again
        self._cursor = Cursor(loader, group.keep_alive, may_seek=hasattr(loader, "set_epoch"), trusts_state=False)
        self._cursor.follow(self._begin)

    def close(self) -> None:
        self._cursor.close()
        self._padding.release()

    def _settings(self) -> list[Any]:
        """A saved position is useless once one of these has changed."""
        args, inner = self._trainer.args, self._inner
        length = len(self.loader) if has_length(self.loader) else None
        split = [args.world_size, self._trainer._train_batch_size, args.gradient_accumulation_steps]
        loader = [
            type(self.loader).__name__,
            *(getattr(inner, name, None) for name in ("num_workers", "persistent_workers")),
        ]
        return [*split, self._fetches_per_batch, length, *loader]

    # While training.

    def epoch_began(self) -> None:
        self.epoch, self._fetches_before_resize = self.epoch + 1, 0
        self._taken, self._awaits_pass, self._epoch_has_ended, self._is_tracked = 0, True, False, False
        self._padding.watch()

    def batch_trained(self) -> None:
        self._taken += 1

    def epoch_ended(self, control: Any) -> None:
        self._epoch_has_ended = self._is_over() or not control.should_training_stop

    def _is_over(self) -> bool:
        if has_length(self.loader) and not self._fetches_before_resize:
            return self._taken >= len(self.loader)
        return getattr(self.loader, "end_of_dataloader", self._cursor.is_over)

    def _begin(self) -> Iterator[Any] | None:
        if not self._awaits_pass:
            return None
        self._awaits_pass, self._is_tracked = False, True
        if self.has_random_state and hasattr(self.loader, "set_epoch") and not has_length(self.loader):
            self.loader.set_epoch(self.epoch)  # after a resume, the Trainer counts a stream's passes from 0
        with self._group.together():
            return self._cursor.begin()

    # The save.

    def record(self) -> dict[str, Any] | None:
        """For `torch.save`. None for a pass that the Trainer's own skipping began."""
        if not self._is_tracked:
            return None
        is_over = self._epoch_has_ended or self._is_over()
        if not (found := self._cursor.between_passes() if is_over else self._cursor.within_the_pass(self._taken)):
            return None
        samplers = [found.pop("samplers"), found.get("pass", {}).get("samplers")]  # which JSON would not give back
        place = {
            **found,
            **({"carried": True} if is_over else {"pass": {**found["pass"], "samplers": {}}}),
            "shape": self._settings(),
            "epoch": self.epoch,
            "taken": self._taken,
            "base": self._fetches_before_resize,
            "closed": self._epoch_has_ended,
            "evaluated": transformers_api.persistent_evaluations(self._trainer),
        }
        return {"place": generators.to_json(place), "padding": _as_builtins(self._padding.rows), "samplers": samplers}

    # The resume, after the first `epoch_began`.

    def fits(self, record: dict[str, Any] | None) -> bool:
        return record is not None and json.loads(record["place"])["shape"] == self._settings()

    def for_this_split(self, record: dict[str, Any]) -> dict[str, Any]:
        """Convert rank 0's position in a stream that it read for all ranks, for this rank and this job's batch size."""
        saved, settings = json.loads(record["place"]), self._settings()
        old_batch, batch, is_same_loader = saved["shape"][1], settings[1], saved["shape"][5:] == settings[5:]
        if not is_same_loader or (old_batch != batch and self._inner.num_workers):
            return record
        if position := saved.get("position"):
            if old_batch != batch:
                rows = position["batches"] * old_batch + position["start"].get("dropped", 0)
                position["batches"], position["start"]["dropped"] = divmod(rows, batch)
                position["ahead"] = []
            saved["base"] = position["batches"]
            if self._group.rank:
                position.update(batches=0, ahead=[], makers=[None] * len(position["makers"]), turn=0)
                position["start"]["dropped"] = 0
        return {**record, "place": json.dumps({**saved, "shape": settings, "taken": 0}), "padding": None}

    def resume(self, record: dict[str, Any]) -> None:
        saved = self._saved = {**json.loads(record["place"]), "padding": record["padding"]}
        saved["samplers"], at_start = record.get("samplers") or ({}, {})
        saved["pass"] = {**saved.get("pass", {}), "samplers": at_start or {}}
        saved.setdefault("workers", [saved.get("carried")])  # where release 0.1.0 has them
        transformers_api.keep_from_drawing_seeds(self._trainer, saved["evaluated"])
        if "carried" in saved and has_length(self.loader):  # the Trainer begins the next epoch by itself
            self._saved = None
            self._cursor.carry(saved)
            self._cursor.generators.restore(saved["draws"])
        elif has_length(self.loader) and not saved["taken"]:  # so it will not ask to skip
            self.skipping(self.loader, 0)

    def skipping(self, loader: Any, batches: int) -> Any:
        """The loader for the Trainer to read, without its first `batches`. None leaves the skipping to the Trainer."""
        saved, self._saved = self._saved, None
        if not saved or loader is not self.loader or (has_length(loader) and batches != saved["taken"]):
            return None
        self.epoch, self.has_random_state = saved["epoch"], True
        if "carried" not in saved:
            self._taken, self._fetches_before_resize = saved["taken"], saved["base"]
            self._cursor.resume_at(saved, partial(self._arrive, saved["draws"]))
            self._padding.rows = saved["padding"]
            return loader
        self._cursor.carry(saved)
        self._restore_random_state(saved["draws"])
        if saved["closed"] or not transformers_api.SURVIVES_AN_EMPTY_EPOCH:
            self.epoch += 1
            return loader
        self._awaits_pass, self._is_tracked = False, True
        return []  # the pass has no batch left, but its evaluation and its callbacks are still to come

    def _arrive(self, states: generators.States) -> None:
        self._group.agree("find the place in the data")
        self._restore_random_state(states)

    def _restore_random_state(self, states: generators.States) -> None:
        self._cursor.generators.restore(states)
        self._load_random_state()


def _as_builtins(batch: Any) -> Any:
    """In the types that `weights_only` can load."""
    if isinstance(batch, Mapping):
        return {key: _as_builtins(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return [_as_builtins(value) for value in batch]
    return batch.detach().to("cpu", copy=True) if isinstance(batch, torch.Tensor) else batch
