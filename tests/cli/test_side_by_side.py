"""Two commands at once. The proxy holds one at a write while the other runs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from ray_ckpt_bridge import CheckpointStore, ConfigurationError
from ray_ckpt_bridge.store.backends.filesystem import FilesystemBackend
from ray_ckpt_bridge.store.records import claims, ray_list
from tests.cli.runs import Run


@pytest.fixture
def slow(s3, prefix, proxy):
    """The place of `s3_run`, behind the proxy."""
    return CheckpointStore(s3.uri(prefix, proxy.port))


@contextmanager
def held_at(rule, call):
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(call)
        try:
            rule.wait(30)
            yield future
        finally:
            rule.release()


def in_step(monkeypatch, part, *calls):
    """Make both calls look before either writes a key with `part`, and write before either looks again."""
    put, barrier, met = FilesystemBackend.put, threading.Barrier(2, timeout=30), set()

    def together(self, key, body):
        if part not in key or threading.get_ident() in met:
            return put(self, key, body)
        met.add(threading.get_ident())
        barrier.wait()
        put(self, key, body)
        barrier.wait()

    monkeypatch.setattr(FilesystemBackend, "put", together)
    with ThreadPoolExecutor(2) as pool:
        return [pool.submit(call) for call in calls]


@pytest.mark.parametrize("late", ["rm", "repair", "cp"])
def test_a_late_write_puts_no_deleted_folder_back_on_rays_list(late, cli, s3_run, slow, proxy, tmp_path):
    names = [s3_run.save(step) for step in (1, 2, 3)]
    s3_run.tell_ray(*names)
    backup = CheckpointStore(cli("cp", s3_run.uri, tmp_path / "backup").out.strip())
    s3_run.flip_a_bit(names[1])
    calls = {"rm": lambda: slow.remove(2), "repair": slow.repair, "cp": lambda: backup.copy(slow)}
    with held_at(proxy.hold("PUT", lambda path: path.endswith(ray_list.FILE)), calls[late]) as other:
        assert cli("rm", s3_run.uri, "--step", 1, "--yes").code == 0
    other.result()
    assert ray_list.read(s3_run.remote).names == names[1 if late == "cp" else 2 :]


def test_the_rm_that_ends_last_repairs_the_list_and_says_so(cli, s3_run, slow, proxy, caplog):
    names = [s3_run.save(step) for step in (1, 2, 3)]
    s3_run.tell_ray(*names)
    with held_at(proxy.hold("DELETE", f"{names[0]}/manifest.json"), lambda: slow.remove(1)) as first:
        s3_run.tell_ray(names[0], names[2])  # as a second rm does that read the list before the first wrote
        s3_run.remote.delete_folder(names[1])
    first.result()
    assert ray_list.read(s3_run.remote).names == names[2:]
    assert f"Took {names[0]} off Ray's list" in caplog.text


def test_the_later_of_two_keeps_under_one_name_withdraws(cli, s3_run, slow, proxy):
    s3_run.save(1), s3_run.save(2)
    with held_at(proxy.hold("PUT", "manifest.json"), lambda: slow.keep(slow.get(2), "gold")) as later:
        winner = cli("keep", s3_run.uri, "--step", 1, "--as", "gold", "--json").json
    with pytest.raises(ConfigurationError, match="Step 1 is already kept as 'gold'"):
        later.result()
    assert [found.name for found in slow.kept()] == [winner["name"]]


@pytest.mark.parametrize("steps", [(1, 2), (1, 1)])
def test_of_two_keeps_in_step_one_checkpoint_gets_the_name(steps, run, monkeypatch):
    run.save(1), run.save(2)
    store = CheckpointStore(run.uri)
    calls = [lambda step=step: store.keep(store.get(step), "gold") for step in steps]
    ended = in_step(monkeypatch, "manifest.json", *calls)
    [kept] = store.kept()
    assert store.verify(kept) == []
    for step, call in zip(steps, ended, strict=True):
        assert call.result() == kept if step == kept.step else "already kept" in str(call.exception())


def another_run(kind, tmp_path, name, step):
    run = Run(tmp_path / name, tmp_path)
    if kind == "ours":
        run.claim = claims.take(run.remote, name)
    run.tell_ray(run.save(step) if kind == "ours" else run.save_as_ray_does(step)[0])
    return run


@pytest.mark.parametrize("first_kind", ["ours", "rays"])
@pytest.mark.parametrize("second_kind", ["ours", "rays"])
@pytest.mark.parametrize("held", ["at its first write", "in the middle"])
def test_two_runs_are_not_copied_into_one(held, first_kind, second_kind, cli, s3_run, slow, proxy, tmp_path):
    first, second = another_run(first_kind, tmp_path, "one", 1), another_run(second_kind, tmp_path, "two", 2)
    rule = proxy.hold("PUT", "/checkpoint/" if held == "in the middle" else None)
    with held_at(rule, lambda: CheckpointStore(first.uri).copy(slow)) as call:
        outcome = cli("cp", second.uri, s3_run.uri)
    if held == "in the middle":
        outcome.fails(2, "holds another run")
        call.result()
    else:
        assert outcome.code == 0 and "holds another run" in str(call.exception())
    assert s3_run.contents() == (second if outcome.code == 0 else first).contents()


@pytest.mark.parametrize("kind", ["ours", "rays"])
def test_of_two_copies_in_step_one_wins(kind, tmp_path, monkeypatch):
    runs = [another_run(kind, tmp_path, "one", 1), another_run(kind, tmp_path, "two", 2)]
    ended = in_step(monkeypatch, "", *(lambda run=run: CheckpointStore(run.uri).copy(tmp_path / "to") for run in runs))
    [winner] = [run for run, call in zip(runs, ended, strict=True) if not call.exception()]
    assert any("holds another run" in str(call.exception()) for call in ended)
    assert Run(tmp_path / "to", tmp_path).contents() == winner.contents()
    assert len(CheckpointStore(tmp_path / "to").list()) == 1


def test_two_checkpoints_of_one_run_may_be_copied_at_once(cli, run, s3_run, slow, proxy):
    run.tell_ray(run.save(1), run.save(2))
    store = CheckpointStore(run.uri)
    with held_at(proxy.hold("PUT", ray_list.FILE), lambda: store.copy(slow, store.get(1))) as call:
        assert cli("cp", run.uri, s3_run.uri, "--step", 2).code == 0
    call.result()
    assert s3_run.contents() == run.contents()


def test_a_copy_does_not_replace_the_list_of_a_job_that_started_meanwhile(run, s3_run, slow, proxy):
    run.tell_ray(run.save(1))
    with held_at(proxy.hold("PUT", "manifest.json"), lambda: CheckpointStore(run.uri).copy(slow)) as call:
        claims.take(s3_run.remote, "bbbb")
    assert "holds another run" in str(call.exception())
    assert slow.listed_by_ray() is None
