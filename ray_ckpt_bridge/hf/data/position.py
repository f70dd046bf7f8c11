"""The position of the Trainer's loader, which a resume restores instead of the Trainer's own skipping.

The Trainer counts a stream's batches as if there were one pass, reads them all again, and restores the random state
only after the first batches are made.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from transformers.trainer_utils import has_length

from ...cluster.group import Group
from ...state import generators
from ...state.data.loader_position import LoaderTracker
from ...state.generators import HostGenerators
from ...upstream import accelerate_api
from .. import transformers_api


class TrainerPosition:
    """Tracks one loader. Create it before that loader's first pass."""

    def __init__(self, trainer: Any, group: Group, loader: Any, load_random_state: Callable[[], None]) -> None:
        self._trainer, self._group, self.loader, self._load_random_state = trainer, group, loader, load_random_state
        inner = self._inner = accelerate_api.inner_loader(loader)
        self._generators = HostGenerators(
            dataset=inner.dataset,
            collator=inner.collate_fn,
            order=[inner.batch_sampler, inner.sampler, inner.generator],
        )
        self._fetches_per_batch = accelerate_api.fetches_per_batch(loader)
        self._padding = accelerate_api.Padding(loader)
        self._awaits_pass = False  # whether the next iterator is the Trainer's
        self._saved: dict[str, Any] | None = None  # until the Trainer asks to skip
        self._epoch_has_ended = self._is_tracked = False
        self._taken = 0  # batches of this pass that were trained on
        self._fetches_before_resize = 0  # in this pass
        self.epoch = -1  # of a stream
        self.has_random_state = False  # whether a resume has restored it, so that the Trainer must not load it again
        may_seek = hasattr(loader, "set_epoch")
        self._tracker = LoaderTracker(
            inner,
            self._generators,
            self._claim_pass,
            group.keep_alive,
            ahead=self._fetches_per_batch,
            may_seek=may_seek,
        )

    def close(self) -> None:
        self._tracker.close()
        self._padding.release()

    def _settings(self) -> list[Any]:
        """A saved position is useless once one of these has changed."""
        args, inner = self._trainer.args, self._inner
        length = len(self.loader) if has_length(self.loader) else None
        split = [args.world_size, self._trainer._train_batch_size, args.gradient_accumulation_steps]
        loader = [type(self.loader).__name__, inner.num_workers, inner.persistent_workers]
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
        iterator = self._tracker.iterator
        return not iterator or getattr(self.loader, "end_of_dataloader", iterator.is_over)

    def _claim_pass(self, is_restart: bool) -> bool:
        if not self._awaits_pass:
            if is_restart:  # another reader takes over the Trainer's iterator
                self._is_tracked = False
            return False
        self._awaits_pass, self._is_tracked, dataset = False, True, self._inner.dataset
        passes_on_epoch = hasattr(self.loader, "set_epoch") and hasattr(dataset, "set_epoch")
        if self.has_random_state and passes_on_epoch and not has_length(self.loader):
            dataset.set_epoch(self.epoch)  # after a resume, the Trainer counts a stream's passes from 0
        return True

    # The save.

    def record(self) -> dict[str, Any] | None:
        """For `torch.save`. None for a pass that the Trainer's own skipping began."""
        if not self._is_tracked:
            return None
        self._generators.search()
        place = {
            "shape": self._settings(),
            "epoch": self.epoch,
            "taken": self._taken,
            "base": self._fetches_before_resize,
            "closed": self._epoch_has_ended,
            "draws": self._generators.states(),
            "evaluated": transformers_api.persistent_evaluations(self._trainer),
        }
        if self._epoch_has_ended or self._is_over():
            place["carried"] = self._tracker.between_passes()
        elif position := self._tracker.position(self._fetches_before_resize + self._taken * self._fetches_per_batch):
            place["position"] = position
        else:
            return None
        return {"place": generators.to_json(place), "padding": _as_builtins(self._padding.rows)}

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
        return {"place": json.dumps({**saved, "shape": settings, "taken": 0}), "padding": None}

    def resume(self, record: dict[str, Any]) -> None:
        saved = self._saved = {**json.loads(record["place"]), "padding": record["padding"]}
        transformers_api.keep_from_drawing_seeds(self._trainer, saved["evaluated"])
        if "carried" in saved and has_length(self.loader):  # the Trainer begins the next epoch by itself
            self._saved, self._tracker.carried = None, saved["carried"]
            self._generators.restore(saved["draws"])
        elif has_length(self.loader) and not saved["taken"]:  # so it will not ask to skip
            self.skipping(self.loader, 0)

    def skipping(self, loader: Any, batches: int) -> Any:
        """The loader for the Trainer to read, without its first `batches`. None leaves the skipping to the Trainer."""
        saved, self._saved = self._saved, None
        if not saved or loader is not self.loader or (has_length(loader) and batches != saved["taken"]):
            return None
        self.epoch, self.has_random_state = saved["epoch"], True
        if "position" in saved:
            self._taken, self._fetches_before_resize = saved["taken"], saved["base"]
            self._tracker.resume_at(saved["position"], self._seeking_together(saved["draws"]))
            self._padding.rows = saved["padding"]
            return loader
        self._tracker.carried = saved["carried"]
        self._restore_random_state(saved["draws"])
        if saved["closed"] or not transformers_api.SURVIVES_AN_EMPTY_EPOCH:
            self.epoch += 1
            return loader
        self._awaits_pass, self._is_tracked = False, True
        return []  # the pass has no batch left, but its evaluation and its callbacks are still to come

    @contextmanager
    def _seeking_together(self, states: generators.States) -> Iterator[None]:
        with self._group.together():
            yield
        self._group.agree("find the place in the data")
        self._restore_random_state(states)

    def _restore_random_state(self, states: generators.States) -> None:
        self._generators.restore(states)
        self._load_random_state()


def _as_builtins(batch: Any) -> Any:
    """In the types that `weights_only` can load."""
    if isinstance(batch, Mapping):
        return {key: _as_builtins(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return [_as_builtins(value) for value in batch]
    return batch.detach().to("cpu", copy=True) if isinstance(batch, torch.Tensor) else batch
