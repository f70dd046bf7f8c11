"""Garbage collection, and Ray's list."""

import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_ckpt_bridge import CheckpointStore, ConfigurationError, DamagedCheckpointError
from ray_ckpt_bridge.core.manifest import Manifest
from ray_ckpt_bridge.core.names import SaveName
from ray_ckpt_bridge.store.records import claims, commit, ray_list
from ray_ckpt_bridge.store.records.ray_list import RayList
from ray_ckpt_bridge.store.repair import apply_repair
from tests.core.fuzzing import SEEDED, mutations
from tests.needs import need
from tests.store.saving import BLOCK, read_tree, save, tell_ray


def ranked(*scores):
    ranking = {"key": "loss", "mode": "min"}
    return RayList.of([(f"c{n}", Manifest(n, metrics={"loss": x}, ranking=ranking)) for n, x in enumerate(scores)])


def test_only_what_a_superseded_attempt_abandoned_is_garbage(run, store, tmp_path):
    old = claims.take(run, "aaaa")
    committed = save(run, tmp_path, claim=old)
    new = claims.take(run, "aaaa")
    lost, abandoned, live = (str(SaveName(*parts)) for parts in ((old, 2, 2), (old, 3, 3), (new, 1, 2)))
    for folder in (lost, abandoned, live, f"exports/model/{abandoned}", "checkpoint_2026-01-01_00-00-00.0", "notes"):
        run.write(f"{folder}/checkpoint/x", b"123")
    tell_ray(run, [committed, lost])
    before = set(run.walk(""))
    garbage = {abandoned: 3, f"exports/model/{abandoned}": 3}
    assert (store.collect_garbage(dry_run=True).folders, set(run.walk(""))) == (garbage, before)
    assert store.collect_garbage().folders == garbage
    assert before - set(run.walk("")) == {f"{folder}/checkpoint/x" for folder in garbage}


def test_nothing_is_collected_while_rays_list_is_unreadable(run, store):
    name = SaveName(claims.take(run, "aaaa"), 1, 1)
    run.write(f"{name}/checkpoint/x", b"1")
    claims.take(run, "aaaa")
    run.write(ray_list.FILE, b"{")
    with pytest.raises(DamagedCheckpointError, match="ray-ckpt repair"):
        store.collect_garbage()
    assert run.walk(str(name))


def test_abandoned_multipart_uploads_are_aborted_and_live_ones_are_not(proxied):
    def begin():
        claim = claims.take(proxied, "aaaa")
        name = str(SaveName(claim, 1, 1))
        commit.announce(proxied, claim, name, "checkpoint", {"big": 2 * BLOCK})
        return proxied.backend.begin(f"{name}/checkpoint/big")

    old, live = begin(), begin()
    assert [upload.key for upload in CheckpointStore.over(proxied).collect_garbage().uploads] == [old.key]
    assert [len(proxied.backend.open_uploads(upload.key)) for upload in (old, live)] == [0, 1]


@pytest.mark.parametrize("method", ["repair", "collect_garbage"])
def test_text_for_dry_run_is_refused(store, method):
    with pytest.raises(ConfigurationError, match="dry_run='false'"):
        getattr(store, method)(dry_run="false")


def test_repair_takes_lost_and_damaged_checkpoints_off_the_list(run, store, tmp_path):
    good, flipped, broken, gone = (save(run, tmp_path, step=step) for step in range(4))
    run.write("users own/x", b"1")
    tell_ray(run, ["users own", good, flipped, broken, gone])
    assert not store.repair()
    run.write(f"{flipped}/checkpoint/rng_state.pth", b"RNG 1")
    run.write(f"{broken}/manifest.json", b"{")
    run.delete_folder(gone)
    before = read_tree(run.uri())

    assert set(store.repair(dry_run=True, quick=True).dropped) == {broken, gone}
    assert read_tree(run.uri()) == before
    repair = store.repair()
    assert set(repair.dropped) == {flipped, broken, gone}
    assert store.listed_by_ray() == ["users own", good]
    assert Path(repair.backup).read_bytes() == before.pop(ray_list.FILE)
    assert before.items() <= read_tree(run.uri()).items()
    assert not store.repair()


