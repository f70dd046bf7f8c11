"""Code that a resume runs a second time, as it may set up what no checkpoint holds: such as an epoch's start.

It then finds the objects and the random state as it first did, and leaves no trace in them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from ..cluster.group import Group
from ..state import digests, generators, hyperparameters
from ..state.random_state import RandomState
from ..state.tracking import records
from ..state.tracking.records import Nodes, Record
from .parts import Job


class _Objects(Protocol):
    is_set_up: bool

    def walk(self) -> Nodes: ...
    def go_back(self, name: str) -> str | None: ...
    def restore_again(self, kept: Nodes, have_weights_changed: Callable[[], bool]) -> None: ...
    def restore_copy(self, copy: Record) -> None: ...


class Repeats:
    """All ranks call each method."""

    def __init__(self, objects: _Objects, group: Group, job: Job) -> None:
        self._objects, self._group, self._job = objects, group, job
        self._earlier: dict[str, tuple[Record, str | None]] = {}  # the objects before that code, and the random state

    def around(self, name: str, *, is_repeated: bool) -> Any:
        return self._again(name) if is_repeated else self._first(name)

    def forget(self, name: str) -> None:
        """No resume from here on will repeat that code."""
        self._earlier.pop(name, None)

    def close(self) -> None:
        self._earlier = {}

    def add_to(self, record: Record) -> dict[str, Any]:
        """What a save stores of the time before each."""
        found = {name: (records.add_earlier(record, copy), random) for name, (copy, random) in self._earlier.items()}
        return {name: each for name, each in found.items() if any(each)}

    @contextmanager
    def _first(self, name: str) -> Iterator[None]:
        before, random = records.copy_of(self._objects.walk()), generators.to_json(RandomState.capture())
        self._earlier[name] = before, random
        yield
        if name in self._earlier and generators.to_json(RandomState.capture()) == random:
            self._earlier[name] = before, None

    @contextmanager
    def _again(self, name: str) -> Iterator[None]:
        """The job may have changed something on purpose since the resume, so it is this state that comes back."""
        objects, job = self._objects, self._job
        now, random, loaded = records.copy_of(kept := objects.walk()), RandomState.capture(), self._digests()
        put_settings_back = hyperparameters.snapshot(job.optimizers().values(), job.schedulers().values())

        def have_weights_changed() -> bool:
            put_settings_back()
            return self._group.agree(f"repeat the start of the {name}", self._digests() != loaded, any)

        if first_random := objects.go_back(name):
            RandomState.from_json(first_random).restore()
        with self._first(name):
            yield
        if objects.is_set_up:
            objects.restore_again(kept, have_weights_changed)
        objects.restore_copy(now)
        put_settings_back()
        random.restore()

    def _digests(self) -> digests.Digests:
        return digests.of(self._job.modules(), self._job.optimizers(), {})() if self._objects.is_set_up else {}
