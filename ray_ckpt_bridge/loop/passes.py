"""A loop's passes over its loaders: those that it names in `state`, and those that it gives to `batches`."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch

from ..cluster.group import Group
from ..cluster.ray import shards
from ..cluster.run import Run
from ..core.log import logger
from ..state import generators
from ..state.data import rows_left
from ..state.data.cursor import Cursor, Record
from ..upstream import accelerate_api, dcp_api
from .counting import EpochCounters


@dataclass(eq=False)
class _Loader:
    cursor: Cursor
    key: Any  # by which a resume knows it again: its name in `state`, or else the size of its dataset
    shard: Any  # if it is Ray Data's, which goes on by itself
    before: dict[Any, Any]  # its samplers, at the latest end of a pass or start of an epoch
    set_before_a_pass: set[Any] = field(default_factory=set)  # their attributes that the loop sets each time


@dataclass(eq=False)
class Pass:
    loader: _Loader
    counters: Any = None
    epoch: int | None = None
    is_inner: bool = False  # it began within another pass of its epoch, as a second loader's or an evaluation's does
    seems_to_train: bool = True  # as it began
    steps: tuple[int, ...] = ()  # of the optimizers, at its start and at its end
    is_open: bool = True
    taken: int = 0
    random_at_end: Any = None


class Training(Protocol):
    def steps(self) -> int:
        """Of all optimizers, in this process."""

    def is_training(self) -> bool:
        """Whether gradients are on, and any module is in training mode."""

    def optimizers(self) -> Mapping[str, Any]: ...


class Passes:
    """All ranks make the same calls. A named loader may also serve an evaluation, which a resume runs whole."""

    def __init__(
        self, run: Run, group: Group, named: Mapping[str, Any], counters: EpochCounters, job: Training
    ) -> None:
        self._run, self._group, self._counters, self._job = run, group, counters, job
        self.on_begin = self.on_first_batch = self.on_batch = lambda: None
        self.epoch: int | None = None  # within `epochs`
        self._passes: list[Pass] = []  # of this epoch
        self._loaders: dict[int, _Loader] = {}
        self._saved: list[Record] = []  # the passes that the resumed loop has yet to come to
        self._expects_a_pass = False  # whether the save fell within a loop over batches, which is still to come
        self._awaits_epochs = False  # whether the resumed loop had been within `epochs`, and has yet to call that
        self._carried: list[Record] = []  # for the loaders that it has yet to show
        self._old: dict[int, Any] = {}  # the objects that the resumed loop had built before its first epoch
        self._restore_random_state: Callable[[], None] | None = None
        self._undo = ExitStack()
        self._named = [self._follow(each, name) for name, each in named.items()]
        for loader in self._named:
            loader.cursor.follow(partial(self._begin, loader))

    def _follow(self, loader: Any, name: str | None = None) -> _Loader:
        shard = shards.follow(self._run, loader)
        cursor = Cursor(loader, self._group.keep_alive)
        datasets = [getattr(each, "dataset", each) for each in cursor.leaves]
        key = name or ("Ray Data" if shard else str([_length(each) for each in datasets]))
        known = self._loaders[id(loader)] = _Loader(cursor, key, shard, cursor.samplers.fingerprints())
        return known

    def close(self) -> None:
        self._undo.close()
        self._counters.close()
        while self._loaders:
            self._loaders.popitem()[1].cursor.close()
        self._passes, self._named, self._old = [], [], {}

    @property
    def is_in_use(self) -> bool:
        return bool(self._loaders or self._saved)

    def _trains(self, each: Pass) -> bool:
        has_stepped = each.steps[0] != (self._job.steps() if each.is_open else each.steps[1])
        return has_stepped or (each.seems_to_train and (each.is_open or not self._job.optimizers()))

    def _outer(self) -> list[Pass]:
        """The passes that this epoch trains on, one after another."""
        return [each for each in self._passes if each.epoch == self.epoch and not each.is_inner and self._trains(each)]

    @property
    def has_begun(self) -> bool:
        return bool(self._outer())

    @property
    def has_ended(self) -> bool:
        return self.has_begun and not any(each.is_open for each in self._outer())

    # While training.

    def epoch_begins(self, epoch: int, *, is_within: bool) -> None:
        self.epoch = epoch
        self._forget_the_finished()
        if not is_within:
            self._saved = [each for each in self._saved if each["is_open"]]
            self._expects_a_pass = False
        for loader in self._loaders.values():
            loader.before = loader.cursor.samplers.fingerprints()
        self._old = _objects_of_the_loop() if self._carried else {}
        self._put_back_random_state(keeps=is_within)
        if self._awaits_epochs:
            self._awaits_epochs = False
            self._carry_into_the_named(is_final=True)

    def _forget_the_finished(self, next_one: _Loader | None = None) -> None:
        """A loader that was built for an earlier epoch is let go. Without `epochs`, a named one's last pass stays."""
        used = {each.loader for each in self._passes} | {*self._named, next_one}
        for key in [key for key, each in self._loaders.items() if each not in used and self._passes]:
            self._loaders.pop(key).cursor.close()
        others = {*self._named} - {next_one} if next_one else set()
        self._passes = [each for each in self._passes if each.is_open or each.loader in others]

    def batches(self, loader: Any) -> Iterator[Any]:
        known = self._loaders.get(id(loader)) or self._follow(loader)
        if carried := _take(self._carried, known.key):
            known.cursor.carry(carried, self._old)
            known.before = known.cursor.samplers.fingerprints()
        return self._begin(known, sets_epoch=True)

    def _begin(self, loader: _Loader, *, sets_epoch: bool = False) -> Iterator[Any]:
        if self._job.is_training():  # an evaluation before the first batch is a part of the epoch's start
            self.on_begin()
        begun = self._add(loader, sets_epoch=sets_epoch)
        if saved := self._claim(begun):
            return self._giving(begun, self._resume(begun, saved), saved)
        is_early = self.epoch is None and self._awaits_epochs  # such as a look at the first batch
        if not (is_early or (self._expects_a_pass and (loader in self._named or not begun.seems_to_train))):
            if self._expects_a_pass:
                self._give_up("This loader's dataset has another size than at the save, so its epoch begins again.")
            self._restore_random_state = None
            if begun.seems_to_train:
                self.on_first_batch()
        return self._giving(begun, loader.cursor.begin(), None)

    def _add(self, loader: _Loader, *, sets_epoch: bool) -> Pass:
        is_inner = any(each.is_open and each.epoch == self.epoch for each in self._passes)
        if self.epoch is None and not is_inner:
            self._forget_the_finished(loader)
        now = loader.cursor.samplers.fingerprints()
        loader.set_before_a_pass |= {key for key, each in now.items() if each != loader.before.get(key)}
        if sets_epoch and self.epoch is not None:
            _set_epoch(loader.cursor, self.epoch)
        counters = self._counters.begin(loader.key, loader.cursor)
        self._passes = [each for each in self._passes if each.is_open or not (each.is_inner and each.loader is loader)]
        self._passes.append(Pass(loader, counters, self.epoch, is_inner, self._job.is_training(), (self._job.steps(),)))
        return self._passes[-1]

    def _claim(self, begun: Pass) -> Record | None:
        """The saved pass that this one goes on with, if any."""
        loader, is_early = begun.loader, self.epoch is None and self._awaits_epochs
        if self._expects_a_pass and self._job.steps() != self._steps_at_load:
            self._give_up(
                "The loop trained before it came back to the saved loader, so the rest of that pass is dropped. "
                "Iterate over the loader itself, and leave the skipping to the Checkpointer."
            )
        if is_early and not any(each["key"] == loader.key and not each["is_in_an_epoch"] for each in self._saved):
            return None
        if not (saved := _take(self._saved, loader.key)):
            return None
        self._expects_a_pass &= not saved["is_open"]
        if self.epoch is None and not self._counters.is_the_same_pass(saved, begun.counters):
            self._begin_after(loader, saved)
            return None
        begun.taken, begun.steps = saved["taken"], (-1,)  # it has trained
        return saved

    def _give_up(self, why: str) -> None:
        self._saved, self._expects_a_pass = [], False
        if self._group.rank == 0:
            logger.warning(why)

    def _giving(self, begun: Pass, batches: Iterator[Any], saved: Record | None) -> Iterator[Any]:
        def give() -> Iterator[Any]:
            steps, is_read, is_whole = self._job.steps(), False, False
            try:
                yield None
                is_read = True
                for batch in batches:
                    begun.taken += 1
                    yield batch
                    self.on_batch()
                is_whole = True
            finally:
                begun.is_open, begun.steps = False, (*begun.steps, self._job.steps())
                begun.random_at_end = generators.dump_states(generators.GLOBAL)
                if saved and saved.get("place") and steps == self._job.steps():
                    self._left_untrained(begun, saved, is_read=is_read, is_whole=is_whole)
                begun.loader.before = begun.loader.cursor.samplers.fingerprints()

        next(started := give())  # so that its end is seen even if no batch is asked for
        return started

    def _left_untrained(self, begun: Pass, saved: Record, *, is_read: bool, is_whole: bool) -> None:
        """A resumed pass has ended with no step."""
        given = begun.taken - saved["taken"]
        if not is_read:  # as the second of a `zip` whose first had no batch left
            begun.loader.cursor.carry(saved["place"])
        elif (given == 1 and not is_whole) or (given and not begun.seems_to_train):  # a look, or an evaluation
            self._saved, self._expects_a_pass = [saved, *self._saved], True
            self._passes = [each for each in self._passes if each is not begun]

    # The save.

    def record(self) -> Record:
        passes = [each for each in self._passes if self._trains(each)]
        passes = [
            each
            for each in passes
            if each.is_open or (not each.is_inner and (self.epoch is not None or each.loader in self._named))
        ]
        in_a_pass = {each.loader for each in passes if each.is_open}
        carried = [
            {"key": each.key, **each.cursor.between_passes(() if each in self._named else each.set_before_a_pass)}
            for each in self._loaders.values()
            if each not in in_a_pass and not each.shard
        ]
        return {
            "passes": [*map(self._record, passes), *self._saved],
            "carried": [*self._carried, *carried],
            "begun": dict(self._counters.begun),
            "is_within": self._expects_a_pass or (self.has_begun and not self.has_ended),
        }

    def _record(self, each: Pass) -> Record:
        cursor = each.loader.cursor
        record = {"key": each.loader.key, "is_open": each.is_open, "taken": each.taken, "counters": each.counters}
        record["is_in_an_epoch"] = each.epoch is not None
        record |= {"settings": cursor.settings(), "length": _length(cursor.loader)}
        if not each.is_open or each.loader.shard:
            return {**record, "random": each.random_at_end}
        return {
            **record,
            "place": cursor.within_the_pass(each.taken),
            "is_counted": self._counters.may_count_epochs(each.loader.key),
        }

    # The resume.

    def load(
        self,
        saved: Record,
        restore_random_state: Callable[[], None],
        *,
        awaits_epochs: bool,
        all_ranks: list[Record] | None,
    ) -> None:
        """`all_ranks` are the records of another number of ranks."""
        self._awaits_epochs, self._steps_at_load = awaits_epochs, self._job.steps()
        self._passes, self._restore_random_state = [], restore_random_state
        self._saved = [*saved["passes"]]
        for index, each in enumerate(self._saved if all_ranks else ()):
            places = [own["passes"][index].get("place") for own in all_ranks or ()]
            each |= {"place": rows_left.part_of(places, self._group.rank, self._group.size), "is_resized": True}
        self._carried, self._counters.begun = [*saved["carried"]], saved["begun"]
        if all_ranks:  # a stream's state, and its workers', is of another share of the data
            self._carried = [{**each, "workers": (), "states": ()} for each in self._carried]
        self._old, self._expects_a_pass = _objects_of_the_loop() if self._carried else {}, saved["is_within"]
        self._carry_into_the_named(is_final=not awaits_epochs)
        for loader in self._named:
            for each in (each for each in self._saved if each["key"] == loader.key and each.get("place")):
                self._counters.restore(loader.cursor, each["place"])
            self._counters.watch(loader.key, loader.cursor)
        if self._expects_a_pass:
            self._undo.enter_context(accelerate_api.skipping_nothing_of(self._is_awaited))

    def _is_awaited(self, loader: Any) -> bool:
        known = self._loaders.get(id(loader))
        return bool(known) and any(known and each["key"] == known.key and each["is_open"] for each in self._saved)

    def _carry_into_the_named(self, *, is_final: bool) -> None:
        for loader in self._named:
            if carried := _take(self._carried if is_final else [*self._carried], loader.key):
                loader.cursor.carry(carried)

    def awaits_a_pass(self) -> bool:
        return self._expects_a_pass

    def _put_back_random_state(self, *, keeps: bool = False) -> None:
        """Once more, as the loop may have drawn from it since `resume`."""
        if self._restore_random_state:
            self._restore_random_state()
        self._restore_random_state = self._restore_random_state if keeps else None

    def _begin_after(self, loader: _Loader, saved: Record) -> None:
        """The loop has gone on to the pass after the saved one."""
        if loader.shard:
            loader.shard.forget_pass()
        elif saved["is_open"]:
            for _ in self._resume(Pass(loader), saved, keeps_epoch=True):
                pass

    def _resume(self, begun: Pass, saved: Record, *, keeps_epoch: bool = False) -> Iterator[Any]:
        cursor, begun.taken = begun.loader.cursor, saved["taken"]
        if not saved["is_open"]:
            if self.epoch is not None and saved["random"]:
                generators.load_states(generators.GLOBAL, saved["random"])
            return
        self.on_first_batch()
        self._put_back_random_state()
        epochs = [(each, each.epoch) for each in generators.counting_epochs(cursor.leaves[0])] if keeps_epoch else []
        if not begun.loader.shard:
            self._go_to(begun, saved)
        yield from cursor.begin()
        for sampler, epoch in epochs:
            sampler.set_epoch(epoch)

    def _go_to(self, begun: Pass, saved: Record) -> None:
        cursor, group, place = begun.loader.cursor, self._group, saved["place"]
        is_same = saved["settings"] == cursor.settings() and saved["length"] == _length(cursor.loader)
        if place and is_same and not saved.get("is_resized"):
            cursor.resume_at(place)
            return
        done, length = saved["taken"] / (saved["length"] or 1), _length(cursor.loader) or 0
        if (taken := rows_left.go_on(cursor, dcp_api.gather(place), done, length, group.rank, group.size)) is not None:
            begun.taken = taken
        elif (
            place
            and place.get("position")
            and accelerate_api.dispatches(cursor.loader)
            and saved["settings"] == cursor.settings()
        ):
            cursor.resume_dispatching(place, is_reader=group.rank == 0)
        else:
            begun.taken = 0
            if group.rank == 0:
                logger.warning(
                    "The data is split in another way than at the save, and this loader has no indexes by which to "
                    "leave out the rows that were trained on. Its epoch begins again."
                )


