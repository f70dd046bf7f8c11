"""The pending save: uploaded by a thread of its own, and reported at a step that all ranks agree on."""

import time
import traceback
from collections.abc import Callable
from concurrent import futures
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field

from ..cluster import ending
from ..cluster.disks.disk import Disk
from ..cluster.disks.written_files import stats_of
from ..cluster.group import Group
from ..cluster.run import Run
from ..core import scores
from ..core.errors import BridgeError, CoordinationError
from ..core.log import logger
from ..core.manifest import Manifest
from ..core.units import human_size

_FRESH = 2.0  # seconds for which the claim check of a commit also covers its report
_STALLED = 10.0  # seconds with no byte moved, after which a failed attempt gives up its pending save


@dataclass
class _Pending:
    name: str
    paused: float  # seconds, up to the start of the upload
    began: float = field(default_factory=time.monotonic)
    ended: float = 0.0
    stored: "futures.Future[Manifest | None]" = field(init=False)


class Background:
    """All ranks call each method, from the training thread, unless it says otherwise."""

    def __init__(self, run: Run, group: Group, disk: Disk) -> None:
        self._run, self._group, self._disk = run, group, disk
        self.group = run.group(poll_interval=0.02)  # the upload thread's own
        self._uri = run.store(None).remote.uri
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="ray-ckpt-save")
        self._pending: _Pending | None = None
        self._cleanup: futures.Future[None] | None = None
        self._stored: futures.Future[Manifest | None]
        self.duration: float | None = None  # of the last save, from its first write to its commit
        self.during_uploads: Callable[[], AbstractContextManager[None]] = nullcontext

    @property
    def pending(self) -> bool:
        return self._pending is not None

    @property
    def has_ended(self) -> bool:
        """Whether this rank has seen the pending save end, either way. If so, all are about to."""
        return self._pending is not None and self._pending.stored.done()

    def wait_for_disk(self) -> None:
        """Wait until the disk is free for the next save to be written."""
        self.finish()
        if self._cleanup:
            futures.wait([self._cleanup])
        with self._group.together():
            self._disk.check_owner()

    def start(
        self,
        name: str,
        upload: Callable[[Group], Manifest | None],
        *,
        then: Callable[[], None] = lambda: None,
        paused_since: float | None = None,
    ) -> None:
        """`upload` gives the manifest on rank 0. `then` runs after a commit, and does not hold up its report."""
        save = self._pending = _Pending(name, time.monotonic() - paused_since if paused_since else 0)
        self._run.agent.copy_environment()

        def timed_upload() -> Manifest | None:
            try:
                with self.during_uploads():
                    return upload(self.group)
            finally:
                save.ended = time.monotonic()

        self._stored = save.stored = self._thread.submit(timed_upload)
        self._cleanup = self._thread.submit(lambda: self._disk.clear_scratch() if save.stored.exception() else then())
        self._cleanup.add_done_callback(_log_a_failure)
        ending.unreported.append(self)

    def after_the_commit(self, work: Callable[[], None]) -> None:
        """Any rank may call it. The thread does the work if the latest save is committed, before it begins the next."""
        stored = self._stored
        self._thread.submit(lambda: None if stored.exception() else work()).add_done_callback(_log_a_failure)

    def wait(self) -> None:
        """Until the pending save has ended, either way. Any rank may call it."""
        if save := self._pending:
            futures.wait([save.stored])

    def finish(self) -> None:
        """Wait for the pending save and tell Ray of it, or raise what kept it from being committed."""
        save = self._pending
        if save is None:
            return
        waiting = time.monotonic()
        if not futures.wait([save.stored], timeout=30).done and self._group.rank == 0:
            logger.warning(f"Training waits for the upload of {self._uri(save.name)}.")
        self.wait()
        self._take_pending()
        try:
            save.stored.result()
        except BridgeError:
            self._run.check_claim()  # a newer job collects our uploads, and that is then the real cause
            self._disk.check_owner()
            raise

        def confirm() -> None:
            if time.monotonic() - save.ended > _FRESH:
                self._run.check_claim()

        self._group.decide(f"report {save.name}", confirm)
        self._report(save)
        self._record(save, time.monotonic() - waiting)

    def abandon(self, error: BaseException) -> None:
        """For a rank that is about to raise or exit. No other rank need call it.

        A clean exit waits for the pending save, and raises its error. Anything else waits while the save moves.
        """
        save = self._take_pending()
        self._thread.shutdown(wait=False)
        if save is None:
            return
        is_clean = isinstance(error, SystemExit) and not error.code
        try:
            if is_clean:
                save.stored.result()
            elif not save.stored.done():
                self._wait_while_it_moves(save, error)
        finally:
            if not save.stored.done():
                self.group.fail(error)
                logger.warning(f"{self._uri(save.name)} was not committed: its upload was given up.")
            elif failure := save.stored.exception():
                logger.warning(f"{self._uri(save.name)} was not committed: {failure}")
            else:
                self._record(save, 0)
                if self._run.host.reports_alone:
                    self._report(save)

    def _wait_while_it_moves(self, save: _Pending, error: BaseException) -> None:
        if isinstance(error, Exception):
            logger.error(
                f"{type(error).__name__}: {error} [{self.group.origin}]. It is raised once the pending save has "
                f"ended.\n{''.join(traceback.format_exception(error))}"
            )
        else:
            logger.info(f"Finishing {self._uri(save.name)} before the exit. Ctrl-C gives it up.")
        with suppress(CoordinationError):
            seen = None
            while seen != (seen := (self.group.transfer_count(), stats_of(self._disk.scratch))):
                if futures.wait([save.stored], timeout=min(_STALLED, self._run.timeout)).done:
                    break

    def _take_pending(self) -> _Pending | None:
        save, self._pending = self._pending, None
        if save:
            ending.unreported.remove(self)
        return save

    def _report(self, save: _Pending) -> None:
        manifest = save.stored.result()  # only rank 0 has it, and Ray keeps only rank 0's metrics
        self._run.report(save.name, scores.for_ray(manifest) if manifest else {})

    def close(self) -> None:
        self.finish()
        self._thread.shutdown()

    def _record(self, save: _Pending, waited: float) -> None:
        paused, uploading = save.paused + waited, save.ended - save.began
        self.duration = save.paused + uploading
        if manifest := save.stored.result():
            self._run.events.emit(
                "saved",
                f"Saved step {manifest.step}: {human_size(manifest.size)}, paused {paused:.2f} s, "
                f"uploaded in {uploading:.2f} s, {self._uri(save.name)}",
                step=manifest.step,
                checkpoint=save.name,
                paused=paused,
                uploading=uploading,
                size=manifest.size,
                committed=manifest.created,
            )


def _log_a_failure(done: "futures.Future[None]") -> None:
    """Of the work after a commit, on which no checkpoint depends."""
    if error := done.exception():
        logger.error(f"Work after a save failed in the background. {type(error).__name__}: {error}", exc_info=error)
