"""What `prepare_run` has Ray's controller do: write the run's heartbeat, and ask for a save before a resize."""

from collections.abc import Callable
from contextlib import suppress

from ...core.errors import BridgeError
from ...store.records import claims
from ...store.records.heartbeat import HeartbeatWriter
from ...store.transfer.remote import Remote
from ..hosts.ray_api import Workers
from . import resizing


class ControllerHooks:
    def __init__(self, open_run: Callable[[], Remote], timeout: float) -> None:
        self._open_run, self._timeout = open_run, timeout
        self._heartbeat: HeartbeatWriter | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return ControllerHooks, (self._open_run, self._timeout)

    def began(self, run_id: str) -> None:
        self._run, self._run_id = self._open_run(), run_id
        self._heartbeat = HeartbeatWriter(self._run)

    def before_a_resize(self, workers: Workers) -> None:
        resizing.wait_for_a_save(workers, self._timeout)

    def ended(self) -> None:
        if not self._heartbeat:
            return
        with suppress(BridgeError):
            drivers = [claim.run_id for claim in claims.listed(self._run)]
            if self._run_id not in drivers or drivers[-1] == self._run_id:  # or else a newer job has the run
                self._heartbeat.set("ended")
        self._heartbeat.stop()
