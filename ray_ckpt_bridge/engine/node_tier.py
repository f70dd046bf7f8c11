"""The cluster's nodes as a tier: they hold the newest snapshot, and each checkpoint until it is committed."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from ..cluster import ending
from ..cluster.disks import fetch
from ..cluster.disks.disk import Disk
from ..cluster.group import Group
from ..cluster.held import holders
from ..cluster.held.holders import Held, Label
from ..cluster.holding import Holding, Node
from ..cluster.run import Run
from ..core import names
from ..core.errors import BridgeError, DamagedCheckpointError, IncompleteCheckpointError, NotFiniteError
from ..core.log import logger
from ..core.manifest import FileEntry, Manifest
from ..store.catalog import StoredCheckpoint
from ..store.checkpoints import CheckpointStore
from ..store.transfer import blocks
from ..store.transfer.remote import Remote
from .parts import Start
from .resume_check import STEPS

FIRST_NAME = "first_name"  # in the state of a checkpoint that a later attempt has committed
_FAILURES = "failures "  # in the job's notes, before a save's name
_READ_EVERY = 0.5  # seconds


class Uncommitted(NamedTuple):
    """A checkpoint that an earlier attempt has left on the nodes."""

    nodes: Remote
    name: str
    new_name: str  # as the old one belongs to a claim that may no longer commit
    parent: str | None
    label: Label


class Recovered(NamedTuple):
    start: Start
    follows: str | None  # the commit before it, or its own
    uncommitted: Uncommitted | None


class NodeTier:
    """All ranks call each method."""

    def __init__(self, run: Run, group: Group, disk: Disk) -> None:
        self._run, self._group, self._disk = run, group, disk
        self.holding = Holding(run.agent, run.timeout)
        self._numbers = count(1)
        self._after: str | None = None
        self.pending: str | None = None  # the checkpoint that is held
        self.is_written = threading.Event()  # whether no checkpoint still needs the staged copy
        self.is_written.set()
        self._resumed: tuple[str, int] | None = None  # the save that this attempt started from, and its failures
        self._steps = 0
        self.recovered: Recovered | None = None

    def next_label(self, *, is_checkpoint: bool = False) -> Label:
        return Label(self._run.claim.attempt, self._run.stage, next(self._numbers), self._after, is_checkpoint)

    def release(self) -> None:
        """All that this stage and earlier ones have left, but for a checkpoint that is not yet committed."""
        label = self.next_label()
        if self._group.rank == 0:
            self.holding.drop_up_to(label, keep=[self.pending], stage=label.stage)

    # A checkpoint.

    def follow(self, name: str) -> None:
        """Later snapshots count only with this commit."""
        self._after = name

    def begin(self, name: str) -> "Hold":
        hold = Hold(self, name, self.next_label(is_checkpoint=True))
        self.follow(name)
        self.is_written.clear()
        return hold

    def committed(self, label: Label) -> None:
        self.pending = None
        if self._group.rank == 0:
            self.holding.drop_up_to(label)

    def drain(self, nodes: Sequence[str]) -> None:
        """On a notice. A checkpoint that is being uploaded leaves those nodes at once."""
        self.holding.draining = self.holding.draining.union(nodes)
        if self._group.rank == 0 and (name := self.pending):
            threading.Thread(target=self.evacuate, args=[name], name="ray-ckpt-evacuate", daemon=True).start()

    @contextmanager
    def reading_notices(self) -> Iterator[None]:
        """For an upload. Training reads none while it waits for one, as it does for the last."""
        ended = threading.Event()

        def read() -> None:
            while not ended.wait(_READ_EVERY):
                if (notice := self._run.host.notice()) and not self.holding.draining.issuperset(notice.nodes):
                    self.drain(notice.nodes)

        if self._group.rank == 0:
            threading.Thread(target=read, name="ray-ckpt-notices", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def evacuate(self, name: str, keep_alive: Callable[[], None] = lambda: None) -> None:
        """On rank 0."""
        began = time.monotonic()
        try:
            if self.holding.spread(name, 1, keep_alive):
                logger.info(f"{name} has reached nodes that are not draining, in {time.monotonic() - began:.1f} s.")
        except BridgeError as error:
            if self.pending == name:
                logger.warning(f"{name} could not be copied from the draining nodes, so it needs its upload: {error}")

    # The resume.

    def newest(
        self, admit: Callable[[StoredCheckpoint], None], download: Callable[[CheckpointStore, StoredCheckpoint], int]
    ) -> Recovered | None:
        """The newest whole save that counts, on every disk. With none, the store has the newest state."""
        run, group, began = self._run, self._group, time.monotonic()
        search = _Search(run, group, self.holding, admit)
        self._after, head, held = group.decide("ask the agents", search.begin)
        saves = {name: Held(Label(*label), keys) for name, (label, keys) in held.items()}
        if not saves:
            return None
        site = self.holding.site
        nodes = holders.open_held({name: each.holders for name, each in saves.items()}, site.secret(), site.host)
        store, search.nodes = CheckpointStore.over(nodes), nodes
        found = fetch.agree_on_first_intact(
            group, self._disk.leaders, store, search, lambda each: download(store, each)
        )
        if not found:
            self.release()
            return None

        label, saved, uncommitted = saves[found.name].label, found.contents, None
        first = found.name if label.is_checkpoint else label.after
        if first and first != self._after and (old := names.parse(first)):
            parent = group.decide("find the last commit", lambda: holders.whole_manifest(nodes, first).parent)
            uncommitted = Uncommitted(nodes, first, run.next_name(old.step), parent, saves[first].label)
            self._after = self.pending = first
            node = Hold(self, first, uncommitted.label).own_node()  # so that a notice can move it here
            group.agree("find the agents", node, lambda nodes: self.holding.use([*filter(None, nodes)]))
        saved = renamed(saved, uncommitted.new_name if uncommitted else head, with_parent=not label.is_checkpoint)
        name = uncommitted.new_name if uncommitted and label.is_checkpoint else found.name
        self._resumed, ending.has_a_fallback, run.step = (found.name, search.failures), True, saved.step

        now = self.next_label()

        def conclude(ranks: list[Any]) -> list[Any]:
            self.holding.drop_up_to(now, keep=[found.name, first], stage=run.stage)
            kind = "a checkpoint whose upload was cut short" if label.is_checkpoint else "a snapshot"
            seconds = time.monotonic() - began
            message = f"Resuming from step {saved.step}, {kind}, which came from the nodes in {seconds:.1f} s."
            run.events.emit("resumed", message, step=saved.step, checkpoint=name)
            notes = saved.state.get("ranks", [])
            return notes if len(notes) == group.size else [None] * group.size

        notes = group.scatter("resume", None, conclude)
        checkpoint = replace(found, name=name, manifest=saved)
        start = Start(self._disk.folder(saved.step), checkpoint, notes, held=nodes.below(found.name))
        self.recovered = Recovered(start, name if label.is_checkpoint else saved.parent, uncommitted)
        return self.recovered

    def step_ended(self) -> None:
        """A save that has been trained on from deserves one more try."""
        self._steps += 1
        if self._resumed and self._steps == STEPS:
            (name, failures), ending.has_a_fallback = self._resumed, False
            if self._group.rank == 0:
                self.holding.site.notes({_FAILURES + name: failures + 1})


class Hold:
    """Has the agents hold one checkpoint during its upload. No checkpoint fails because they cannot."""

    def __init__(self, tier: NodeTier, name: str, label: Label) -> None:
        self._tier, self._name, self._label = tier, name, label

    def hand_over(self, folder: str, files: Sequence[tuple[FileEntry, Path]], run: Remote | None) -> Node | None:
        try:
            return self._tier.holding.hand_over(self._name, self._label, folder, files, run)
        except (BridgeError, OSError):
            return None

    def own_node(self) -> Node | None:
        """Start this node's agent if need be, and ask its address, without giving it any file."""
        return self.hand_over("", [], None)

    def publish(self, manifest: Manifest, nodes: Sequence[Node | None], keep_alive: Callable[[], None]) -> None:
        """On rank 0."""
        tier = self._tier
        try:
            if all(nodes):
                tier.holding.publish(self._name, manifest, [*filter(None, nodes)], is_checkpoint=True)
                tier.pending = self._name
        except BridgeError:
            return
        if tier.pending and tier.holding.draining:
            tier.evacuate(self._name, keep_alive)

    def release(self) -> None:
        """It and all that is older."""
        self._tier.committed(self._label)

    def written(self) -> None:
        self._tier.is_written.set()

    @contextmanager
    def uploading(self) -> Iterator[None]:
        try:
            yield
        except IncompleteCheckpointError:
            self._tier.holding.drop(self._name)
            raise
        except NotFiniteError:  # its cause may lie in any snapshot
            self.release()
            raise
        finally:
            self.written()


