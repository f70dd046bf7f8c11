"""Which checkpoint a resume takes, and which Ray is told of."""

import threading

import pytest

from ray_ckpt_bridge import CheckpointStore, ResumeError
from ray_ckpt_bridge.core.manifest import Manifest
from ray_ckpt_bridge.store.selection.choice import MAX_CATCH_UP, Choice
from ray_ckpt_bridge.store.selection.ranking import best_candidates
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
        Choice(store, [], stage=0).next()
    assert Choice(store, [], stage=2).next() is None


def test_listed_checkpoints_that_cannot_be_resumed_are_no_fresh_start(store, tmp_path):
    name = "checkpoint_2026-01-02_03-04-05.6"
    write_tree(tmp_path / "run" / name, {"own.txt": b"x"})
    assert Choice(store, [name], first_start=True).next() is None
    with pytest.raises(ResumeError, match="none is a Trainer's"):
        Choice(store, [name], to_train=True, first_start=False).next()


def test_a_commit_that_an_earlier_resume_passed_over_is_never_reported(store, tmp_path):
    first, second, _ = chain(store, tmp_path, [1, 2, 3])
    [retrained] = chain(store, tmp_path, [3], parent=second)
    candidates = Choice(store, [first])
    assert [found.name for found in candidates.unreported(candidates.next().name, [first])] == [second, retrained]


def test_catching_up_drops_the_oldest(store, tmp_path):
    made = chain(store, tmp_path, range(1, MAX_CATCH_UP + 3))
    candidates = Choice(store, [])
    assert [found.name for found in candidates.unreported(candidates.next().name, [])] == made[2:]


def test_a_checkpoint_that_retention_took_in_mid_download_is_no_damage(store, tmp_path):
    [older] = chain(store, tmp_path, [1])
    candidates = Choice(store)
    taken = candidates.next()
    [newer] = chain(store, tmp_path, [2])
    store.remote.delete_folder(older)
    candidates.reject(taken, "a file is missing")
    assert (candidates.next().name, candidates.damage) == (newer, {})


def scored(store, tmp_path, losses, parent=None, **fields):
    """A chain of commits, from `{step: eval_loss}`."""
    made = []
    for step, loss in losses.items():
        metrics = {"metrics": {"eval_loss": loss}, "metric_steps": {"eval_loss": step}}
        made.append(parent := save(store.remote, tmp_path, step=step, parent=parent, **metrics, **fields))
    return made


def ranking(store, name, mode="min"):
    newest = next(found.contents for found in store.list() if found.name == name)
    return [found.name for found in best_candidates(store, newest, name, "eval_loss", mode)]


def test_candidates_for_the_best_are_the_scored_ancestors_and_the_earlier_wins_a_tie(store, tmp_path):
    [other_stage] = scored(store, tmp_path, {1: 0.0})
    a, b, c, _ = made = scored(store, tmp_path, {2: 2.0, 3: 1.0, 4: 1.0, 5: float("nan")}, other_stage, stage=1)
    scored(store, tmp_path, {6: 0.0}, made[-1], stage=1)
    assert ranking(store, made[-1]) == [b, c, a]
    assert ranking(store, c, "max") == [a, b, c]
    unstored = Manifest(5, stage=1, parent=c)
    assert [found.name for found in best_candidates(store, unstored, None, "eval_loss", "min")] == [b, c, a]


@pytest.mark.parametrize("gap", [None, "deleted", "damaged"])
def test_a_gap_hides_no_ancestor_and_admits_nothing_that_was_passed_over(store, tmp_path, gap):
    a, b, _ = scored(store, tmp_path, {1: 1.0, 2: 2.0, 3: 0.0})
    c, d = scored(store, tmp_path, {3: 3.0, 4: 4.0}, b)
    if gap == "deleted":
        store.remote.delete_folder(c)
    elif gap:
        store.remote.write(f"{c}/manifest.json", b"{")
    assert ranking(store, d) == ([a, b, d] if gap else [a, b, c, d])


def test_a_choice_that_is_left_half_way_keeps_no_thread(store, tmp_path):
    """The collector would join it, at a moment when that can deadlock."""
    chain(store, tmp_path, range(8))
    before, choice = set(threading.enumerate()), Choice(store)
    for _ in range(7):
        assert choice.next()
        assert set(threading.enumerate()) <= before
