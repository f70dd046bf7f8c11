"""Snapshots: staged saves that only the nodes keep. None of their faults stops training."""

import resource
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

from ..cluster.disks import redacting
from ..cluster.disks.disk import Disk
from ..cluster.disks.snapshot_write import choose_files, write_in_memory
from ..cluster.group import Group
from ..cluster.held import memory_files
from ..cluster.held.holders import Label
from ..cluster.held.memory_files import MemoryFolder
from ..cluster.run import Run
from ..core import pairing
from ..core.errors import BridgeError
from ..core.interval import Interval
from ..core.log import logger
from ..core.manifest import MIB, FileEntry, Manifest
from ..core.units import human_size
from ..state import memory
from ..state.random_state import RandomState
from ..state.staging.stager import Staged
from ..store.backends.backend import join
from ..store.transfer.upload import hashed
from ..upstream.patching import patched
from .node_tier import NodeTier
from .parts import Save, with_state
from .resume_check import Record
from .staging import Staging

_STUCK = 60.0  # seconds
_FAILURES = 3  # in a row, after which no more are tried
# Of a node's files that cannot be staged. The disk has room for one save, which is a checkpoint's.
_ON_DISK = 256 * MIB


class Captured(NamedTuple):
    """What the pause of a save leaves for the background."""

    draft: Manifest
    staged: Staged
    check_weights: Callable[[Group], dict[str, Any]]
    require_files: Callable[[Manifest, Collection[str]], Manifest]


@dataclass
class _Running:
    name: str
    label: Label
    written: Path  # the files that were not staged
    own: MemoryFolder
    paused: float
    began: float = field(default_factory=time.monotonic)
    is_written: threading.Event = field(default_factory=threading.Event)
    is_cancelled: bool = False
    holders: list[str] = field(default_factory=list)  # once it is whole: the agents that hold this rank's files
    done: "futures.Future[None]" = field(init=False)