@pytest.mark.parametrize(("data", "reason"), [(None, "it is missing"), (b"", "it is unreadable")])
def test_repair_rebuilds_the_list_from_the_intact_commits(data, reason, run, store, tmp_path):
    names = [save(run, tmp_path, step=step) for step in range(3)]
    run.delete(f"{names.pop()}/checkpoint/optimizer.pt")
    if data is not None:
        run.write(ray_list.FILE, data)
    assert (store.repair().rebuilt, store.listed_by_ray()) == (reason, names)


def test_repair_never_turns_a_broken_run_into_a_fresh_one(run, store):
    assert not store.repair()
    run.write(ray_list.FILE, b"{")
    with pytest.raises(DamagedCheckpointError, match="no intact commit"):
        store.repair()


def test_the_fields_of_rays_list_stay_in_step():
    whole = ranked(1.0, 3.0, math.nan, 2.0)
    assert whole.names == ["c2", "c1", "c3", "c0"]
    body = json.loads(whole.without(["c3", "c2"]).dumps())
    assert (body["checkpoint_report_indices"], body["current_report_index"]) == ([1, 0], 4)
    assert body["latest_checkpoint_result"]["checkpoint_dir_name"] == "c1"


def test_ray_reads_what_we_write_and_we_read_what_ray_writes():
    try:
        from ray.train.v2._internal.execution.checkpoint.checkpoint_manager import _CheckpointManagerState as State
    except ImportError:
        need(False, "Ray Train V2")
    whole = ranked(1.0, math.inf, math.nan)
    for ours in (whole, whole.without(["c2"]), whole.without(whole.names)):
        state = State.model_validate(json.loads(ours.dumps()))
        assert RayList.parse(state.model_dump_json().encode(), "s").names == ours.names
        assert json.loads(ours.dumps()).keys() == State.model_fields.keys() - {"ray_version"}


BUSY = json.loads(ranked(1.0, 2.0).dumps())
BUSY |= {
    "pending_training_results": [dict(BUSY["checkpoint_results"][0])],
    "pending_validation_specs": [True],
    "validated_checkpoint_dir_names": ["c0"],
}


@SEEDED
@given(mutations(BUSY).map(lambda body: json.dumps(body).encode()) | st.binary(max_size=20), st.integers(0, 2))
def test_any_list_is_refused_or_can_be_repaired(data, count):
    try:
        found = RayList.parse(data, "there")
    except DamagedCheckpointError as error:
        assert "there, is unusable" in str(error)
        return
    gone = found.names[:count]
    assert RayList.parse(found.without(gone).dumps(), "s").names == [name for name in found.names if name not in gone]


@pytest.mark.parametrize("moment", ["children", "verify"])
def test_retention_during_a_repair_is_no_damage(moment, run, store, tmp_path, monkeypatch):
    old, kept = save(run, tmp_path, step=1), save(run, tmp_path, step=2)
    tell_ray(run, [old, kept])
    owner, live = run.backend if moment == "children" else store, []
    call = getattr(owner, moment)

    def after_retention(*arguments, **options):
        monkeypatch.setattr(owner, moment, call)
        live.extend([kept, save(run, tmp_path, step=3)])
        tell_ray(run, live)
        run.delete_folder(old)
        return call(*arguments, **options)

    monkeypatch.setattr(owner, moment, after_retention)
    assert not store.repair()
    assert store.listed_by_ray() == live


@pytest.mark.parametrize("was", ["listed", "missing", "unreadable"])
def test_a_repair_never_replaces_a_newer_list(was, run, store, tmp_path):
    good, lost = save(run, tmp_path, step=1), save(run, tmp_path, step=2)
    run.delete_folder(lost)
    if was == "listed":
        tell_ray(run, [good, lost])
    elif was == "unreadable":
        run.write(ray_list.FILE, b"{")
    plan = store.repair(dry_run=True)
    tell_ray(run, [good, lost, save(run, tmp_path, step=3)])
    before = read_tree(run.uri())
    with pytest.raises(ConfigurationError, match="Stop the job"):
        apply_repair(run, plan)
    assert read_tree(run.uri()) == before
