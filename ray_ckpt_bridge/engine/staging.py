"""Whether a save is staged: copied to memory during the pause, and written to disk in the background."""

import threading
from collections import Counter
from contextlib import suppress
from typing import Any, Protocol

from ..cluster.group import Group
from ..core import layouts
from ..core.log import logger
from ..core.manifest import MIB, Manifest
from ..state.staging import buffers, needs
from ..state.staging.stager import Staged, Stager
from ..upstream import serialization_api

WORTH_A_RESERVE = 32 * MIB


class Job(Protocol):
    manifest: Manifest

    def modules(self) -> dict[str, Any]: ...
    def optimizers(self) -> dict[str, Any]: ...

    def why_it_cannot_be_staged(self, is_forced: bool) -> str | None: ...


class Staging(Stager):
    def __init__(self, group: Group, node: str, job: Job, *, is_forced: bool) -> None:
        """`is_forced` says that none of the user's code reads the files."""
        super().__init__(self._explain_once)
        self._group, self._node, self._job, self.is_forced = group, node, job, is_forced
        self._has_explained = self._is_expected = False
        self.is_on = False  # for this save
        self._reserving: threading.Thread | None = None
        self._last: needs.Need | None = None
        if layouts.gathers_copies(job.manifest.layout):
            self.live = lambda: needs.live_storages(job.modules().values(), job.optimizers().values())

    def expect(self) -> None:
        self._is_expected = not self._obstacle_to_a_save()

    def step_ended(self) -> None:
        """Once the optimizers have their state, a thread takes the memory for the first save."""
        if self._is_expected and needs.has_state(self._job.optimizers().values()):
            self._is_expected = False
            if (size := self._need().copied) >= WORTH_A_RESERVE:
                self._reserving = threading.Thread(target=self.reserve, args=[size], name="ray-ckpt-reserve")
                self._reserving.start()

    def begin(self, step: int, *, is_allowed: bool) -> None:
        """All ranks meet here, before any of them writes. The save is staged unless some rank cannot stage it."""
        self._prepare()
        question = None
        if is_allowed:
            obstacle = self._obstacle_to_a_save()
            more = 0 if obstacle else self.lacks(self._need())
            question = [obstacle, self._node, more, buffers.room(more)]
        self.is_on, reason = self._group.agree(f"write step {step}", question, _decide)
        if reason:
            super().close()
            if self._group.rank == 0:
                self._explain_once(reason)

    def begin_a_snapshot(self) -> None:
        """The ranks have agreed on it already."""
        self._prepare()
        self.is_on = True

    def _prepare(self) -> None:
        self._wait_for_the_reserve()
        super().take()  # drops what is left of a save that was never stored

    def obstacle(self) -> str | None:
        return None if serialization_api.can_save_later() else "no test covers this torch"

    def _obstacle_to_a_save(self) -> str | None:
        return self._job.why_it_cannot_be_staged(self.is_forced) or self.obstacle()

    def need_for_a_snapshot(self) -> needs.Need:
        self._wait_for_the_reserve()
        return self._need()

    def lacks(self, need: needs.Need) -> int:
        """The memory that such a save would add."""
        return max(0, need.copied - self.capacity) + need.taken_over

    def take(self) -> Staged:
        staged = super().take()
        if self.is_on:
            self._last = needs.Need(staged.copied, staged.taken_over)
        return staged

    def close(self) -> None:
        self._wait_for_the_reserve()
        super().close()

    def _wait_for_the_reserve(self) -> None:
        self._is_expected = False
        if self._reserving:
            self._reserving.join()

    def _need(self) -> needs.Need:
        job, group = self._job, self._group
        with suppress(RuntimeError, ValueError):  # a lazy weight has no size
            return self._last or needs.estimate(
                job.manifest.layout, job.modules().values(), job.optimizers().values(), group.rank, group.size
            )
        return needs.Need()

    def _explain_once(self, reason: str) -> None:
        if not self._has_explained:
            self._has_explained = True
            logger.info(f"Training waits while its files are written, as {reason}. staged=False silences this.")


def _decide(ranks: list[Any]) -> tuple[bool, str | None]:
    """Whether the save is staged, and why not. A rank that sent None may not stage it, which needs no reason."""
    if None in ranks:
        return False, None
    reason = _why_not(ranks)
    return reason is None, reason


def _why_not(ranks: list[Any]) -> str | None:
    """Any rank's obstacle, or a node without the memory for all of its ranks' files."""
    needed: Counter[str] = Counter()
    for _, node, more, _ in ranks:
        needed[node] += more
    obstacles = (obstacle for obstacle, *_ in ranks)
    shortages = (buffers.shortage(needed[node], room) for _, node, _, room in ranks)
    return next(filter(None, obstacles), None) or next(filter(None, shortages), None)