class Snapshots:
    """All ranks call each method, from the training thread."""

    def __init__(
        self, run: Run, group: Group, disk: Disk, staging: Staging, nodes: NodeTier, every: float | None
    ) -> None:
        """With no `every`, the interval tunes itself."""
        self._run, self._group, self._disk, self._staging, self._nodes = run, group, disk, staging, nodes
        self._background = run.group(poll_interval=0.02)
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="ray-ckpt-snapshot")
        self.interval = Interval(every)
        self.is_on = self.has_one = False
        self._running: _Running | None = None
        self._problems: list[str] = []  # of the latest ones, since one was whole
        self._size = self._sent = 0  # of the latest: this rank's bytes, and on rank 0 those that passed between nodes
        self._took = 0.0  # on rank 0: seconds for the latest, before which no other begins
        self._has_told = False
        self._forbidden: str | None = None

    @property
    def _is_running(self) -> bool:
        return bool(self._running and not self._running.done.done())

    def is_due(self) -> bool:
        """As this rank sees it."""
        is_free = self._nodes.is_written.is_set() and not self._is_running
        return self.is_on and is_free and self.interval.is_due(time.monotonic())

    def step_ended(self, *, is_uploading: bool) -> None:
        self.interval.step_ended(time.monotonic(), is_running=self._is_running, is_uploading=is_uploading)
        if self.interval.is_settled and self.is_on and not (self._has_told or self._group.rank):
            self._has_told, every = True, max(self.interval.seconds, self._took)
            logger.info(
                f"Taking a snapshot every {every:.{0 if every >= 10 else 1}f} s, for which "
                f"{human_size(self._sent * 3600 / every)} an hour pass between nodes. "
                "snapshot_every=None turns them off."
            )

    def drain(self, nodes: list[str]) -> None:
        self._nodes.drain(nodes)

    @property
    def has_a_refuge(self) -> bool:
        """On rank 0: whether a node that is not draining can take the others' files."""
        return any(each[1:] for each in self._nodes.holding.holders_by_node().values())

    def forbid(self, reason: str) -> None:
        """Any rank may call it alone. On rank 0, those that were taken go at once."""
        if not self._forbidden:
            self._forbidden = reason
            self.cancel()
            if self._running and self._group.rank == 0:
                self._nodes.holding.drop_up_to(self._running.label, keep=[self._nodes.pending])

    def turn_off(self, reason: str) -> None:
        if self.is_on:
            self.is_on = False
            self.cancel()
            self._nodes.release()
            if self._group.rank == 0:
                logger.info(f"Going on with checkpoints alone, and no snapshots: {reason.rstrip('.')}.")

    def take(self, step: int, obstacle: str | None, capture: Callable[[Save, str], Captured]) -> bool:
        """`capture` writes the save under that name. Says whether one is on its way."""
        began, group, site = time.monotonic(), self._group, self._nodes.holding.site
        self.cancel()
        self._nodes.is_written.wait()
        obstacle = obstacle or self._forbidden or (self._problems[-1] if len(self._problems) >= _FAILURES else None)
        need = self._staging.need_for_a_snapshot()
        size, more = max(self._size, need.copied + need.taken_over), self._staging.lacks(need) + _peak_above_now()
        question = [obstacle, site.node_id, site.zone, size, more, memory.room(memory_files.MARGIN)]
        if reason := group.agree(f"take a snapshot of step {step}", question, self._why_not):
            self.turn_off(reason)
            return False

        label, random = self._nodes.next_label(), RandomState.capture()
        name, problem = f"snapshot_a{label.attempt:06d}_{label.stage}_{label.number:06d}_step{step:08d}", None
        home = self._disk.snapshots / name
        try:
            with group.trial(name):
                (folder := home / self._disk.folder(step).name).mkdir(parents=True, exist_ok=True)
                self._staging.begin_a_snapshot()
                captured = capture(Save(step, folder, self._staging), name)
                if self._disk.leads and (on_disk := _new_bytes(folder)) > _ON_DISK:
                    raise BridgeError(f"{human_size(on_disk)} of its files cannot be staged in memory")
        except Exception as error:
            problem = str(error) if isinstance(error, BridgeError) else f"{type(error).__name__}: {error}"
        random.restore()
        # A rank that does not come waits in a collective that this one has left, and only a restart helps.
        with patched(group, timeout=min(group.timeout, _STUCK) if problem else group.timeout):
            problem = group.agree(f"end the snapshot of step {step}", problem, lambda all: max(all, key=bool))
        if problem:
            self._staging.take()
            shutil.rmtree(home, ignore_errors=True)
            self.turn_off(f"one could not be taken. {problem}")
            return False

        own = MemoryFolder(home / f"rank-{group.rank}")
        running = self._running = _Running(name, label, folder, own, time.monotonic() - began)
        running.done = self._thread.submit(self._keep, running, [captured])
        self.interval.began(began, running.paused)
        return True

    def _why_not(self, ranks: list[Any]) -> str | None:
        """Each node needs room for its own files and its partner's, while it still holds the generation before."""
        if obstacle := next(filter(None, (each[0] for each in ranks)), None):
            return obstacle
        held, needed = Counter[str](), Counter[str]()
        partners = pairing.pair({node: zone for _, node, zone, *_ in ranks}, self._nodes.holding.draining)
        for _, node, _, size, more, _ in ranks:
            needed[node] += more
            held.update({node: size, **({partners[node]: size} if node in partners else {})})
        for _, node, _, _, _, room in ranks:
            if (total := needed[node] + held[node] * (1 if self.has_one else 2)) > room:
                return f"they need {human_size(total)} more memory on a node that can spare {human_size(room)}"
        return None

    def cancel(self) -> None:
        """Any rank may call it alone. The staged copy is free when it returns."""
        if (running := self._running) and not running.done.done() and not running.is_cancelled:
            running.is_cancelled = True
            self._background.fail(BridgeError("The snapshot was given up."), trial=running.name)
            running.own.stop()
            running.is_written.wait()

    def give_way(self) -> None:
        self.interval.disturb()
        self.cancel()

    def close(self) -> None:
        self.cancel()
        self._thread.shutdown(wait=False)

    def recorder(self) -> Record:
        """It adds a small file to the latest snapshot, once that is whole."""
        running, holding = self._running, self._nodes.holding
        assert running

        def put(file: str, content: Callable[[], bytes | None]) -> None:
            if running.holders and (data := content()):
                holding.put(running.holders, running.name, file, data)

        def record(file: str, content: Callable[[], bytes | None]) -> None:
            with suppress(RuntimeError):  # training has ended
                self._thread.submit(put, file, content)

        return record

    # In the background.

    def _keep(self, running: _Running, captured: list[Captured]) -> None:
        """It empties `captured`, so that nothing else refers to the staged copy."""
        group = self._background
        try:
            with group.trial(running.name):
                self._hand_over(group, running, captured)
            self._problems, self.has_one = [], True
        except Exception as error:
            if group.rank == 0:
                self._nodes.holding.drop(running.name)
            if not (running.is_cancelled or "given up" in str(error)):
                self._problems.append(f"{_FAILURES} in a row have failed. {error}")
                if group.rank == 0:
                    logger.info(f"{running.name} was not kept: {error}")
        finally:
            captured.clear()
            running.own.close(is_held=False)
            running.is_written.set()
            if self._disk.leads:
                shutil.rmtree(running.written.parent, ignore_errors=True)

    def _hand_over(self, group: Group, running: _Running, captured: list[Captured]) -> None:
        name, own, holding = running.name, running.own, self._nodes.holding
        draft, paths = self._write(group, running, captured.pop())
        running.is_written.set()
        with redacting.copies(own.path, paths, group.keep_alive) as (scratch, cleaned):
            files = {path: (scratch if path in cleaned else own.path) / path for path in paths}
            entries = [hashed(file, path, group.rank, group.keep_alive) for path, file in files.items()]
            node = holding.hand_over(
                name, running.label, join(name, draft.folder), [*zip(entries, files.values(), strict=True)]
            )
        own.close(is_held=True)
        self._size = sum(entry.size for entry in entries)

        def publish(answers: list[Any]) -> list[Any]:
            files = sorted((FileEntry(**entry) for each, _ in answers for entry in each), key=lambda entry: entry.path)
            now = datetime.now(timezone.utc).isoformat(timespec="seconds")
            manifest = replace(draft, files=files, time=now, attempt=running.label.attempt)
            holding.publish(name, manifest, [node for _, node in answers], is_checkpoint=False)
            if pending := self._nodes.pending:  # without which this snapshot does not count
                try:
                    holding.spread(pending, 2, group.keep_alive)
                except BridgeError:
                    if self._nodes.pending:
                        raise
            self._sent = holding.spread(name, 2, group.keep_alive)
            holding.drop_up_to(running.label, keep=[name, pending])
            paused, stored = running.paused, time.monotonic() - running.began
            self._took = paused + stored
            logger.debug(f"Snapshot of step {draft.step}: paused {paused:.3f} s, kept in {stored:.3f} s")
            self._run.events.emit("snapshot", step=draft.step, paused=paused, stored=stored, size=manifest.size)
            holders = holding.holders_by_node()
            return [holders[node[0]] for _, node in answers]

        running.holders = group.scatter("keep a snapshot", [[vars(entry) for entry in entries], node], publish)

    def _write(self, group: Group, running: _Running, captured: Captured) -> tuple[Manifest, list[str]]:
        """Rank 0 gets the manifest without its files, and each rank the paths that it keeps."""
        draft, staged = with_state(captured.draft, captured.check_weights(group)), captured.staged
        places = write_in_memory(staged, running.written, running.own)

        def require(paths: Collection[str]) -> None:
            nonlocal draft
            draft = redacting.of_manifest(captured.require_files(draft, paths))

        paths = choose_files(group, self._disk, staged, places, running.written, running.own.path, require)
        return draft, paths


def _peak_above_now() -> int:
    """Memory that this process has needed before, and may need again."""
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return max(0, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - resident)


def _new_bytes(folder: Path) -> int:
    """Hard links take no room."""
    return sum(each.st_size for each in map(Path.lstat, folder.rglob("*")) if each.st_nlink == 1)
