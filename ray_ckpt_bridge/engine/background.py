"""The one save in flight: stored by a thread of its own, and reported at a step that all ranks agree on."""

import time
import traceback
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field

from ..cluster import ending
from ..cluster.disks.disk import Disk
from ..cluster.disks.ledger import marks_of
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
class _Flight:
    name: str
    paused: float  # seconds, up to the start of the upload
    began: float = field(default_factory=time.monotonic)
    ended: float = 0.0
    stored: "futures.Future[Manifest | None]" = field(init=False)


class Background:
    """All ranks call each method, from the training thread, unless it says otherwise."""

    def __init__(self, run: Run, group: Group, disk: Disk) -> None:
        self._run, self._group, self._disk = run, group, disk
        self.group = run.group(nap=0.02)  # the thread's own conversation
        self._uri = run.store(None).remote.uri
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="ray-ckpt-save")
        self._flight: _Flight | None = None
        self._tidied: futures.Future[None] | None = None
        self._stored: futures.Future[Manifest | None]
        self.duration: float | None = None  # of the last save, from its first write to its commit

    @property
    def pending(self) -> bool:
        return self._flight is not None

    @property
    def landed(self) -> bool:
        """Whether this rank has seen the pending save end, either way. If so, all are about to."""
        return self._flight is not None and self._flight.stored.done()

    def make_way(self) -> None:
        """Wait until the disk is free for the next save to be written."""
        self.finish()
        if self._tidied:
            futures.wait([self._tidied])
        with self._group.together():
            self._disk.check_owner()

    def start(
        self, name: str, *, upload: Callable[[], Manifest | None], then: Callable[[], None], paused_since: float
    ) -> None:
        """`upload` gives the manifest on rank 0. `then` runs after a commit, and does not hold up its report."""
        flight = self._flight = _Flight(name, time.monotonic() - paused_since)

        def fly() -> Manifest | None:
            try:
                return upload()
            finally:
                flight.ended = time.monotonic()

        self._stored = flight.stored = self._thread.submit(fly)
        self._tidied = self._thread.submit(lambda: self._disk.unpin() if flight.stored.exception() else then())
        self._tidied.add_done_callback(_log_a_failure)
        ending.unreported.append(self)

    def after_the_commit(self, work: Callable[[], None]) -> None:
        """Any rank may call it. The thread does the work if the latest save is committed, before it begins the next."""
        stored = self._stored
        self._thread.submit(lambda: None if stored.exception() else work()).add_done_callback(_log_a_failure)

    def wait(self) -> None:
        """Until the pending save has ended, either way. Any rank may call it."""
        if flight := self._flight:
            futures.wait([flight.stored])

    def finish(self) -> None:
        """Wait for the pending save and tell Ray of it, or raise what kept it from being committed."""
        flight = self._flight
        if flight is None:
            return
        waiting = time.monotonic()
        if not futures.wait([flight.stored], timeout=30).done and self._group.rank == 0:
            logger.warning(f"Training waits for the upload of {self._uri(flight.name)}.")
        self.wait()
        self._take_flight()
        try:
            flight.stored.result()
        except BridgeError:
            self._run.check_claim()  # a newer job collects our uploads, and that is then the real cause
            self._disk.check_owner()
            raise

        def confirm() -> None:
            if time.monotonic() - flight.ended > _FRESH:
                self._run.check_claim()

        self._group.decide(f"report {flight.name}", confirm)
        self._report(flight)
        self._record(flight, time.monotonic() - waiting)

    def abandon(self, error: BaseException) -> None:
        """For a rank that is about to raise or exit. No other rank need call it.

        A clean exit waits for the pending save, and raises its error. Anything else waits while the save moves.
        """
        flight = self._take_flight()
        self._thread.shutdown(wait=False)
        if flight is None:
            return
        is_clean = isinstance(error, SystemExit) and not error.code
        try:
            if is_clean:
                flight.stored.result()
            elif not flight.stored.done():
                self._wait_while_it_moves(flight, error)
        finally:
            if not flight.stored.done():
                self.group.fail(error)
                logger.warning(f"{self._uri(flight.name)} was not committed: its upload was given up.")
            elif failure := flight.stored.exception():
                logger.warning(f"{self._uri(flight.name)} was not committed: {failure}")
            else:
                self._record(flight, 0)
                if self._run.host.reports_alone:
                    self._report(flight)

    def _wait_while_it_moves(self, flight: _Flight, error: BaseException) -> None:
        if isinstance(error, Exception):
            logger.error(
                f"{type(error).__name__}: {error} [{self.group.origin}]. It is raised once the pending save has "
                f"ended.\n{''.join(traceback.format_exception(error))}"
            )
        else:
            logger.info(f"Finishing {self._uri(flight.name)} before the exit. Ctrl-C gives it up.")
        with suppress(CoordinationError):
            seen = None
            while seen != (seen := (self.group.headway(), marks_of(self._disk.scratch))):
                if futures.wait([flight.stored], timeout=min(_STALLED, self._run.timeout)).done:
                    break

    def _take_flight(self) -> _Flight | None:
        flight, self._flight = self._flight, None
        if flight:
            ending.unreported.remove(self)
        return flight

    def _report(self, flight: _Flight) -> None:
        manifest = flight.stored.result()  # only rank 0 has it, and Ray keeps only rank 0's metrics
        self._run.report(flight.name, scores.for_ray(manifest) if manifest else {})

    def close(self) -> None:
        self.finish()
        self._thread.shutdown()

    def _record(self, flight: _Flight, waited: float) -> None:
        paused, uploading = flight.paused + waited, flight.ended - flight.began
        self.duration = flight.paused + uploading
        if manifest := flight.stored.result():
            logger.info(
                f"Saved step {manifest.step}: {human_size(manifest.size)}, paused {paused:.2f} s, "
                f"uploaded in {uploading:.2f} s, {self._uri(flight.name)}"
            )
            metrics = self._run.metrics
            metrics.pause.observe(paused)
            metrics.upload.observe(uploading)
            metrics.bytes.inc(manifest.size)
            metrics.last_commit.set(manifest.created.timestamp())


def _log_a_failure(done: "futures.Future[None]") -> None:
    """Of the work after a commit, on which no checkpoint depends."""
    if error := done.exception():
        logger.error(f"Work after a save failed in the background. {type(error).__name__}: {error}", exc_info=error)