def _take(records: list[Record], key: Any) -> Record | None:
    return next((records.pop(at) for at, each in enumerate(records) if each["key"] == key), None)


def _length(value: Any) -> Any:
    try:
        return len(value) if isinstance(value, Sized) else None
    except TypeError:  # a loader over a stream
        return None


def _set_epoch(cursor: Cursor, epoch: int) -> None:
    """Unless the loop has set another number itself."""
    parts: list[Any] = [*cursor.samplers.holders, *(getattr(each, "dataset", None) for each in cursor.leaves)]
    parts = [part for part in parts if callable(getattr(part, "set_epoch", None))]
    if all(getattr(part, "epoch", 0) in (None, 0, epoch - 1, epoch) for part in parts):
        for part in parts:
            part.set_epoch(epoch)


def _objects_of_the_loop() -> dict[int, Any]:
    """Those near its variables. A loader that is not among them, when it comes, was built anew."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("ray_ckpt_bridge.", "contextlib")):
        frame = frame.f_back
    found = {**{name: frame.f_globals.get(name) for name in frame.f_code.co_names}, **frame.f_locals} if frame else {}
    held = [each for each in found.values() if not isinstance(each, torch.nn.Module | torch.optim.Optimizer)]
    return {key: near for each in held for key, near in generators.objects_near({"": each}).items()}
