"""Whether a save is staged: copied to memory during the pause, and written to disk in the background."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from ..cluster.group import Group
from ..core.log import logger
from ..state.staging.stager import Stager
from ..upstream import serialization_api


class Staging(Stager):
    def __init__(self, group: Group) -> None:
        super().__init__(self._explain_once)
        self._group, self._has_explained = group, False
        self._is_on: bool | None = False  # for this save; None until the ranks have agreed

    def begin(self, *, is_allowed: bool) -> None:
        self._is_on = None if is_allowed else False
        self.take()  # drops what is left of a save that was never stored

    def deferring(
        self, folder: Path, defers: Callable[[str], bool], obstacle: str | None = None
    ) -> AbstractContextManager[None]:
        """All ranks call it. Within it, the files that `defers` are staged, unless any rank has an `obstacle`."""
        if self._is_on is None:
            obstacle = obstacle or (None if serialization_api.can_save_later() else "no test covers this torch")
            reason = self._group.agree("stage a save", obstacle, lambda all: next(filter(None, all), None))
            self._is_on = not reason
            if reason and self._group.rank == 0:
                self._explain_once(reason)
        return self.intercepting(folder, defers) if self._is_on else nullcontext()

    def _explain_once(self, reason: str) -> None:
        if not self._has_explained:
            self._has_explained = True
            logger.info(f"Training waits while its files are written, as {reason}. staged=False silences this.")
