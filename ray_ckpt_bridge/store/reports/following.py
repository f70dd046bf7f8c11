"""Watching a run from outside: each commit once, until the run ends."""

import time
from collections.abc import Iterator

from ...core import names
from ...core.errors import StorageError
from ...core.log import logger
from .. import catalog
from ..catalog import StoredCheckpoint
from ..records import heartbeat
from ..run_folder import RunFolder


def follow(run: RunFolder, every: float, patience: float) -> Iterator[StoredCheckpoint]:
    watch, failing_since = _Watch(run), None
    while True:
        try:
            beat = heartbeat.read(run.remote)  # before the listing, which then has every commit up to the end
            new = watch.poll()
        except StorageError as error:
            failing_since = failing_since or time.monotonic()
            if error.code != "unreachable" or time.monotonic() - failing_since > patience:
                raise
            logger.warning(f"Still following {run.uri}. {error.problem}")
            time.sleep(every)
            continue
        failing_since = None
        silence = watch.silence(beat, bool(new))
        yield from new
        if (beat.state != "running" and not beat.is_fresh) if beat else watch.is_finished:
            return
        if silence > patience:
            logger.warning(f"No longer following {run.uri}: it has given no sign of life for {silence:.0f} s.")
            return
        if not new:
            time.sleep(every)


class _Watch:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._seen: set[str] = set()  # folders, and names below kept/ that need not be read again
        self._warned: set[str] = set()
        self._beat: heartbeat.Heartbeat | None = None
        self._last_activity: float | None = None
        self.is_finished = False

    def poll(self) -> list[StoredCheckpoint]:
        """The commits that are new, oldest first. If retention has deleted one, its kept copy is given."""
        remote = self._run.remote
        live = [*self._run.newest_first(skip=self._seen)][::-1]
        kept_names = [name for name in remote.children(names.KEPT) if f"{names.KEPT}/{name}" not in self._seen]
        kept = catalog.inspect_all(remote, catalog.folders_below(remote, names.KEPT, kept_names), ())
        copies = [found for found in kept if found.usable]
        self._seen.update(self._run.set_aside() if copies else ())
        new = {found.folder: found for found in [*copies, *live] if found.usable and found.folder not in self._seen}
        for found in live:
            if found.status == "damaged" and found.name not in self._warned:
                self._warned.add(found.name)
                logger.warning(f"Passing over {found.label}, which is damaged: {found.problem}")
        self._seen.update(new, (f"{names.KEPT}/{found.kept}" for found in copies))
        in_order = [found for found in live if found.usable]
        if any(found.kept for found in new.values()):
            in_order = sorted(new.values(), key=lambda found: names.order(found.name))
        self.is_finished = in_order[-1].contents.finished if in_order else self.is_finished
        return in_order

    def silence(self, beat: heartbeat.Heartbeat | None, has_new_commits: bool) -> float:
        """Seconds since the last heartbeat or commit. Only the first poll depends on the job's clock."""
        now = time.monotonic()
        if self._last_activity is None:
            self._last_activity = now - (max(0.0, beat.age) if beat and not beat.is_fresh else 0.0)
        elif has_new_commits or beat != self._beat:
            self._last_activity = now
        self._beat = beat
        return now - self._last_activity
