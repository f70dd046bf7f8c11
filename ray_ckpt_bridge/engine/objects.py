"""Whatever training changes in a job's objects beyond the framework's own files, for every adapter.

A resume calls, in this order: `open`; `loading_weights`, around a load before the model is wrapped;
`restore_structure`; `loading_optimizers`; `load`; and, after the job's own set-up, `set_up` and `restore`.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..cluster.group import Group
from ..cluster.run import keeping_random_state
from ..core import layouts
from ..core.errors import ConfigurationError
from ..core.log import logger
from ..core.manifest import Manifest
from ..core.units import some
from ..state import optimizer_loading, replicas, round_trip
from ..state.gradients import Gradients
from ..state.tracking import changes, files, graph, paths, records, structure
from ..state.tracking.graph import Kind
from ..state.tracking.records import Entries, Nodes, Record
from ..state.tracking.restorer import Restorer
from ..store.transfer.local_disk import disk_errors
from .parts import Job, Part, Save, Start, with_state
from .repeats import Repeats

DIFFERS = "so the result may differ from an uninterrupted run's."


class Objects(Part):
    """All ranks call each method, but for `sample`."""

    file_of = staticmethod(layouts.objects_file)

    def __init__(self, group: Group, job: Job, *, is_elastic: bool, pickles: bool, weights_only: bool = False) -> None:
        """With `pickles`, what the user names is pickled where it cannot be stored otherwise."""
        self._group, self._job, self._is_elastic = group, job, is_elastic
        self._may_unpickle = pickles and not weights_only
        self._context = graph.Context(self._warn_of_cost, pickles=pickles)
        self._said: set[str] = set()
        self.saved: files.SavedRecords | None = None  # until the resume is complete
        self.gradients = Gradients({})
        self._start: Start | None = None
        self.repeats = Repeats(self, group, job)
        self._held: Record | None = None
        self._unloaded: Nodes = {}  # before the framework has put copies into the schedulers
        self._groups: Any = None  # as the framework loads them
        self.is_set_up = self._has_files = self._has_structure = self._lost_groups = False
        self._constants: dict[str, str] = {}
        self._places: files.Locations = {}  # of the tensors that the framework's files hold too
        self._unfit: list[paths.Path] = []

    def walk(self) -> Nodes:
        """With the paths that the resumed checkpoint has."""
        is_older = self.saved is not None and not self.saved.facts.get("is_compact")
        with keeping_random_state():
            return self._job.walk(graph.Context(is_compact=False) if is_older else self._context)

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

    # Before and during training.

    def built(self) -> None:
        """As the job has built them, before anything is loaded."""
        self._changes = changes.ChangeTracker(self.walk(), self._context)

    def begin(self, wrapped: tuple[str, ...] = ()) -> None:
        """Before the job's own set-up. The roots `wrapped` were wrapped for distribution since `built`."""
        self._changes.begin(self.walk(), wrapped)

    def set_up(self, *, may_hold_gradients: bool = False) -> None:
        """After that set-up, which may create what is restored into."""
        self._changes.set_up(self.walk())
        self.is_set_up, self._lost_groups = True, self._groups not in (None, self._group_sizes())
        self.gradients = Gradients(self._job.optimizers() if may_hold_gradients else {})

    def _group_sizes(self) -> list[list[int]]:
        return [[len(group["params"]) for group in each.param_groups] for each in self._job.optimizers().values()]

    def sample(self) -> None:
        """Once or twice in each step."""
        self._changes.watcher.sample()

    def close(self) -> None:
        self.gradients.close()
        self.saved = self._held = None
        self.repeats.close()

    # The save.

    def finish(self, save: Save) -> None:
        with self._group.together(), disk_errors(save.folder, 0, "write a checkpoint"):
            agree = partial(self._agree, save.step)
            record = self._held or self._record(save, agree)
            self._refuse_what_is_lost(record, save.step)
            own = {"gradients": self.gradients.record(), "earlier": self.repeats.add_to(record)}
            record.own = {name: each for name, each in own.items() if each}
            facts = {"world_size": self._group.size, "max_steps": self._job.max_steps(), **self._facts(record)}
            self._has_files, stored_elsewhere = self._compare_ranks(record, agree)
            if self._has_files:
                with save.staging_files(layouts.is_training_state):
                    file = save.folder / self.file_of(self._group.rank)
                    files.write(file, record, facts, self._places, stored_elsewhere)
        self._constants = {name: each for name, each in record.constants.items() if not self._is_models(name)}
        if self._group.rank == 0:
            self._name_what_is_left_out(record)

    def _facts(self, record: Record) -> dict[str, Any]:
        return {}

    def _agree(self, step: int, part: str, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
        return self._group.agree(f"store step {step} ({part})", value, decide)

    def _record(self, save: Save | None, agree: Callable[..., Any]) -> Record:
        nodes = self.walk()
        for path, node in nodes.items():
            if node.kind == Kind.PICKLED:
                require = round_trip.require if self._may_unpickle else round_trip.require_weights_only
                require(node.value, paths.text(path))
        return self._changes.record(nodes, self._is_wanted, agree)

    def _is_wanted(self, path: paths.Path, node: graph.Node) -> bool:
        """Whether it is stored even if it has not changed."""
        return path[0].startswith("state[") and not self._is_models(path[0]) and not self._is_optimizers(path)

    def _is_models(self, name: str) -> bool:
        return any(name == root or name.startswith(f"{root}.") for root in self._job.modules())

    def _is_optimizers(self, path: paths.Path) -> bool:
        return path[0].removesuffix(graph.GROUPS) in self._job.loaded_optimizers()

    def hold(self, is_held: bool) -> None:
        """While it is held, a save stores the objects as they are now."""
        self._held = records.frozen(self._record(None, partial(self._agree, 0))) if is_held else None

    def _compare_ranks(self, record: Record, agree: Callable[..., Any]) -> tuple[bool, Collection[str]]:
        """Whether any rank has something to store, and the keys of the tensors that this rank need not store.

        The replicas in which this rank differs from rank 0 are added to `record`.
        """
        rank, found = self._group.rank, self._job.replicas() if self._group.size > 1 else {}
        digests = replicas.digests(found)
        keys = [] if rank else [*record.tensors, *self._places]

        def decide(ranks: list[Any]) -> list[Any]:
            has_state, summaries = zip(*ranks, strict=True)
            return [any(has_state), keys, digests if len({*summaries}) > 1 else None]

        offer = [bool(record.entries or record.slices or record.own), replicas.summary(digests)]
        has_state, rank_0s_keys, rank_0s = agree("the rest of the state", offer, decide)
        if rank_0s is not None and (differing := replicas.differing(found, digests, rank_0s)):
            record.own["replicas"] = differing
        return has_state or rank_0s is not None, {*rank_0s_keys} if rank else self._places

    def _refuse_what_is_lost(self, record: Record, step: int) -> None:
        if record.refused:
            raise ConfigurationError(
                f"Step {step} was not stored, as a resume could not bring back {some(sorted(record.refused))}: "
                "training made or changed it, and it cannot be saved. Create it before training, and keep only "
                "tensors and plain values in its state_dict, or in `state`."
            )
        if self._lost_groups:
            raise ConfigurationError(
                f"Step {step} was not stored, as it could not be resumed: the hook that begins training changes the "
                "optimizer's groups, and would do so again to the loaded ones. Give the optimizer those groups when "
                "you build it, or add them at a step or an epoch."
            )
        tied = {paths.text(path[:2]) for path, entry in record.entries.items() if entry.get("shard") == "other"}
        if tied and self._is_elastic:
            raise ConfigurationError(
                f"{some(sorted(tied))} changes in training and lies in shards that no other number of workers "
                "could load, and this job is elastic. Use FSDP2, or give ScalingConfig one number of workers."
            )

    def _name_what_is_left_out(self, record: Record) -> None:
        """Each name once."""
        if lost := sorted({*record.lost} - self._said):
            logger.warning(
                f"A resume will not bring back {some(lost)}: training made it, and beside its tensors it holds "
                "something that cannot be saved. Unless it is a cache that your code fills again, create it before "
                "training."
            )
        new = {reason: sorted(names - self._said) for reason, names in record.left_out.items()}
        if parts := [f"{some(names, 30)} ({reason})" for reason, names in sorted(new.items()) if names]:
            logger.info(f"Left out of checkpoints: {'; '.join(parts)}.")
        self._said.update(lost, *new.values())

    def rank_notes(self) -> dict[str, Any]:
        return {"constants": self._constants} if self._constants else {}

    def describe(self, draft: Manifest, name: str) -> Manifest:
        return with_state(draft, {layouts.EXTRA_STATE: self._has_files})

    # The resume.

    def open(self, folder: Path, start: Start | None) -> None:
        """Only the first call counts."""
        if not self.saved:
            self.saved, self._start = self._read(folder), start

    def _read(self, folder: Path) -> files.SavedRecords | None:
        exists = files.SavedRecords.exists(folder, self.file_of)
        return files.SavedRecords(folder, self._group.rank, self._group.size, self.file_of) if exists else None

    @contextmanager
    def loading_weights(self) -> Iterator[None]:
        is_early = not (self._has_structure or self.is_set_up)
        with ExitStack() as stack:
            for name, model in self._job.modules().items():
                entries = self.saved.entries if self.saved and is_early else {}
                stack.enter_context(structure.left_out_of_loads(name, model, entries))
            yield

    def restore_structure(self) -> None:
        """Once the model is wrapped and the optimizers are built, also without a resume. Only the first call counts."""
        if self.saved and not self._has_structure:
            self._has_structure, nodes = True, self.walk()
            self._changes.structure.begin(nodes, set())
            self._put_back(nodes, self._structure(self.saved.entries), creates_weights=True)

    def _structure(self, entries: Entries) -> Entries:
        """With the weights outside the models that the optimizers' groups refer to."""
        held = (
            entry["value"]
            for path, entry in entries.items()
            if self._is_optimizers(path) and entry["kind"] == Kind.ALIAS
        )
        holders = {path[:2] for path in held if path[0] not in self._job.modules()}
        return {
            path: entry
            for path, entry in entries.items()
            if self._is_optimizers(path)
            or path[:2] in holders
            or (path[0] in self._job.modules() and structure.is_changed_by(entry))
        }

    @contextmanager
    def loading_optimizers(self) -> Iterator[None]:
        """Also without a resume."""
        self.restore_structure()
        self._groups, schedulers = self._group_sizes(), self._job.loaded_schedulers()
        if self.saved and any(path[0] in schedulers for path in self.saved.entries):
            self._unloaded = {path: node for path, node in self.walk().items() if path[0] in schedulers}
        with ExitStack() as stack:
            for optimizer in self._job.optimizers().values():
                stack.enter_context(optimizer_loading.in_place(optimizer))
            yield

    def load(self, start: Start | None) -> None:
        """What the framework has loaded otherwise than this rank held it."""
        if saved := self.saved:
            if saved.facts["world_size"] == self._group.size:
                with torch.no_grad():
                    replicas.load(saved.own.get("replicas", {}), self._job.modules(), self._job.optimizers())
            if unloaded := self._unloaded:
                entries = {path: entry for path, entry in saved.entries.items() if path[:1] in unloaded}
                self._put_back(self.walk() | unloaded, entries)
                self._unloaded = {}

    def restore(self) -> None:
        """All the rest."""
        if saved := self.saved:
            self._restore(saved)
            is_resized = saved.facts["world_size"] != self._group.size
            if is_resized and self._group.rank == 0 and (own := saved.differing_between_ranks()):
                self._warn(f"Each worker had its own {some(own)}. A new rank gets rank 0's, {DIFFERS}")
        if before := ((self._start and self._start.notes) or {}).get("constants"):
            nodes = {path: node for path, node in self.walk().items() if not self._is_models(path[0])}
            now = changes.constants(nodes, saved.entries if saved else ())
            if other := sorted(name for name in before if now.get(name, before[name]) != before[name]):
                self._warn(
                    f"{some(other)} never changed in training and was not saved, but holds other values than before, "
                    f"{DIFFERS} Build it the same way each time, or name it in state=."
                )

    def _rest(self, saved: files.SavedRecords) -> Entries:
        """What the set-up works out from the job, such as a total or a rank, stays as it is now."""
        is_same_job = self._is_same_job(saved)
        return {
            path: entry
            for path, entry in saved.entries.items()
            if not (self._is_optimizers(path) or path[0] in self._job.loaded_schedulers())
            and (is_same_job or not (entry.get("setting") and path in self._changes.settings))
        }

    def _is_same_job(self, saved: files.SavedRecords) -> bool:
        return (saved.facts["world_size"], saved.facts["max_steps"]) == (self._group.size, self._job.max_steps())

    def _restore(self, saved: files.SavedRecords) -> None:
        self._unfit = self._put_back(self.walk(), self._rest(saved))
        self.gradients.load(saved.own.get("gradients", {}))
        self._warn_of_unfit([*map(paths.text, self._unfit)])

    def _warn_of_unfit(self, names: list[str]) -> None:
        if names:
            self._warn(f"The checkpoint holds {some(names)}, for which this job has no place, {DIFFERS}")

    def _put_back(
        self, nodes: Nodes, entries: Entries, *, creates_weights: bool = False, kept: Nodes | None = None
    ) -> list[paths.Path]:
        """Some of the saved entries. Returns the paths for which the job has no place."""
        assert self.saved
        restorer = self._restorer(nodes, entries, self.saved.read)
        restorer.creates_weights, restorer.kept = creates_weights, kept or {}
        self._run(restorer)
        self._changes.restored(entries, restorer.done)
        return restorer.unfit

    def _restorer(self, nodes: Nodes, entries: Entries, read: Callable[[paths.Path, Any], torch.Tensor]) -> Restorer:
        restorer = Restorer(nodes, entries, read, self._job.device(), may_unpickle=self._may_unpickle)
        restorer.place = self.saved.place if self.saved else restorer.place
        return restorer

    @staticmethod
    def _run(restorer: Restorer) -> None:
        with keeping_random_state(), torch.no_grad():
            restorer.run()

    def differences(self, start: Start) -> dict[str, str | None]:
        if not (saved := self.saved):
            return {}
        is_resized = saved.facts["world_size"] != self._group.size
        entries = {path: entry for path, entry in self._rest(saved).items() if not (is_resized and entry.get("shard"))}
        nodes = self.walk()
        loaders = [path for path, node in nodes.items() if isinstance(node.value, torch.utils.data.DataLoader)]
        if found := records.differences(nodes, entries, [*self._unfit, *loaders]):
            now = records.copy_of(
                {path: nodes[path] for path in found if path in nodes and nodes[path].kind == Kind.PLAIN}
            )
            volatile = records.differences(self.walk(), now.entries, ())  # such as the time that has passed
            found = [path for path in found if path not in volatile]
        names = {
            path[0]: f"the other state of {path[0]}" if path[0] in self._job.modules() else path[0] for path in entries
        }
        return dict.fromkeys(names.values()) | {names[path[0]]: paths.text(path) for path in reversed(found)}

    def resumed(self) -> None:
        """Training goes on."""
        self.saved = None

    # For `Repeats`.

    def go_back(self, name: str) -> str | None:
        """To what the resumed checkpoint holds of the time before that code. Returns the random state of that time.

        Before the set-up, what a framework has loaded stays: nothing could bring that back.
        """
        if not (saved := self.saved) or name not in saved.own.get("earlier", {}):
            return None
        earlier, random = saved.own["earlier"][name]
        entries = {
            path: entry if self.is_set_up else {key: each for key, each in entry.items() if key != "deleted"}
            for path, entry in earlier.items()
            if (self._is_same_job(saved) or not entry.get("setting"))
            and (self.is_set_up or not (self._is_optimizers(path) or paths.is_structure(path[:2])))
        }
        self._run(self._restorer(self.walk(), entries, lambda path, _: saved.by_key(entries[path]["key"])))
        return random

    def restore_again(self, kept: Nodes, have_weights_changed: Callable[[], bool]) -> None:
        """What was taken out of a model since is put back from `kept`."""
        if saved := self.saved:
            self._put_back(self.walk(), self._structure(saved.entries), kept=kept)
        if have_weights_changed() and self._start:
            with self.loading_weights(), self.loading_optimizers():
                self._job.reload(self._start)
            self.load(self._start)
        if saved:
            self._restore(saved)

    def restore_copy(self, copy: Record) -> None:
        """Wherever the objects differ from it."""
        now = records.copy_of(nodes := self.walk()).entries
        entries = records.part_of(copy.entries, lambda path: repr(copy.entries[path]) != repr(now.get(path)))
        restorer = self._restorer(nodes, entries, lambda path, _: copy.tensors[entries[path]["key"]])
        restorer.place = str
        self._run(restorer)
