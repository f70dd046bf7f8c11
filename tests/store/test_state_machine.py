"""Random histories of one run, against promises 1 (whole or absent), 3 (immutable) and 4 (verified)."""

import re
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ray_ckpt_bridge import (
    CheckpointNotFoundError,
    CheckpointStore,
    DamagedCheckpointError,
    StorageError,
    SupersededError,
)
from ray_ckpt_bridge.core import names
from ray_ckpt_bridge.store import removal
from ray_ckpt_bridge.store.backends.backend import Missing, Stat, Transient, join
from ray_ckpt_bridge.store.records import claims, ray_list
from ray_ckpt_bridge.store.selection.choice import Choice
from ray_ckpt_bridge.store.transfer.remote import Remote
from ray_ckpt_bridge.store.transfer.retry import Retrier
from tests.core.fuzzing import SEEDED
from tests.store.saving import read_tree, save, tell_ray


class Crash(BaseException):
    pass


class Bucket:
    """Objects in memory. `after` is called when a request has taken effect, before its caller hears of it."""

    parts, connections = None, 1

    def __init__(self, objects, after=lambda: None, root="run"):
        self.objects, self.after, self.root = objects, after, root

    def at(self, path):
        return Bucket(self.objects, self.after, path)

    def uri(self, key=""):
        return join(self.root, key)

    def _answer(self, value=None):
        self.after()
        return value

    def walk(self, folder):
        prefix = self.uri(folder) + "/"
        below = {key: data for key, data in self.objects.items() if key.startswith(prefix)}
        return self._answer({key.removeprefix(prefix): Stat(len(data), None) for key, data in below.items()})

    def children(self, folder):
        return sorted({path.partition("/")[0] for path in self.walk(folder)})

    @contextmanager
    def get(self, key, start=0, length=None):
        if (data := self._answer(self.objects.get(self.uri(key)))) is None:
            raise Missing(key)
        yield iter([data[start:][:length]])

    def put(self, key, body):
        data = body if isinstance(body, bytes) else b"".join(iter(body.read, b""))
        folder = re.match(r".*?/checkpoint_[^/]*/", self.uri(key))
        is_commit = folder and f"{folder[0]}manifest.json" in self.objects
        assert not is_commit or self.objects.get(self.uri(key)) == data, "a committed object was overwritten"
        self._answer(self.objects.update({self.uri(key): data}))

    def delete(self, key):
        self._answer(self.objects.pop(self.uri(key), None))

    def delete_folder(self, folder):
        for path in sorted(self.walk(folder), reverse=True):
            self.delete(join(folder, path))


def files_of(name):
    return {"model": f"weights of {name}".encode(), "sub/state": f"state of {name}".encode()}


