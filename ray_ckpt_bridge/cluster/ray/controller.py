"""What `prepare_run` has Ray's controller do: write the heartbeat and history, and ask for a save before a resize."""

from collections.abc import Callable
from contextlib import suppress

from ...core.errors import BridgeError
from ...store.records import claims
from ...store.records.heartbeat import HeartbeatWriter
from ...store.records.journal import Journal
from ...store.transfer.remote import Remote
from ..hosts.ray_api import Workers, lost_nodes
from ..recorder import described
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
        self._journal = Journal(self._run, f"job-{run_id}")
        self._journal.add("job", state="began")
        self._journal.writes.soon()

    def before_a_resize(self, workers: Workers) -> None:
        resizing.wait_for_a_save(workers, self._timeout)

    def changed(self, state: str, outcome: str | None, errors: list[BaseException]) -> None:
        """Only the controller hears of a worker's death, and of an error from before the workers claimed the run."""
        if not self._heartbeat:
            return
        error = min(map(described, errors[:64]), key=lambda each: bool(each["echo"]), default={})
        lost = lost_nodes() if outcome or errors else None
        self._journal.add("job", state=state, outcome=outcome, node_ids=lost or None, **error)
        if state in ("restarting", "resizing"):
            self._journal.writes.soon()
            return
        self._journal.writes.stop()
        with suppress(BridgeError):
            drivers = [claim.run_id for claim in claims.listed(self._run)]
            if self._run_id not in drivers or drivers[-1] == self._run_id:  # or else a newer job has the run
                self._heartbeat.set("ended")
        self._heartbeat.stop()
