"""Damage in the store means the checkpoint before it and a loud warning, or an error; never a wrong result."""

from pathlib import Path

import pytest

from harness.jobs.cues import note
from harness.jobs.recipes import build
from harness.jobs.worker import On, train

SNAPSHOT = "checkpoint_manager_snapshot.json"


def flip(s3, key):
    data = bytearray(s3.read(key))
    data[len(data) // 2] ^= 1
    s3.write(key, bytes(data))


def truncate(s3, key):
    s3.write(key, s3.read(key)[:-10])


def remove(s3, key):
    s3.delete(key)


def work():
    train(build())


@pytest.mark.parametrize(
    ("harm", "path"),
    [
        (flip, "checkpoint/model.safetensors"),
        (truncate, "checkpoint/optimizer.pt"),
        (remove, "checkpoint/rng_state_1.pth"),
        (truncate, "manifest.json"),
    ],
)
def test_all_ranks_fall_back(begun, uninterrupted, harm, path):
    damaged = begun.store.get(8).uri
    harm(begun.s3, begun.key(8, path))

    done = begun.run(work)

    assert done.steps == list(range(5, 13))
    assert done.weights == uninterrupted
    [warning] = done.lines("DAMAGED")
    assert damaged in warning
    assert path in warning


def test_damage_that_one_node_alone_meets_makes_all_fall_back_and_is_never_reported(begun, uninterrupted):
    damaged = begun.store.get(8)
    begun.store.download(damaged, begun.cluster.disk(1) / "out/checkpoint-8")
    flip(begun.s3, begun.key(8, "checkpoint/optimizer.pt"))
    begun.s3.delete(f"{begun.prefix}/run/{SNAPSHOT}")

    done = begun.run(work)

    assert done.steps == list(range(5, 13))
    assert done.weights == uninterrupted
    assert done.kept == [4, 8, 12]
    assert damaged.name not in begun.store.listed_by_ray()


def test_no_intact_checkpoint_is_an_error_not_a_fresh_start(begun):
    for step in (4, 8):
        flip(begun.s3, begun.key(step, "checkpoint/scheduler.pt"))
    failed = begun.fail(work)
    assert "is intact" in failed.error
    assert failed.steps == []


@pytest.mark.cluster
def test_a_lost_snapshot_loses_nothing(begun, uninterrupted):
    begun.s3.delete(f"{begun.prefix}/run/{SNAPSHOT}")
    done = begun.run(work)
    assert done.steps == [9, 10, 11, 12]
    assert done.weights == uninterrupted
    assert done.kept == [4, 8, 12]


@pytest.mark.cluster
def test_prepare_run_mends_a_list_that_names_a_deleted_folder(begun, uninterrupted):
    begun.s3.delete(begun.key(8))
    assert "does not exist anymore" in begun.fail(work).error

    done = begun.run(work, prepare=True)

    assert done.steps == list(range(5, 13))
    assert done.weights == uninterrupted
    assert any(key.endswith(".bak") for key in begun.s3.keys(f"{begun.prefix}/run/{SNAPSHOT}"))


@pytest.mark.cluster
def test_prepare_run_rebuilds_a_broken_list_that_ray_then_accepts(begun):
    truncate(begun.s3, f"{begun.prefix}/run/{SNAPSHOT}")
    done = begun.run(work, prepare=True)
    assert done.steps == [9, 10, 11, 12]
    assert done.kept == [4, 8, 12]


@pytest.mark.cluster
def test_a_damaged_checkpoint_leaves_rays_list_and_the_disks_and_retention_keeps_intact_ones(begun):
    def look(control):
        note("folders", sorted(path.name for path in Path("out").glob("checkpoint-*")))

    damaged = begun.store.get(8).name
    flip(begun.s3, begun.key(8, "checkpoint/optimizer.pt"))

    done = begun.run(
        lambda: train(build(max_steps=6), On("train_begin", None, look)), prepare=True, retention={"num_to_keep": 2}
    )

    assert done.notes("folders") == [["checkpoint-4"]] * 2
    assert done.kept == [4, 6]
    assert damaged not in begun.store.listed_by_ray()


@pytest.mark.cluster
def test_damage_stays_on_rays_list_while_nothing_intact_can_take_its_place(begun):
    """Off the list, a folder with no manifest would pass for an unfinished upload, and the run for a new one."""
    for key in [begun.key(step, "manifest.json") for step in (4, 8)]:
        remove(begun.s3, key)
    failed = begun.fail(work, prepare=True, max_failures=1)
    assert "is intact" in failed.error
    assert failed.steps == []
