"""One start of the workers on one run: its store, its claim, and what Ray has been told."""

import logging
import random
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from typing import Any

from ..core import names
from ..core.errors import BridgeError, ConfigurationError, StorageError
from ..core.log import logger
from ..core.manifest import Manifest
from ..core.names import Claim, SaveName
from ..core.units import human_size
from ..store import probe
from ..store.backends import location
from ..store.checkpoints import CheckpointStore
from ..store.installed import installed_versions
from ..store.records import claims, rollbacks
from ..store.records.heartbeat import HeartbeatWriter
from ..store.transfer.remote import Remote
from ..store.transfer.retry import DEFAULT_TIMEOUT, QUICK_TIMEOUT, Retrier, socket_timeout_for
from ..upstream import tcpstore_api
from . import ending
from .agent.client import Agent
from .events import Events
from .group import Group
from .hosts import ray_api
from .hosts.host import Host

_current: "Run | None" = None
_hosted: "list[Run]" = []
passed_over: set[str] = set()  # the URIs of the checkpoints that this process has found unusable


def current_run() -> "Run | None":
    """None outside Ray Train and `hosted_by`."""
    global _current
    ending.watch()
    if _hosted:
        return _hosted[-1]
    host = ray_api.current_host()
    if host is None:
        return None
    if _current is None or _current.host.handle is not host.handle:
        with keeping_random_state():
            _current = Run(host, Agent(host.site()))
    return _current


