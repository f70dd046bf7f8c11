"""One save at a time: pinned by the training thread, shipped by another, reported at a step that all agree on."""

import time
from collections.abc import Collection
from concurrent import futures
from dataclasses import dataclass, field

from ..core import scores
from ..core.errors import BridgeError
from ..core.log import logger
from ..core.manifest import Manifest
from ..core.units import human_size, some
from .disk import Disk, Signature
from .group import Group
from .run import Run
from .shipping import Describe, ship

_FRESH = 2.0  # seconds for which the claim check of a commit also covers its report


@dataclass
class _Flight:
    name: str
    paused: float  # seconds, up to the start of the upload
    began: float = field(default_factory=time.monotonic)
    ended: float = 0.0
    shipped: "futures.Future[Manifest | None]" = field(init=False)


class Saver:
    """All ranks call each method, from the training thread, unless it says otherwise."""

    def __init__(self, run: Run, group: Group, disk: Disk) -> None:
        self._run, self._group, self._disk = run, group, disk
        self._background = run.group(nap=0.02)
        self._store = run.store(self._background)
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="ray-ckpt-save")
        self._flight: _Flight | None = None
        self._tidied: futures.Future[None] | None = None
        self.duration: float | None = None  # of the last save, from its first write to its commit

    @property
    def pending(self) -> bool:
        return self._flight is not None

    @property
    def landed(self) -> bool:
        """Whether this rank has seen the pending save end, either way. If so, all are about to."""
        return self._flight is not None and self._flight.shipped.done()

    def make_way(self) -> None:
        """Wait until the disk is free for the next save to be written."""
        self.finish()
        if self._tidied:
            self._tidied.result()
        with self._run.stopping_if_superseded(), self._group.together():
            self._disk.check_owner()

    def start(
        self, name: str, step: int, describe: Describe, since: float, limit: int | None, keep: Collection[int]
    ) -> None:
        """Begin to store a step that every rank has finished writing. Training has stood still `since` then."""
        disk = self._disk
        listing: dict[str, Signature] = {}
        if disk.leads:
            with self._group.together(), self._background.together():
                disk.adopt(step)
                listing, leftovers = disk.pin(step)
            if leftovers:
                logger.warning(f"Left out of step {step}, as they were there before training: {some(leftovers)}.")
        flight = self._flight = _Flight(name, time.monotonic() - since)

        def fly() -> Manifest | None:
            remote = self._store.remote
            if not self._run.worker.reports_late and self._group.rank == 0:
                with self._background.together():
                    remote.delete_folder(name)  # Train V1 hands out an unreported name again
            try:
                return ship(self._background, remote, self._run.claim, name, disk.pins, listing, disk.leaders, describe)
            finally:
                flight.ended = time.monotonic()

        flight.shipped = self._thread.submit(fly)
        self._tidied = self._thread.submit(lambda: disk.prune(None if flight.shipped.exception() else limit, keep))

    def finish(self) -> None:
        """Wait for the pending save and tell Ray of it, or raise what kept it from being committed."""
        flight = self._flight
        if flight is None:
            return
        waiting = time.monotonic()
        if not futures.wait([flight.shipped], timeout=30).done and self._group.rank == 0:
            logger.warning(f"Training waits for the upload of {self._store.remote.uri(flight.name)}.")
        futures.wait([flight.shipped])
        self._flight = None
        with self._run.stopping_if_superseded():
            try:
                manifest = flight.shipped.result()
            except BridgeError:
                self._run.check_claim()  # a newer job collects our uploads, and that is then the real cause
                self._disk.check_owner()
                raise

            def confirm(_: object) -> None:
                if time.monotonic() - flight.ended > _FRESH:
                    self._run.check_claim()

            self._group.agree(f"report {flight.name}", None, confirm)
        # Ray keeps rank 0's metrics only.
        self._run.report(flight.name, scores.for_ray(manifest) if manifest else {})
        self._record(flight, time.monotonic() - waiting)

    def abandon(self, error: BaseException, patience: float) -> None:
        """For a rank that is about to raise: give the pending save time to commit. No other rank need call it."""
        flight, self._flight = self._flight, None
        if flight and not futures.wait([flight.shipped], timeout=patience).done:
            self._background.fail(error)
        elif flight and not flight.shipped.exception():
            self._record(flight, 0)
        self._thread.shutdown(wait=False)

    def close(self) -> None:
        self.finish()
        self._thread.shutdown()

    def _record(self, flight: _Flight, waited: float) -> None:
        paused, uploading = flight.paused + waited, flight.ended - flight.began
        self.duration = flight.paused + uploading
        if manifest := flight.shipped.result():
            logger.info(
                f"Saved step {manifest.step}: {human_size(manifest.size)}, paused {paused:.2f} s, "
                f"uploaded in {uploading:.2f} s, {self._store.remote.uri(flight.name)}"
            )
            metrics = self._run.metrics
            metrics.pause.observe(paused)
            metrics.upload.observe(uploading)
            metrics.bytes.inc(manifest.size)
            metrics.last_commit.set(manifest.created.timestamp())
