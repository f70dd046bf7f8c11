"""Save and restore whatever training changes on the Trainer, its model, its loss or a callback."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from ...cluster.group import Group
from ...cluster.run import keeping_random_state
from ...core import layouts
from ...core.errors import ConfigurationError, ResumeError
from ...core.log import logger
from ...core.manifest import Manifest
from ...core.units import some
from ...engine.parts import Part, Save, Start, with_state
from ...state import models, objects, optimizer_loading
from ...state.tracking import changes, files, graph, slices, tensors
from ...state.tracking.restorer import Restorer
from ...store.transfer.local_disk import disk_errors
from ...upstream import fsdp_api
from .. import readers, transformers_api
from ..schedule import is_between_epochs
from . import loadable, roots

_DIFFERS = "so the result may differ from an uninterrupted run's."


def checked(state: Any) -> dict[str, Any]:
    """The argument of `prepare_trainer`."""
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise ConfigurationError(f"state={state!r:.100} is not a dict of names. Pass one, such as {{'ema': ema}}.")
    for name, value in state.items():
        objects.check(name, value)
    return dict(state)


class ExtraState(TrainerCallback, Part):
    """It is the first of the Trainer's callbacks, to see the others before they set themselves up."""

    def __init__(self, trainer: Any, named: Mapping[str, Any], group: Group, *, is_elastic: bool) -> None:
        self._trainer, self._named, self._group, self._is_elastic = trainer, named, group, is_elastic
        self._saved: files.SavedRecords | None = None  # until the resume is complete
        self._said: set[str] = set()
        self._context = graph.Context(self._warn_of_cost)
        self._changes = changes.ChangeTracker(self._walk(), self._context)
        self._is_in_epoch = self._has_checked = self._has_begun = self._lacked_state = False
        self.adapter_is_whole = True  # whether PEFT's own files hold every weight that is trained, as it is
        self._has_files = False  # at the latest save
        self._constants: dict[str, str] = {}
        layout = transformers_api.expected_layout(trainer.args)
        is_sliced = models.is_adapted(trainer.model) and layout in (*layouts.FSDP, *layouts.ZERO)
        self._slices = slices.Slices(keeps_trained=layout in layouts.FSDP) if is_sliced else None

    def _walk(self, saved: files.SavedRecords | None = None) -> changes.Nodes:
        """With the paths that `saved` has."""
        is_older = saved is not None and not saved.facts.get("is_compact")
        context = graph.Context(is_compact=False) if is_older else self._context
        with keeping_random_state():
            return roots.walk(self._trainer, self._named, context)

    def _warn_of_cost(self, name: str, unit: str) -> None:
        if self._group.rank == 0:
            self._warn(
                f"{name} holds more than {graph.BUDGET[unit]:,} {unit}, and every save pauses to read them. If it "
                "never changes, keep it in a Dataset, a read-only memmap, a closure or a global, or give its holder "
                "state_dict and load_state_dict."
            )

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning(message)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._has_begun, self._groups = True, optimizer_loading.group_sizes(self._trainer.optimizer)
        self._changes.begin(self._walk(), (roots.MODEL,))
        if self._slices:
            self._slices.begin(self._trainer.model)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._changes.watcher.sample()

    on_step_end = on_step_begin

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_in_epoch = False

    # The save.

    def describe(self, draft: Manifest, name: str) -> Manifest:
        return with_state(draft, {layouts.EXTRA_STATE: self._has_files})

    def rank_notes(self) -> dict[str, Any]:
        return {"constants": self._constants} if self._constants else {}

    def finish(self, save: Save) -> None:
        with readers.staging(self._trainer, save):
            self._write(save.folder, save.staging.staged.weights)

    def _write(self, folder: Path, staged: files.Weights) -> None:
        """`staged` are weights that are yet to be written."""
        trainer, group = self._trainer, self._group
        if getattr(trainer.args, "save_only_model", False):
            return
        has_adapter = roots.holds_the_adapter(trainer)

        def agree(part: str, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
            return group.agree(f"store step {trainer.state.global_step} ({part})", value, decide)

        with group.together(), disk_errors(folder, 0, "write a checkpoint"):
            self._refuse_other_groups()
            places, shapes = (
                agree("the adapter", None, lambda _: files.weights_in(folder, staged)) if has_adapter else ({}, [])
            )

            def is_wanted(path: graph.Path, node: graph.Node) -> bool:
                if path[0] != roots.MODEL or node.kind != graph.Kind.TENSOR or not has_adapter:
                    return path[0].startswith(f"{roots.NAMED}[")
                local = fsdp_api.own_shard(node.value)
                return node.value.requires_grad or (list(local.shape) in shapes and tensors.key(local) in places)

            record = self._changes.record(self._walk(), is_wanted, agree)
            if self._slices:
                self._slices.add_to(record, trainer.model, agree)
            if record.refused:
                raise ConfigurationError(
                    f"Step {trainer.state.global_step} was not stored, as a resume could not bring back "
                    f"{some(sorted(record.refused))}: training made or changed it, and it cannot be saved. Create it "
                    "in __init__ or on_train_begin, and keep only tensors and plain values in its state_dict."
                )
            tied = {graph.text(path[:2]) for path, entry in record.entries.items() if entry.get("shard") == "other"}
            if tied and self._is_elastic:
                raise ConfigurationError(
                    f"{some(sorted(tied))} changes in training and lies in shards that no other number of workers "
                    "could load, and this job is elastic. Use FSDP2, or give ScalingConfig one number of workers."
                )
            self.adapter_is_whole = not has_adapter or all(
                entry["key"] in places
                for path, entry in record.entries.items()
                if path[0] == roots.MODEL and entry.get("weight") and entry["trained"]
            )
            facts = {
                "world_size": group.size,
                "max_steps": trainer.state.max_steps,
                "in_epoch": self._is_in_epoch,
                "has_adapter": has_adapter,
                "adapter_is_whole": self.adapter_is_whole,
            }
            self._has_files = files.write(folder, group.rank, record, facts, places, agree)
        self._constants = {name: digest for name, digest in record.constants.items() if not _is_models(name)}
        if group.rank == 0:
            self._name_what_is_left_out(record)
        if group.rank == 0 and not self._has_checked:
            self._has_checked = True
            self._warn_of_an_older_start(record, places)

    def _refuse_other_groups(self) -> None:
        trainer = self._trainer
        if trainer.args.deepspeed or transformers_api.overrides(type(trainer), "_load_optimizer_and_scheduler"):
            return
        if (now := optimizer_loading.group_sizes(trainer.optimizer)) != self._groups and now and self._groups:
            raise ConfigurationError(
                f"Step {trainer.state.global_step} was not stored, as it could not be resumed: the optimizer was built "
                f"with groups of {self._groups} weights and now has {now}, which its load_state_dict would refuse. "
                "Give it all its groups before train(); it skips a weight for as long as that is frozen."
            )

    def _name_what_is_left_out(self, record: changes.Record) -> None:
        """Each name once."""
        if lost := sorted({*record.lost} - self._said):
            logger.warning(
                f"A resume will not bring back {some(lost)}: training made it, and beside its tensors it holds "
                "something that cannot be saved. Unless it is a cache that your code fills again, create it in "
                "__init__ or on_train_begin."
            )
        new = {reason: sorted(names - self._said) for reason, names in record.left_out.items()}
        if parts := [f"{some(names, 30)} ({reason})" for reason, names in sorted(new.items()) if names]:
            logger.info(f"Left out of checkpoints: {'; '.join(parts)}.")
        self._said.update(lost, *new.values())

    def _warn_of_an_older_start(self, record: changes.Record, places: files.Locations) -> None:
        """Only now is it known what changes."""
        kept = [path for path, entry in record.entries.items() if "key" in entry and entry["key"] not in places]
        if self._lacked_state and kept:
            logger.warning(
                f"{some(sorted({graph.text(path[:2]) for path in kept}))} is saved from now on, but the checkpoint "
                f"that this run resumed from did not hold it, {_DIFFERS}"
            )

    # The resume.

    @contextmanager
    def loading_optimizer(self, folder: Path) -> Iterator[None]:
        with (
            optimizer_loading.allowing_classes(_pickles(folder), loadable.owners(self._trainer)),
            optimizer_loading.keeping_dtypes(self._trainer.optimizer),
        ):
            yield

    def load_adapter(self, folder: Path) -> bool:
        """In the place of PEFT's loading, which renames, resizes and casts. False if the checkpoint has no record."""
        saved = None if self._has_begun else self._open(folder)
        if not (saved and saved.facts["has_adapter"] and roots.holds_the_adapter(self._trainer)):
            return False
        nodes = self._walk(saved)
        weights = [path for path, node in nodes.items() if path[0] == roots.MODEL and node.kind == graph.Kind.TENSOR]
        entries = {path: saved.entries[path] for path in weights if path in saved.entries}
        missed = [path for path in weights if nodes[path].value.requires_grad and path not in entries]
        _require(folder, [graph.text(path[1:]) for path in missed])
        # Which weights are trained comes back later: the optimizer must first be built over the same ones.
        entries = {path: {**entry, "trained": nodes[path].value.requires_grad} for path, entry in entries.items()}
        Restorer(nodes, entries, saved.read, self._trainer.args.device).run()
        return True

    def load_slices(self, folder: Path) -> bool:
        """In the place of the Trainer's loading under FSDP. False if the checkpoint holds none."""
        if not (self._slices and (saved := self._open(folder)) and saved.slices):
            return False
        _require(folder, [name for name in fsdp_api.trained_names(self._trainer.model) if name not in saved.slices])
        self._slices.load(self._trainer.model, saved)
        return True

    def load_best_slices(self, folder: Path) -> bool:
        if not self._slices:
            return False
        saved = self._open(folder)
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

    def _open(self, folder: Path) -> files.SavedRecords | None:
        return (
            files.SavedRecords(folder, self._group.rank, self._group.size)
            if files.SavedRecords.exists(folder)
            else None
        )

    def set_up(self, folder: Path | None, start: Start | None) -> None:
        """After the other callbacks' `on_train_begin`, which may create what is restored into."""
        self._changes.set_up(self._walk())
        if folder is None:
            return
        if saved := self._open(folder):
            self._saved, self.adapter_is_whole = saved, saved.facts["adapter_is_whole"]
            self._restore(saved)
            is_resized = saved.facts["world_size"] != self._group.size
            if is_resized and self._group.rank == 0 and (own := saved.differing_between_ranks()):
                self._warn(f"Each worker had its own {some(own)}. A new rank gets rank 0's, {_DIFFERS}")
        elif not (start and layouts.EXTRA_STATE in start.manifest.state):
            self._lacked_state = True
        if before := ((start and start.notes) or {}).get("constants"):
            nodes = {path: node for path, node in self._walk(saved).items() if path[0] != roots.MODEL}
            now = changes.constants(nodes, saved.entries if saved else ())
            if other := sorted(name for name in before if now.get(name, before[name]) != before[name]):
                self._warn(
                    f"{some(other)} never changed in training and was not saved, but holds other values than before, "
                    f"{_DIFFERS} Build it the same way each time, or name it in prepare_trainer(state=...)."
                )

    def _restore(self, saved: files.SavedRecords) -> None:
        facts, entries = saved.facts, dict(saved.entries)
        is_same_job = (facts["world_size"], facts["max_steps"]) == (self._group.size, self._trainer.state.max_steps)
        # What on_train_begin works out from the job, such as a total or a rank, stays as it is now.
        for path in self._changes.settings.keys() & entries.keys():
            if entries[path].get("setting") and not is_same_job:
                del entries[path]
        restoring = Restorer(self._walk(saved), entries, saved.read, self._trainer.args.device)
        with keeping_random_state(), torch.no_grad():
            restoring.run()
        self._changes.restored(entries, restoring.done)
        unfit = restoring.unfit
        if self._slices and saved.slices:
            unfit = [*unfit, *self._slices.load(self._trainer.model, saved, with_flags=True)]
        if unfit:
            self._warn(f"The checkpoint holds {some(unfit)}, for which this job has no place, {_DIFFERS}")

    def end_the_saved_epoch(self) -> None:
        """Before more steps. The Trainer does not end an epoch whose last step was saved, so that is made up for."""
        trainer = self._trainer
        if self._saved and self._saved.facts["in_epoch"] and is_between_epochs(trainer.state):
            handler = copy.copy(trainer.callback_handler)
            handler.callbacks = [*roots.callbacks(trainer).values()]
            handler.on_epoch_end(trainer.args, trainer.state, copy.copy(trainer.control))

    def epoch_began(self) -> None:
        """The Trainer begins a resumed epoch a second time, which must leave no trace."""
        saved, self._saved, self._is_in_epoch = self._saved, None, True
        if saved and saved.facts["in_epoch"] and not is_between_epochs(self._trainer.state):
            self._restore(saved)


def _require(folder: Path, missed: list[str]) -> None:
    if missed:
        raise ResumeError(
            f"{folder} did not restore these trainable weights: {some(missed)}. Build the model as it was when saved."
        )


def _is_models(name: str) -> bool:
    return name.partition(".")[0] == roots.MODEL


def _pickles(folder: Path) -> list[Path]:
    return [folder / name for name in layouts.PICKLED_STATE if (folder / name).is_file()]