@contextmanager
def hosted_by(host: Host) -> Iterator["Run"]:
    """Within it, every adapter, `restore` and `export` work on this host's run. Each block is one attempt."""
    host.announces_its_end = True
    _hosted.append(run := Run(host))
    try:
        yield run
    except BaseException as error:
        run.events.history.end(error)
        raise
    else:
        run.events.history.end(None)
    finally:
        _hosted.pop()


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """For calls into libraries that may draw from the generator that training uses."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


class Run:
    claim: Claim

    def __init__(self, host: Host, agent: Agent | None = None) -> None:
        self.host, self.agent = host, agent or Agent(None)
        self.events, self.began = Events(host), time.time()
        self.timeout = DEFAULT_TIMEOUT
        self.stage = 0  # how many train() calls have ended in this start of the function
        self.is_in_use = False  # by a stage that has not ended
        self.step = 0
        self.progress = 0  # grows with each step and each save, alike on all ranks
        self.meant_for: int | None = None  # the replicas that the job's arguments are for, once it has been resized
        self.reported: str | None = None
        self._requests: dict[str, tuple[str, int]] = {}
        self._groups, self._saves = count(), count(1)
        self._translate: bool | None = None
        self._heartbeat: HeartbeatWriter | None = None
        self._backend = location.opener(host.filesystem, host.path)
        # Ray prints every library's INFO lines, and this one would come from each rank, several times.
        credentials_log = logging.getLogger("botocore.credentials")
        credentials_log.setLevel(credentials_log.level or logging.WARNING)

    def job(self, layout: str, **facts: Any) -> Manifest:
        """What all saves of a resumable job have in common. `facts` are further fields."""
        key, mode = self.host.retention.key, self.host.retention.mode
        ranking, versions = {"key": key, "mode": mode} if key else {}, installed_versions() | facts.pop("versions", {})
        return Manifest(
            0, world_size=self.host.size, layout=layout, resumable=True, ranking=ranking, versions=versions, **facts
        )

    @property
    def uri(self) -> str:
        return self.store(None).uri

    def begin_stage(self, timeout: float) -> Group:
        """All ranks call it. The stage's engine and its adapter share the group, so that an error ends all waits."""
        if self.is_in_use:
            raise ConfigurationError(
                "A Checkpointer or a Trainer is still open, and a run has room for one at a time. Close the first, as "
                "leaving its `with` block does; or name all objects in one `state`."
            )
        ending.wait_for_saves()  # of a Checkpointer that was dropped, which may have had the same folder
        self.timeout = timeout
        with keeping_random_state():
            return self.group()

    def end_stage(self) -> None:
        self.stage, self.is_in_use = self.stage + 1, False
        self.events.history.stage_ends()
        self.write_heartbeat("idle" if self.host.goes_on else "ended")

    def group(self, *, name: str | None = None, poll_interval: float = 0.002) -> Group:
        """A new group. Unless it has a name, all ranks must create theirs in the same order."""
        host = self.host
        name = host.channel + (name or str(next(self._groups)))
        return Group(
            tcpstore_api.connect(host.size), name, host.rank, host.size, self.timeout, host.node, poll_interval
        )

    def join(self, group: Group) -> None:
        """Before any use of the store. All ranks call it, from the training thread."""
        if self._translate is None:
            self._join_for_the_first_time(group)
        self.agent.copy_environment()
        if connection := getattr(self.store(None).remote.backend, "connection", None):
            with suppress(Exception):  # its first request names the fault
                connection.client()  # which reads the environment too

    def _join_for_the_first_time(self, group: Group) -> None:
        """Probe the store and claim the run."""
        translate, claim = group.decide("claim the run", lambda: self._take(group))
        with group.together():
            remote = self._remote(QUICK_TIMEOUT, translate, group)
            if remote.read(f"{names.ATTEMPTS}/{Claim(*claim)}", 1) is None:
                raise ConfigurationError(
                    f"This node does not see what rank 0 wrote to {remote.uri()}. Set RunConfig(storage_path=) to "
                    "an s3:// URI, or to a folder that every node shares."
                )
        nodes: list[list[str]] = []  # only rank 0 learns them
        group.agree("reach the store", [self.host.node, self.host.node_id], nodes.extend)
        self._translate, self.claim = translate, Claim(*claim)
        self.events.history.begin(remote, self.claim, nodes)
        ending.recorder = self.events.history

    def _take(self, group: Group) -> tuple[bool, Claim]:
        group.keep_alive()
        translate = probe.check_filesystem(self.host.filesystem, self.host.path)
        remote = self._remote(self.timeout, translate, group)
        claim = claims.take(remote, self.host.run_id)
        if claim.attempt > 1:
            # A rollback that was interrupted may have left them on Ray's list, where retention would delete them.
            aside, store = rollbacks.set_aside(remote), CheckpointStore.over(remote)
            if aside and (listed := [name for name in self.host.listed(store) if name in aside]):
                self.host.forget(listed)
            try:
                garbage = store.collect_garbage(quick=True)
            except BridgeError as error:
                logger.warning(f"Could not collect abandoned uploads; `ray-ckpt gc` does it later. {error}")
            else:
                if garbage:
                    logger.info(f"Removed {human_size(sum(garbage.folders.values()))} of abandoned uploads.")
        return translate, claim

    def store(self, group: Group | None) -> CheckpointStore:
        """The run's store. While it retries, the others in `group` keep waiting."""
        return CheckpointStore.over(self._remote(self.timeout, self._translate is not False, group))

    def _remote(self, timeout: float, translate: bool, group: Group | None) -> Remote:
        def on_retry() -> None:
            self.events.emit("retry")
            if group:
                group.keep_alive()

        return Remote(self._backend(socket_timeout_for(timeout), translate), Retrier(timeout, on_retry))

    def write_heartbeat(self, state: str | None) -> None:
        """Rank 0 tells the store how the job stands, from now on. None stops the heartbeat."""
        if state is None and self._heartbeat:
            self._heartbeat.stop()
            self._heartbeat = None
        elif state and self._heartbeat:
            self._heartbeat.set(state)
        elif state and self.host.rank == 0:
            self._heartbeat = HeartbeatWriter(self._remote(QUICK_TIMEOUT, self._translate is not False, None))

    def next_name(self, step: int) -> str:
        return str(SaveName(self.claim, next(self._saves), step))

    def name_a_request(self, key: str) -> str:
        """The same on all ranks for their n-th such request since the last step, save or report."""
        now = f"{self.progress}-{self.host.reports()}"
        then, count = self._requests.get(key, (now, 0))
        self._requests[key] = now, (count := count + 1 if then == now else 1)
        return f"{key}/{now}/{count}"

    def report(self, name: str, metrics: dict[str, Any]) -> None:
        with keeping_random_state():
            self.host.report(name, metrics)
        self.reported = name

    def forget(self, names: Collection[str]) -> None:
        """On rank 0: take them off Ray's list, once there is an intact checkpoint to take their place."""
        if names:
            self.check_claim()
            self.host.forget(list(names))

    def check_claim(self) -> None:
        """Raise if the run was taken over. A store that does not answer at once is no reason to stop."""
        backend = self._backend(socket_timeout_for(QUICK_TIMEOUT), self._translate is not False)
        with suppress(StorageError):
            claims.check(Remote(backend, Retrier(0)), self.claim)


@cache
def warn_outside_ray() -> None:
    logger.warning("This is not a Ray Train worker, so checkpoints stay in output_dir and nothing is resumed for you.")
