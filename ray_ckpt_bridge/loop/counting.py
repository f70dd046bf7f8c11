"""For a loop that counts its epochs by itself: whether its first pass after a resume is the saved one, or the next.

That is in doubt only if the saved pass had no batch left. One loop raises its epoch after the pass, and needs that
empty rest. Another works it out from the step, and would lose an epoch to it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from ..state import generators, objects
from ..state.data.cursor import Cursor, Record
from ..upstream.patching import subclassed


class EpochCounters:
    def __init__(self, state: Mapping[str, Any], schedulers: Mapping[str, Any]) -> None:
        self._state, self._schedulers = state, schedulers
        self.begun: dict[Any, int] = {}  # the passes over each loader, in all attempts
        self.has_own_files = False  # in which the loop may keep its epoch
        self._watching: dict[Any, ExitStack] = defaultdict(ExitStack)
        self._were_set: set[Any] = set()

    def close(self) -> None:
        while self._watching:
            self._watching.popitem()[1].close()

    def begin(self, key: Any, cursor: Cursor) -> dict[str, Any]:
        """What the loop has said of the epoch, as a pass begins."""
        self._watching.pop(key, ExitStack()).close()
        self.begun[key] = self.begun.get(key, 0) + 1
        epochs = [each.epoch for leaf in cursor.leaves for each in generators.counting_epochs(leaf)]
        return {"set": epochs, "named": [each for name, each in self._numbers() if name == "epoch"]}

    def _numbers(self) -> Iterator[tuple[str, int]]:
        yield from ((str(key).lower(), each) for key, each in objects.numbers_within(self._state))
        yield from (("", getattr(each, "last_epoch", -1)) for each in self._schedulers.values())

    def may_count_epochs(self, key: Any) -> bool:
        """Whether anything in `state` could be the number of this pass."""
        return any(each in (self.begun[key] - 1, self.begun[key]) for _, each in self._numbers())

    def restore(self, cursor: Cursor, place: Record) -> None:
        """A named loader has its epoch back at once."""
        cursor.samplers.restore(place.get("pass", {}).get("samplers", {}))

    def watch(self, key: Any, cursor: Cursor) -> None:
        """Until the next pass, for a call of `set_epoch`."""
        for sampler in {id(each): each for leaf in cursor.leaves for each in generators.counting_epochs(leaf)}.values():
            self._watching[key].enter_context(subclassed(sampler, set_epoch=self._noting(key, type(sampler).set_epoch)))

    def _noting(self, key: Any, real: Any) -> Any:
        def set_epoch(sampler: Any, epoch: Any) -> None:
            self._were_set.add(key)
            real(sampler, epoch)

        return set_epoch

    def is_the_same_pass(self, saved: Record, now: dict[str, Any]) -> bool:
        first = saved["counters"]
        if saved["is_open"] and saved["taken"] != saved["length"]:
            is_same = True
        elif saved["key"] in self._were_set or (any(now["set"]) and now["set"] != first["set"]):
            is_same = now["set"] == first["set"]
        elif now["named"]:
            is_same = now["named"] == first["named"]
        else:
            is_same = saved["is_open"] and (saved.get("is_counted", True) or self.has_own_files)
        self.begun[saved["key"]] -= is_same
        return is_same
