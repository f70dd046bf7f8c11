"""A checkpoint that was copied in from another run never outranks what this run saves afterwards."""

import pytest

from ray_ckpt_bridge import CheckpointStore, ResumeError, SupersededError
from ray_ckpt_bridge.core.names import Claim, SaveName
from ray_ckpt_bridge.store.records import claims
from ray_ckpt_bridge.store.selection.choice import Choice
from tests.store.conftest import open_run
from tests.store.saving import save


@pytest.fixture(params=["path", pytest.param("boto3", marks=pytest.mark.slow)])
def run(request, s3, tmp_path):
    return open_run(request.param, s3, tmp_path / "bucket")


def copy_in(run, tmp_path, parent_folder=""):
    """Step 8 of another run's third attempt, without that run's claims."""
    other = CheckpointStore(tmp_path / "other").remote
    name = save(other, tmp_path, claim=Claim(3, "zzzz"), step=8, parent_folder=parent_folder)
    for path in other.walk(name):
        run.write(f"{name}/{path}", other.read(f"{name}/{path}", 1 << 20))


@pytest.mark.parametrize("folder", ["", "exports/model/"])
@pytest.mark.parametrize("when", ["before the first start", "between two starts", "while it runs"])
def test_later_saves_are_newer(when, folder, run, store, tmp_path):
    def newest():
        where = store.export() if folder else store
        assert where.latest().name == where.list()[-1].name == Choice(where, []).next().name
        return where.latest().step

    claim = None
    if when != "before the first start":
        claim = claims.take(run, "aaaa")
        save(run, tmp_path, claim=claim, step=4, parent_folder=folder)
    copy_in(run, tmp_path, folder)
    assert newest() == 8
    claim = claim if when == "while it runs" else claims.take(run, "aaaa")
    save(run, tmp_path, claim=claim, number=2, step=24, parent_folder=folder)
    assert newest() == 24
    save(run, tmp_path, step=28, parent_folder=folder)
    assert newest() == 28


def test_a_copy_fences_nobody_and_a_newer_job_still_does(run, tmp_path):
    first = claims.take(run, "aaaa")
    copy_in(run, tmp_path)
    claims.check(run, first)
    claims.take(run, "bbbb")
    with pytest.raises(SupersededError):
        save(run, tmp_path, claim=first)
    with pytest.raises(SupersededError):
        claims.take(run, "aaaa")


@pytest.mark.parametrize("attempt", [1, 3])
def test_a_copy_in_progress_is_no_garbage(attempt, run, store):
    ours = SaveName(claims.take(run, "aaaa"), 1, 1)
    for name in (ours, SaveName(Claim(attempt, "zzzz"), 1, 8)):
        run.write(f"{name}/checkpoint/x", b"1")
    claims.take(run, "aaaa")
    assert list(store.collect_garbage().folders) == [str(ours)]


def test_a_first_start_beside_a_copied_export_is_still_a_first_start(run, store, tmp_path):
    copy_in(run, tmp_path, "exports/model/")
    run.write("checkpoint_2026-01-02_03-04-05.6/own.txt", b"x")

    def start():
        first = claims.take(run, "aaaa").attempt == 1
        return Choice(store, ["checkpoint_2026-01-02_03-04-05.6"], to_train=True, first_start=first).next()

    assert start() is None
    with pytest.raises(ResumeError):
        start()
