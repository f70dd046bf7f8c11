"""Whether a save is staged: copied to memory during the pause, and written to disk in the background."""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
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


class Staging(Stager):
    def __init__(self, group: Group, node: str, job: Job, *, is_forced: bool) -> None:
        """`is_forced` says that none of the user's code reads the files."""
        super().__init__(self._explain_once)
        self._group, self._node, self._job, self.is_forced = group, node, job, is_forced
        self._has_explained = self._is_expected = False
        self._is_on: bool | None = False  # for this save; None until the ranks have agreed
        self._reserving: threading.Thread | None = None
        self._last: needs.Need | None = None
        if layouts.gathers_copies(job.manifest.layout):
            self.live = lambda: needs.live_storages(job.modules().values(), job.optimizers().values())

    def expect(self) -> None:
        self._is_expected = serialization_api.can_save_later()

    def step_ended(self) -> None:
        """Once the optimizers have their state, a thread takes the memory for the first save."""
        if self._is_expected and needs.has_state(self._job.optimizers().values()):
            self._is_expected = False
            if (size := self._need().copied) >= WORTH_A_RESERVE:
                self._reserving = threading.Thread(target=self.reserve, args=[size], name="ray-ckpt-reserve")
                self._reserving.start()

    def begin(self, *, is_allowed: bool) -> None:
        self._wait_for_the_reserve()
        self._is_on = None if is_allowed else False
        super().take()  # drops what is left of a save that was never stored

    def obstacle(self) -> str | None:
        return None if serialization_api.can_save_later() else "no test covers this torch"

    def need_for_a_snapshot(self) -> needs.Need:
        self._wait_for_the_reserve()
        return self._need()

    def lacks(self, need: needs.Need) -> int:
        """The memory that such a save would add."""
        return max(0, need.copied - self.capacity) + need.taken_over

    def begin_a_snapshot(self) -> None:
        """The ranks have agreed on it already."""
        self.begin(is_allowed=True)
        self._is_on = True

    def deferring(
        self, folder: Path, defers: Callable[[str], bool], obstacle: str | None = None
    ) -> AbstractContextManager[None]:
        """All ranks call it. Within it, the files that `defers` are staged, unless any rank has an `obstacle`."""
        if self._is_on is None:
            obstacle = obstacle or self.obstacle()
            need = needs.Need() if obstacle else self._need()
            more = self.lacks(need)
            reason = self._group.agree("stage a save", [obstacle, self._node, more, buffers.room(more)], _why_not)
            self._is_on = not reason
            if reason:
                super().close()
                if self._group.rank == 0:
                    self._explain_once(reason)
        return self.intercepting(folder, defers) if self._is_on else nullcontext()

    def take(self) -> Staged:
        staged = super().take()
        if self._is_on:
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


def _why_not(ranks: list[Any]) -> str | None:
    """Any rank's obstacle, or a node without the memory for all of its ranks' files."""
    needed: Counter[str] = Counter()
    for _, node, more, _ in ranks:
        needed[node] += more
    obstacles = (obstacle for obstacle, *_ in ranks)
    shortages = (buffers.shortage(needed[node], room) for _, node, _, room in ranks)
    return next(filter(None, obstacles), None) or next(filter(None, shortages), None)