class Run(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scratch = Path(tempfile.mkdtemp())
        self.objects = {}
        self.run = Remote(Bucket(self.objects), Retrier(0))
        self.store = CheckpointStore.over(self.run)
        self.attempts = [claims.take(self.run, "d5")]  # workers of any of these may still be alive
        self.saves = 0
        self.promised = set()  # commits that a save returned, until retention removes them
        self.harmed = set()
        self.restored = set()
        self.listed = []
        self.kept = set()  # paths that a keep returned, until they are removed

    @initialize(commits=st.integers(0, 2))
    def begin(self, commits):
        for _ in range(commits):
            self.save(None, 0, False, 1)

    def teardown(self):
        shutil.rmtree(self.scratch)

    def interrupted(self, at, event):
        """The run, with `event` happening right after request number `at`."""
        count = iter(range(10**6))
        return Remote(Bucket(self.objects, lambda: event(next(count) - at)), Retrier(0))

    def whole(self):
        """The commits that nobody harmed, oldest first."""
        folders = [key.split("/")[1] for key in self.objects if re.fullmatch("run/[^/]*/manifest.json", key)]
        return sorted(set(folders) - self.harmed, key=names.order)

    def cut_short(self, at):
        """The run's store, for a process that dies after that many requests."""

        def event(since):
            if at is not None and since >= 0:
                raise Crash

        return CheckpointStore.over(self.interrupted(at or 0, event))

    def copies(self, below="run/kept/"):
        """The paths of the manifests' folders."""
        keys = [key for key in self.objects if key.startswith(below) and key.endswith("/manifest.json")]
        return {key.removesuffix("/manifest.json") for key in keys}

    @rule(run_id=st.sampled_from(["d1", "d5", "d9"]))
    def start_workers(self, run_id):
        drivers = [claim.run_id for claim in self.attempts]
        if run_id in drivers and run_id != drivers[-1]:
            with pytest.raises(SupersededError):
                claims.take(self.run, run_id)
        else:
            self.attempts.append(claims.take(self.run, run_id))
            assert self.attempts[-1] > self.attempts[-2]

    @rule(
        fault=st.sampled_from([None, "crash", "outage", "lost reply", "takeover"]),
        at=st.integers(0, 7),
        is_stale=st.sampled_from([False, False, True]),
        step=st.integers(1, 3),
    )
    def save(self, fault, at, is_stale, step):
        def event(since):
            if since >= 0 and fault in ("crash", "outage"):
                raise Crash if fault == "crash" else Transient("down")
            if since == 0 and fault == "lost reply":
                raise Transient("reset")
            if since == 0 and fault == "takeover":
                self.attempts.append(claims.take(self.run, f"new{self.saves}"))
                self.collect(None)

        self.saves += 1
        claim = self.attempts[0 if is_stale else -1]
        was_newest = claim == self.attempts[-1]
        name = str(names.SaveName(claim, self.saves, step))
        run = Remote(self.interrupted(at, event).backend, Retrier(60 if fault == "lost reply" else 0))
        try:
            save(run, self.scratch, files_of(name), claim=claim, number=self.saves, step=step)
        except SupersededError:
            assert claim != self.attempts[-1]
            assert name not in self.whole()
        except (Crash, StorageError):
            assert fault in ("crash", "outage", "takeover")
        else:
            assert was_newest
            self.promised.add(name)
            self.listed.append(name)
            tell_ray(self.run, self.listed)

    @precondition(lambda self: len(self.listed) > 1)
    @rule(data=st.data())
    def retention(self, data):
        name = self.listed.pop(data.draw(st.integers(0, len(self.listed) - 2)))
        self.promised.discard(name)
        tell_ray(self.run, self.listed)
        self.run.delete_folder(name)

    @precondition(lambda self: self.promised - self.harmed)
    @rule(data=st.data(), harm=st.sampled_from(["lose", "flip", "cut"]))
    def damage(self, data, harm):
        name = data.draw(st.sampled_from(sorted(self.promised - self.harmed)))
        key = f"run/{name}/{data.draw(st.sampled_from(sorted(self.run.walk(name), reverse=True)))}"
        stored, at = self.objects.pop(key), data.draw(st.integers(0, 30))
        if harm != "lose":
            self.objects[key] = stored[:at] + (bytes([stored[at] ^ 1]) + stored[at + 1 :] if harm == "flip" else b"")
        self.harmed.add(name)

    @precondition(lambda self: self.listed and not self.harmed and self.whole())
    @rule(is_lost=st.booleans())
    def lose_rays_list_and_repair(self, is_lost):
        self.run.delete(ray_list.FILE) if is_lost else self.run.write(ray_list.FILE, b"{")
        self.resume(None)
        self.store.repair()
        self.listed = self.store.listed_by_ray()
        assert self.listed == self.whole()

    @rule(crash_at=st.none() | st.integers(0, 12))
    def collect(self, crash_at):
        def event(since):
            if crash_at is not None and since >= 0:
                raise Crash

        before = set(self.objects)
        with suppress(Crash):
            CheckpointStore.over(self.interrupted(crash_at or 0, event)).collect_garbage()
            left = [found.name for found in self.store.list() if found.status == "incomplete"]
            assert all(names.parse(name).claim == self.attempts[-1] for name in left)
        for key in before - set(self.objects):
            name = key.split("/")[1]
            assert name not in self.listed
            assert names.parse(name).claim < self.attempts[-1]

    @rule(outage_at=st.none() | st.integers(0, 6))
    def resume(self, outage_at):
        def event(since):
            if outage_at is not None and since >= 0:
                raise Transient("down")

        store, out = CheckpointStore.over(self.interrupted(outage_at or 0, event)), self.scratch / "out"
        chosen, damaged = None, set()
        try:
            for found in store.newest_first():
                try:
                    if found.status != "incomplete":
                        store.download(found, out, overwrite=True)
                        chosen = found.name
                        break
                except DamagedCheckpointError:
                    damaged.add(found.name)
        except StorageError:
            assert outage_at is not None
        else:
            # A harmed file is never fetched where the last resume left a good copy of it.
            assert chosen == next(reversed(self.whole()), None) or chosen in self.restored & self.harmed
            assert all(names.order(chosen) >= names.order(name) for name in self.whole())
            self.restored.add(chosen)
            assert read_tree(out) == files_of(chosen) if chosen else damaged == self.harmed & set(self.listed)
        assert damaged <= self.harmed

    @precondition(lambda self: self.promised)
    @rule(data=st.data(), crash_at=st.none() | st.integers(0, 24), again=st.booleans())
    def keep(self, data, crash_at, again):
        name = data.draw(st.sampled_from(sorted(self.promised)))
        found = next(found for found in self.store.list() if found.name == name)
        for store in [self.cut_short(crash_at), *[self.store] * again]:
            try:
                self.kept.add(f"run/{store.keep(found).name}")
            except DamagedCheckpointError:
                assert name in self.harmed
            except Crash:
                pass

    @precondition(lambda self: self.listed or self.kept)
    @rule(data=st.data(), crash_at=st.none() | st.integers(0, 12))
    def remove(self, data, crash_at):
        path = data.draw(st.sampled_from([*self.listed, *sorted(self.kept)]))
        step, before = names.parse(path.rpartition("/")[2]).step, dict(self.objects)
        choice, prefix = ({"kept": f"step-{step}"}, "run/kept/") if path in self.kept else ({"step": step}, "run/check")
        with suppress(Crash):  # the plan only reads, so the crash comes after it
            removal.carry_out(self.cut_short(crash_at).remote, self.store.remove(**choice, dry_run=True), False, bool)
        assert set(self.store.listed_by_ray() or ()) <= {*self.whole(), *self.harmed}
        with suppress(CheckpointNotFoundError):
            self.store.remove(**choice)

        doomed = {key for key in before if key.startswith(prefix) and f"_step{step:08d}_" in key}
        self.listed = [name for name in self.listed if "kept" in choice or names.parse(name).step != step]
        assert self.listed == (self.store.listed_by_ray() or [])
        assert {key for key in before if self.objects.get(key) != before[key]} - {f"run/{ray_list.FILE}"} == doomed
        self.promised -= {key.split("/")[1] for key in doomed}
        self.harmed -= {key.split("/")[1] for key in doomed}
        self.kept -= {"/".join(key.split("/")[:4]) for key in doomed}

    @precondition(lambda self: self.whole())
    @rule(crash_at=st.none() | st.integers(0, 60))
    def copy(self, crash_at):
        before, to = dict(self.objects), CheckpointStore.over(Remote(Bucket(self.objects, root="copy"), Retrier(0)))
        for store in (self.cut_short(crash_at), self.store):
            try:
                store.copy(to)
            except DamagedCheckpointError:
                assert self.harmed
            except Crash:
                pass
            self.assert_whole(self.copies("copy/"))
            assert all(f"copy/{name}" in self.copies("copy/") for name in to.listed_by_ray() or ())
        wanted = {*self.whole(), *(path.removeprefix("run/") for path in self.copies())}
        assert self.copies("copy/") == {f"copy/{path}" for path in wanted}
        to.remove(everything=True)
        assert self.objects == before

    def assert_whole(self, paths):
        for path in paths:
            files = files_of(path.rpartition("/")[2])
            assert {file: self.objects.get(f"{path}/checkpoint/{file}") for file in files} == files

    @invariant()
    def kept_copies_are_whole_and_stay(self):
        assert self.kept <= self.copies()
        self.assert_whole(self.copies())
        if self.kept:
            assert Choice(self.store, self.listed).next()

    @rule()
    def restart(self):
        self.start_workers(self.attempts[-1].run_id)
        self.collect(None)
        self.resume(None)

    @invariant()
    def commits_are_whole_and_stay(self):
        assert self.promised - self.harmed <= set(self.whole())
        for name in self.whole():
            stored = {path: self.objects.get(f"run/{name}/checkpoint/{path}") for path in files_of(name)}
            assert stored == files_of(name)


TestRun = Run.TestCase
TestRun.settings = settings(SEEDED, max_examples=60, stateful_step_count=20)
