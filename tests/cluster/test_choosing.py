"""Which checkpoint a resume takes, and which Ray is told of."""

import time
from types import SimpleNamespace

import pytest
from torch.distributed import HashStore

from ray_ckpt_bridge import CheckpointStore, ResumeError
from ray_ckpt_bridge.cluster.group import Group
from ray_ckpt_bridge.cluster.ray.ray_api import Notice
from ray_ckpt_bridge.cluster.triggers import Pacer
from ray_ckpt_bridge.store.choice import MAX_CATCH_UP, Candidates
from tests.store.saving import save, write_tree


@pytest.fixture
def store(tmp_path):
    return CheckpointStore(tmp_path / "run")


def chain(store, tmp_path, steps, parent=None, **fields):
    made = []
    for step in steps:
        made.append(parent := save(store.remote, tmp_path, step=step, parent=parent, **fields))
    return made


def test_a_call_with_no_commit_when_a_later_one_has_some_is_an_error(store, tmp_path):
    chain(store, tmp_path, [1], stage=1)
    with pytest.raises(ResumeError, match="later train"):
        Candidates(store, [], stage=0).next()
    assert Candidates(store, [], stage=2).next() is None


def test_listed_checkpoints_that_cannot_be_resumed_are_no_fresh_start(store, tmp_path):
    name = "checkpoint_2026-01-02_03-04-05.6"
    write_tree(tmp_path / "run" / name, {"own.txt": b"x"})
    assert Candidates(store, [name], first_start=True).next() is None
    with pytest.raises(ResumeError, match="none is a Trainer's"):
        Candidates(store, [name], first_start=False).next()


def test_a_commit_that_an_earlier_resume_passed_over_is_never_reported(store, tmp_path):
    first, second, _ = chain(store, tmp_path, [1, 2, 3])
    [retrained] = chain(store, tmp_path, [3], parent=second)
    candidates = Candidates(store, [first])
    assert [found.name for found in candidates.unreported(candidates.next(), [first])] == [second, retrained]


def test_catching_up_drops_the_oldest(store, tmp_path):
    made = chain(store, tmp_path, range(1, MAX_CATCH_UP + 3))
    candidates = Candidates(store, [])
    assert [found.name for found in candidates.unreported(candidates.next(), [])] == made[2:]


def test_a_checkpoint_that_retention_took_in_mid_download_is_no_damage(store, tmp_path):
    [older] = chain(store, tmp_path, [1])
    candidates = Candidates(store)
    taken = candidates.next()
    [newer] = chain(store, tmp_path, [2])
    store.remote.delete_folder(older)
    candidates.reject(taken, "a file is missing")
    assert (candidates.next().name, candidates.damage) == (newer, {})


@pytest.mark.parametrize(("duration", "warned"), [(5, False), (500, True)])
def test_a_notice_asks_for_one_save_and_a_slow_save_is_warned_of(caplog, duration, warned):
    worker = SimpleNamespace(notice=lambda: Notice(["node"], time.time() + 60))
    saver = SimpleNamespace(pending=True, landed=False, duration=duration)
    pacer = Pacer(worker, Group(HashStore(), "test", 0, 1, 5), saver, None)

    assert [pacer.due().save for _ in range(3)] == [True, False, False]
    assert ("longer than the grace period" in caplog.text) == warned
