"""The engine's `Objects` under a Trainer, with an adapter's weights, which its own files hold only in part."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ...cluster.group import Group
from ...core import layouts
from ...core.errors import ResumeError
from ...core.log import logger
from ...core.units import some
from ...engine.objects import DIFFERS, Objects
from ...engine.parts import Job, Save, Start
from ...state import models, optimizer_loading
from ...state.tracking import files, graph, paths, slices, tensors
from ...state.tracking.records import Record
from ...state.tracking.restorer import Restorer
from ...upstream import fsdp_api
from .. import transformers_api
from ..schedule import is_between_epochs
from . import loadable, roots

_EPOCH = "epoch"


class ExtraState(TrainerCallback, Objects):
    """It is the first of the Trainer's callbacks, to see the others before they set themselves up."""

    file_of = staticmethod(layouts.loop_rank_file)

    def __init__(self, trainer: Any, job: Job, group: Group, *, is_elastic: bool) -> None:
        Objects.__init__(self, group, job, is_elastic=is_elastic, pickles=False)
        self._trainer, self._beginning_epoch = trainer, ExitStack()
        self.built()
        self.is_in_epoch = self._has_checked = self._has_begun = self._lacked_state = self._is_resuming = False
        self.adapter_is_whole = True  # whether PEFT's own files hold every weight that is trained, as it is
        self._shapes: list[list[int]] = []  # of the tensors in PEFT's files
        layout = transformers_api.expected_layout(trainer.args)
        is_sliced = models.is_adapted(trainer.model) and layout in (*layouts.FSDP, *layouts.ZERO)
        self._slices = slices.Slices(keeps_trained=layout in layouts.FSDP) if is_sliced else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._has_begun = True
        self.begin((roots.MODEL,))
        if self._slices:
            self._slices.begin(self._trainer.model)

    def has_epoch_hooks(self) -> bool:
        hooks = [each.on_epoch_begin for each in roots.callbacks(self._trainer).values()]
        return any(getattr(hook, "__func__", None) is not TrainerCallback.on_epoch_begin for hook in hooks)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The Trainer begins a resumed epoch a second time."""
        if self.has_epoch_hooks():
            is_repeated = self._is_resuming and not is_between_epochs(state)
            self._beginning_epoch.enter_context(self.repeats.around(_EPOCH, is_repeated=is_repeated))

    def epoch_began(self) -> None:
        """After the other callbacks."""
        self._beginning_epoch.close()
        self.is_in_epoch, self._is_resuming = True, False
        self.resumed()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.sample()

    on_step_end = on_step_begin

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.is_in_epoch = False
        self.repeats.forget(_EPOCH)

    # The save.

    def finish(self, save: Save) -> None:
        if not getattr(self._trainer.args, "save_only_model", False):
            super().finish(save)

    def _record(self, save: Save | None, agree: Callable[..., Any]) -> Record:
        if save and roots.holds_the_adapter(self._trainer):
            staged = save.staging.staged.weights
            self._places, self._shapes = agree("the adapter", None, lambda _: files.weights_in(save.folder, staged))
        record = super()._record(save, agree)
        if self._slices:
            self._slices.add_to(record, self._trainer.model, agree)
        if self._group.rank == 0 and not self._has_checked:
            self._has_checked = True
            self._warn_of_an_older_start(record)
        return record

    def _is_wanted(self, path: paths.Path, node: graph.Node) -> bool:
        if path[0] != roots.MODEL or node.kind != graph.Kind.TENSOR or not roots.holds_the_adapter(self._trainer):
            return super()._is_wanted(path, node)
        local = fsdp_api.own_shard(node.value)
        return node.value.requires_grad or (list(local.shape) in self._shapes and tensors.key(local) in self._places)

    def _facts(self, record: Record) -> dict[str, Any]:
        has_adapter = roots.holds_the_adapter(self._trainer)
        self.adapter_is_whole = not has_adapter or all(
            entry["key"] in self._places
            for path, entry in record.entries.items()
            if path[0] == roots.MODEL and entry.get("weight") and entry["trained"]
        )
        return {"in_epoch": self.is_in_epoch, "has_adapter": has_adapter, "adapter_is_whole": self.adapter_is_whole}

    def _warn_of_an_older_start(self, record: Record) -> None:
        """Only now is it known what changes."""
        kept = [path for path, entry in record.entries.items() if "key" in entry and entry["key"] not in self._places]
        if self._lacked_state and kept:
            logger.warning(
                f"{some(sorted({paths.text(path[:2]) for path in kept}))} is saved from now on, but the checkpoint "
                f"that this run resumed from did not hold it, {DIFFERS}"
            )

    # The resume.

    @contextmanager
    def loading_optimizer(self, folder: Path | None) -> Iterator[None]:
        """Also without a resume."""
        pickles = [folder / name for name in layouts.PICKLED_STATE if (folder / name).is_file()] if folder else []
        with optimizer_loading.allowing_classes(pickles, loadable.owners(self._trainer)), self.loading_optimizers():
            yield

    def load_adapter(self, folder: Path) -> bool:
        """In the place of PEFT's loading, which renames, resizes and casts. False if the checkpoint has no record."""
        saved = None if self._has_begun else self.saved
        if not (saved and saved.facts["has_adapter"] and roots.holds_the_adapter(self._trainer)):
            return False
        nodes = self.walk()
        weights = [path for path, node in nodes.items() if path[0] == roots.MODEL and node.kind == graph.Kind.TENSOR]
        entries = {path: saved.entries[path] for path in weights if path in saved.entries}
        missed = [path for path in weights if nodes[path].value.requires_grad and path not in entries]
        _require(folder, [paths.text(path[1:]) for path in missed])
        # Which weights are trained comes back later: the optimizer must first be built over the same ones.
        entries = {path: {**entry, "trained": nodes[path].value.requires_grad} for path, entry in entries.items()}
        Restorer(nodes, entries, saved.read, self._trainer.args.device).run()
        return True

    def load_slices(self, folder: Path) -> bool:
        """In the place of the Trainer's loading under FSDP. False if the checkpoint holds none."""
        if not (self._slices and (saved := self._read(folder)) and saved.slices):
            return False
        _require(folder, [name for name in fsdp_api.trained_names(self._trainer.model) if name not in saved.slices])
        self._slices.load(self._trainer.model, saved)
        return True

    def load_best_slices(self, folder: Path) -> bool:
        if not self._slices:
            return False
        saved = self._read(folder)
        names = saved.slices.keys() if saved else set()
        if names and saved:
            self._slices.load(self._trainer.model, saved)
        if self._group.rank == 0 and (later := self._slices.changed - names):
            logger.warning(
                f"The best checkpoint does not hold {some(sorted(later))}, which began frozen and changed later, so "
                f"the model keeps its last values there. For the best model itself, build it anew and load {folder}."
            )
        return bool(names)

    def loads_the_best_as_saved(self) -> bool:
        if not self.adapter_is_whole and self._group.rank == 0:
            logger.info("PEFT saves this adapter in a form for inference, in which the best model is loaded.")
        return self.adapter_is_whole

    def set_up_from(self, folder: Path | None, start: Start | None) -> None:
        """After the other callbacks' `on_train_begin`."""
        if folder:
            self.open(folder, start)
        self.set_up()
        self._is_resuming = bool(folder)
        if self.saved:
            self.adapter_is_whole = self.saved.facts["adapter_is_whole"]
        elif folder and not (start and layouts.EXTRA_STATE in start.manifest.state):
            self._lacked_state = True
        self.restore()

    def _restore(self, saved: files.SavedRecords) -> None:
        super()._restore(saved)
        if self._slices and saved.slices:
            self._warn_of_unfit(self._slices.load(self._trainer.model, saved, with_flags=True))

    def end_the_saved_epoch(self) -> None:
        """Before more steps. The Trainer does not end an epoch whose last step was saved, so that is made up for."""
        trainer = self._trainer
        if self.saved and self.saved.facts["in_epoch"] and is_between_epochs(trainer.state):
            handler = copy.copy(trainer.callback_handler)
            handler.callbacks = [*roots.callbacks(trainer).values()]
            handler.on_epoch_end(trainer.args, trainer.state, copy.copy(trainer.control))


def _require(folder: Path, missed: list[str]) -> None:
    if missed:
        raise ResumeError(
            f"{folder} did not restore these trainable weights: {some(missed)}. Build the model as it was when saved."
        )