class _Search:
    """On rank 0: the held saves that count, newest first."""

    nodes: Remote

    def __init__(self, run: Run, group: Group, holding: Holding, admit: Callable[[StoredCheckpoint], None]) -> None:
        self._run, self._group, self._holding, self._admit = run, group, holding, admit
        self.failures = 0  # of the latest candidate

    def begin(self) -> list[Any]:
        """The first name of the run's newest checkpoint, its name now if that is another, and the stage's saves."""
        saves, self._notes = self._holding.take_over()
        store = self._run.store(self._group)
        listed = store.newest_first(self._run.host.listed(store))
        head = next((each for each in listed if names.parse(each.name) and each.status != "incomplete"), None)
        first_name = head.manifest.state.get(FIRST_NAME) if head and head.manifest else None
        self._head = first_name or (head and head.name)
        self._saves = {name: each for name, each in saves.items() if each.label.stage == self._run.stage}
        self._left = [*self._saves]
        return [self._head, head.name if head and first_name else None, self._saves]

    def next(self) -> StoredCheckpoint | None:
        while self._left:
            name = self._left.pop(0)
            label, self.failures = self._saves[name].label, self._notes.get(_FAILURES + name, 0)
            before = self._saves.get(label.after or "")
            if label.after != self._head and (label.is_checkpoint or not before or before.label.after != self._head):
                continue  # the store has gone on since, or was rolled back
            try:
                found = self._whole(name)
                if self.failures >= 2:
                    raise DamagedCheckpointError("the job has failed again after resuming from it")
                if label.after and label.after != self._head:
                    self._verify(self._whole(label.after))
                self._admit(found)
            except BridgeError as error:
                self._pass_over(name, str(error))
                continue
            self._holding.site.notes({_FAILURES + name: 2})
            return found
        return None

    def reject(self, found: StoredCheckpoint, problem: str) -> None:
        self._pass_over(found.name, problem)

    def _whole(self, name: str) -> StoredCheckpoint:
        manifest = holders.whole_manifest(self.nodes, name)
        return StoredCheckpoint(name, self.nodes.uri(name), "committed", manifest.step, manifest)

    def _verify(self, found: StoredCheckpoint) -> None:
        files = CheckpointStore.over(self.nodes).files_of(found)
        for problem in blocks.check(files, found.contents.files, self._group.keep_alive):
            raise DamagedCheckpointError(problem)

    def _pass_over(self, name: str, problem: str) -> None:
        self._run.events.emit("fallback", f"Passing over {self.nodes.uri(name)}: {problem.rstrip('.')}.", warning=True)


def renamed(saved: Manifest, name: str | None, *, with_parent: bool) -> Manifest:
    """Where it names the checkpoint that is now `name` by an earlier name."""
    fields = ["parent"] * with_parent + ["best_name"] * (not saved.state.get("best_run"))
    steps = {each: names.parse(getattr(saved, each) or "") for each in fields}
    new = names.parse(name or "")
    changes: dict[str, Any] = {each: name for each, old in steps.items() if old and new and old.step == new.step}
    return replace(saved, **changes)
