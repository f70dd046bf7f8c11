"""The store as a tier: it takes whole saves from the nodes' disks, lists them, and brings them back."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from typing import Any

from ..cluster.disks import fetch, uploading
from ..cluster.disks.disk import Disk, Signature
from ..cluster.disks.early_upload import EarlyUpload, uploading_early
from ..cluster.group import Group
from ..cluster.held import holders
from ..cluster.run import Run
from ..core import mesh, scores
from ..core.errors import BridgeError, DamagedCheckpointError
from ..core.log import logger
from ..core.manifest import Manifest
from ..core.units import human_size
from ..state.staging.stager import Staged
from ..store.backends.backend import join
from ..store.catalog import StoredCheckpoint
from ..store.checkpoints import CheckpointStore
from ..store.records import commit
from ..store.selection.choice import Choice
from ..store.transfer.reuse import Reuse
from ..store.transfer.upload import copy_files
from . import kept_copies, origins
from .node_tier import FIRST_NAME, Recovered, Uncommitted, renamed
from .parts import Job, Part, Start, with_state
from .sources import open_source

# Puts one checkpoint on every disk, and returns the bytes that this rank fetched.
Bring = Callable[[CheckpointStore, StoredCheckpoint], int]


class StoreTier(Part):
    """All ranks call each method. As a `Part`, it puts a save's place in the run into the manifest."""

    def __init__(self, run: Run, group: Group, disk: Disk, job: Job, *, keep_every: int | None) -> None:
        self._run, self._group, self._disk, self._job = run, group, disk, job
        self._kept, self._reuse = kept_copies.KeptCopies(run, keep_every), Reuse()
        self._origin = origins.noted(None, None, job.model_path)
        self._early: EarlyUpload | None = None
        self.newest: str | None = None  # the commit that the next one follows

    def close(self, *, has_failed: bool = False) -> None:
        """After a failure, no other rank need call it."""
        if self.newest and not has_failed:
            self._kept.keep_milestones(self._group, self.newest, only_owed=True)

    # Saving.

    def next_name(self, step: int) -> str:
        return self._run.host.next_name() or self._run.next_name(step)

    def describe(self, draft: Manifest, name: str) -> Manifest:
        draft = replace(draft, stage=self._run.stage, parent=self.newest, origin=self._origin)
        if self._job.mesh not in (None, mesh.Mesh(self._group.size)):
            draft = with_state(draft, {mesh.KEY: self._job.mesh})
        return with_state(draft, {kept_copies.OWED: self._kept.owed}) if self._kept.owed else draft

    @contextmanager
    def sending_early(self, group: Group, name: str, draft: Manifest, staged: Staged) -> Iterator[None]:
        """In the background, around the write of a staged save and its `put`."""
        with uploading_early(group, self._run, self._disk, name, draft, staged, self._reuse) as self._early:
            try:
                yield
            finally:
                self._early = None

    def put(
        self,
        group: Group,
        name: str,
        files: Mapping[str, Signature],
        describe: Callable[[Collection[str]], Manifest],
        hold: uploading.Hold | None,
    ) -> Manifest | None:
        """In the background: upload and commit the files of the disks' upload folders. Rank 0 gets the manifest."""
        run, disk = self._run, self._disk
        manifest = uploading.upload_and_commit(
            group, run, name, disk.upload_folder, files, disk.leaders, describe, self._reuse, self._early, hold
        )
        self._reuse.end_save()
        self._kept.keep_milestones(group, name)
        return manifest

    def put_copy(self, group: Group, name: str, start: Start, draft: Manifest) -> Manifest | None:
        """As `put`, for files that are stored already. A manifest is never rewritten, so this is how one changes."""
        run, now = self._run, datetime.now(timezone.utc).isoformat(timespec="seconds")
        remote, manifest = run.store(group).remote, replace(draft, time=now, attempt=run.claim.attempt)
        source = (start.source.remote if start.source else remote).below(join(start.checkpoint.name, draft.folder))

        def copy() -> None:
            commit.announce(remote, run.claim, name, draft.folder, {entry.path: entry.size for entry in draft.files})
            copy_files(source, remote.below(join(name, draft.folder)), draft.files, group.keep_alive)
            commit.commit(remote, run.claim, name, manifest)

        group.decide(f"commit {name}", copy)
        return None if group.rank else manifest

    def put_held(self, group: Group, held: Uncommitted) -> Manifest | None:
        """As `put`, from the nodes. Each disk's leader sends a part."""
        run, name, leaders = self._run, held.new_name, sorted({*self._disk.leaders})
        remote, manifest = run.store(group).remote, Manifest(0)

        def announce() -> None:
            commit.announce(remote, run.claim, name, manifest.folder, {e.path: e.size for e in manifest.files})

        with group.together(), _as_a_passing_fault(held.name):
            if group.rank in leaders:
                saved = renamed(holders.whole_manifest(held.nodes, held.name), name, with_parent=False)
                manifest = with_state(replace(saved, attempt=run.claim.attempt), {FIRST_NAME: held.name})
            group.decide(f"plan {name}", announce)
            if group.rank in leaders:
                mine = sorted(manifest.files, key=lambda entry: -entry.size)[leaders.index(group.rank) :: len(leaders)]
                work = partial(holders.send, held.nodes.below(join(held.name, manifest.folder)).backend, mine)
                to, size = remote.below(join(name, manifest.folder)), sum(entry.size for entry in mine)
                run.agent.run(work, size, to, group.keep_alive, threading.Event())
            group.decide(f"commit {name}", lambda: commit.commit(remote, run.claim, name, manifest))
        self._kept.keep_milestones(group, name)
        return None if group.rank else manifest

    # Resuming.

    def own_newest(self, bring: Bring, from_the_nodes: Callable[[], Recovered | None]) -> Start | None:
        run, group = self._run, self._group
        store = run.store(group)
        self._kept.close_the_last_stage(group)
        listed = run.host.listed(store) if group.rank == 0 else []
        first, count = run.claim.attempt == 1, lambda: run.events.emit("fallback")
        choice = Choice(store, listed, stage=run.stage, to_train=True, first_start=first, on_fallback=count)
        start: Start | None
        if held := from_the_nodes():
            start, follows, stored = (
                held.start,
                held.follows,
                held.uncommitted.parent if held.uncommitted else held.follows,
            )
        elif start := self._first_intact(store, choice, bring, is_own=True):
            follows, stored = start.checkpoint.folder, start.checkpoint.name
        else:
            return None
        self._follow(follows, start.manifest)
        if stored:
            self._kept.keep_milestones(group, stored)  # a kill may have come between commit and copy
            self._update_the_host(choice, stored, [*listed, *filter(None, [run.reported])])
        self._origin = origins.noted(None, start.manifest, self._job.model_path) if group.rank == 0 else {}
        return start

    def of_another_run(self, given: Any, bring: Bring) -> Start:
        store = open_source(given, self._run, self._group)
        start = self._first_intact(store, Choice(store, to_train=True), bring, is_own=False)
        if start is None:
            raise store.not_found()
        self._origin = origins.noted(start.checkpoint, None, self._job.model_path) if self._group.rank == 0 else {}
        return replace(start, source=store.run)

    def find_loaded(self, step: int, folder: str | None) -> Manifest | None:
        """The arguments and state of a checkpoint that the framework has loaded by itself, from `folder` if known."""
        run = self._run

        def find() -> list[Any] | None:
            own = (each for each in run.store(self._group).newest_first() if each.usable and not each.plain)
            parent = None if folder else next((f for f in own if (f.stage, f.step) == (run.stage, step)), None)
            if not (found := parent or origins.restored(step, folder)):
                return None
            state = {key: each for key, each in found.contents.state.items() if key != "ranks"}
            return [parent and parent.name, found.contents.arguments, state]

        if not (answer := self._group.decide("find the checkpoint that was loaded", find)):
            return None
        saved = Manifest(step, arguments=answer[1], state=answer[2])
        if answer[0]:
            self._follow(answer[0], saved)
        return saved

    def _follow(self, name: str | None, saved: Manifest) -> None:
        self.newest, self._kept.owed = name, saved.state.get(kept_copies.OWED, [])

    def _first_intact(self, store: CheckpointStore, choice: Choice, bring: Bring, *, is_own: bool) -> Start | None:
        group, disk, began, fetched = self._group, self._disk, time.monotonic(), []
        found = fetch.agree_on_first_intact(
            group, disk.leaders, store, choice, lambda each: fetched.append(bring(store, each))
        )
        if not found:
            return None

        def conclude(counts: list[int]) -> list[Any]:
            why = "the run's newest intact checkpoint" if is_own else "given, as the run has none of its own"
            self._run.events.emit(
                "resumed",
                f"Resuming from step {found.step}, {found.uri}: {why}. Downloaded {human_size(sum(counts))} to "
                f"{len(set(disk.leaders))} disk(s) in {time.monotonic() - began:.1f} s.",
                committed=is_own and found.contents.created,
                step=found.step,
                checkpoint=found.folder if is_own else found.uri,
            )
            if found.status == "unverified":
                logger.warning("That checkpoint has no manifest, so its contents are unverified.")
            notes = found.contents.state.get("ranks", [])
            return notes if len(notes) == group.size else [None] * group.size

        step = self._run.step = found.contents.step
        return Start(disk.folder(step), found, group.scatter("resume", sum(fetched), conclude))

    def _update_the_host(self, choice: Choice, chosen: str, known: list[str]) -> None:
        """Unlist the damaged checkpoints, and report what an earlier attempt committed but did not live to report."""
        known = [name for name in known if name not in choice.damage]
        missed: dict[str, dict[str, Any]] = {}

        def find() -> list[str]:
            self._run.forget(choice.damage)
            missed.update({found.name: scores.for_ray(found.contents) for found in choice.unreported(chosen, known)})
            if missed:
                self._run.check_claim()
            return list(missed)

        for name in self._group.decide("catch up on reports", find):
            self._run.report(name, missed.get(name, {}))


@contextmanager
def _as_a_passing_fault(name: str) -> Iterator[None]:
    """Damage is not worth a retry, but the next attempt does without this copy."""
    try:
        yield
    except DamagedCheckpointError as error:
        raise BridgeError(f"{name} was not committed, as the nodes have lost their copy: {error}") from None
