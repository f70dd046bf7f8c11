"""Kept copies: made by hand, as milestones and at the end of a stage, and what readers make of them."""

import pytest

from ray_ckpt_bridge import (
    CheckpointNotFoundError,
    CheckpointStore,
    ConfigurationError,
    DamagedCheckpointError,
    ResumeError,
)
from ray_ckpt_bridge.core.manifest import Manifest
from ray_ckpt_bridge.core.names import Claim
from ray_ckpt_bridge.store.copies import keeping
from ray_ckpt_bridge.store.records import claims, commit
from ray_ckpt_bridge.store.selection import ranking
from ray_ckpt_bridge.store.selection.choice import Choice
from ray_ckpt_bridge.store.transfer.remote import no_progress
from tests.store.conftest import open_run
from tests.store.saving import BLOCK, read_tree, save, tell_ray, trainer_files, upload_files


class Job:
    """Commits that follow one another, and retention by hand."""

    def __init__(self, run, scratch):
        self.run, self.scratch, self.claim = run, scratch, claims.take(run, "aaaa")
        self.store, self.listed, self.saves, self.parent = CheckpointStore.over(run), [], 0, None

    def save(self, step, files=None, **fields):
        self.saves += 1
        fields = {"parent": self.parent, **fields}
        self.parent = save(self.run, self.scratch, files, claim=self.claim, number=self.saves, step=step, **fields)
        self.listed.append(self.parent)
        tell_ray(self.run, self.listed)
        return self.parent

    def forget(self, names):
        self.listed = [name for name in self.listed if name not in names]
        tell_ray(self.run, self.listed) if self.listed else self.run.delete("checkpoint_manager_snapshot.json")

    def retire(self, *names):
        self.forget(names)
        for name in names:
            self.run.delete_folder(name)

    def first_stage(self):
        best = self.save(4, max_steps=12)
        self.save(8, max_steps=12, best_step=4, best_name=best)
        self.save(12, max_steps=12, best_step=4, best_name=best, finished=True)
        self.parent = None
        return [*self.listed]

    def resumes(self, stage=0):
        found = Choice(self.store, self.listed, stage=stage, to_train=True, first_start=False).next()
        return found and (found.step, found.kept)

    def kept(self):
        return [(found.kept, found.step) for found in self.store.kept() if found.usable]

    def flip(self, name):
        key = f"{name}/checkpoint/model.safetensors"
        data = self.run.read(key, 1 << 30)
        self.run.write(key, data[:-1] + bytes([data[-1] ^ 1]))


@pytest.fixture
def job(run, tmp_path):
    return Job(run, tmp_path)


@pytest.mark.parametrize("kind", ["boto3", "s3fs-as-is", "path"])
def test_a_kept_copy_outlives_its_original(kind, s3, tmp_path):
    any_run = open_run(kind, s3, tmp_path / "bucket")
    job, files = Job(any_run, tmp_path), trainer_files(1, BLOCK + 7) | {"sub/empty": b""}
    name = job.save(1, files)
    any_run.write(f"{name}/.next-steps-0.json.gz", b"record")
    copy = job.store.keep(job.store.get(1), " early/ ")
    job.save(2)
    job.retire(name)

    assert job.store.kept() == [copy] == [job.store.get(kept="early")] == [job.store.get(1)]
    assert [found.step for found in job.store.list()] == [2]
    assert read_tree(job.store.download(copy, tmp_path / "out")) == files
    assert any_run.children(copy.name) == [".next-steps-0.json.gz", "checkpoint", "manifest.json"]


def test_a_name_is_not_taken_from_another_checkpoint(job):
    job.save(1), job.save(2)
    job.store.keep(job.store.get(1), "good")
    with pytest.raises(ConfigurationError, match="Step 1 is already kept as 'good'"):
        job.store.keep(job.store.get(2), "good")
    for name in ("", "a/b", "..", 5, "a\nb", job.parent):
        with pytest.raises(ConfigurationError, match="cannot name a kept checkpoint"):
            job.store.keep(job.store.get(2), name)
    with pytest.raises(ConfigurationError, match=r"store\.get"):
        job.store.keep(2)
    assert job.kept() == [("good", 1)]


def test_keeping_again_repairs_the_copy_and_never_spoils_it(job):
    name = job.save(1)
    copy = job.store.keep(job.store.get(1))
    job.flip(copy.name)
    job.store.keep(job.store.get(1))
    job.flip(name)
    job.store.keep(job.store.get(1))
    assert job.store.verify(copy) == []


@pytest.mark.parametrize("size", [1000, BLOCK + 1])
def test_damage_is_not_kept(proxied, tmp_path, size):
    job = Job(proxied, tmp_path)
    job.flip(job.save(1, trainer_files(1, size)))
    with pytest.raises(DamagedCheckpointError, match=rf"{job.parent}/checkpoint/model.safetensors differs"):
        job.store.keep(job.store.get(1))
    assert proxied.walk("kept") == {}


def test_retention_during_the_copy_is_no_damage(job):
    old = job.save(1)
    job.save(2)
    with pytest.raises(CheckpointNotFoundError, match="deleted while it was being copied"):
        job.store.keep(job.store.get(1), progress=lambda size: job.retire(old))
    assert job.run.walk("kept") == {}


def test_a_milestone_is_copied_by_the_store_itself(proxied, proxy, tmp_path):
    job = Job(proxied, tmp_path)
    name = job.save(5, trainer_files(5, 2 * BLOCK + 1))
    proxy.log.clear()
    keeping.keep_milestone(job.store, name, 5, no_progress)
    assert proxy.requests("GET", "checkpoint/model.safetensors") == []
    proxy.log.clear()
    keeping.keep_milestone(job.store, name, 5, no_progress)
    assert proxy.requests("PUT") == []
    assert job.store.verify(job.store.get(kept="step-5")) == []


def test_milestones_are_the_first_commits_at_or_past_each_multiple(job):
    for step in (4, 8, 12, 16, 20, 24, 45):
        keeping.keep_milestone(job.store, job.save(step), 10, no_progress)
    for step in (1004, 1010):
        name = job.save(step, stage=1, parent=None, origin={"start": {"step": 1000}})
        keeping.keep_milestone(job.store, name, 10, no_progress)
    assert job.kept() == [("step-12", 12), ("step-20", 20), ("step-45", 45), ("stage-1-step-1010", 1010)]


def test_a_milestone_is_not_overwritten_where_train_v1_uses_a_name_again(job, tmp_path, caplog):
    for weights in (b"first", b"again"):
        job.run.delete_folder("checkpoint_000001")
        entries = upload_files(job.run, job.claim, "checkpoint_000001", tmp_path / "v1", {"model": weights})
        commit.commit(job.run, job.claim, "checkpoint_000001", Manifest(10, entries, parent="checkpoint_000000"))
        keeping.keep_milestone(job.store, "checkpoint_000001", 10, no_progress)
    assert read_tree(job.store.download(job.store.get(kept="step-10"), tmp_path / "out")) == {"model": b"first"}
    assert "Did not keep step 10" in caplog.text


def test_a_resume_takes_kept_copies_once_the_others_have_run_out(job):
    first, second = job.save(1), job.save(2)
    job.store.keep(job.store.get(2))
    job.retire(second)
    assert job.resumes() == (1, None)  # rolled back
    assert job.store.get(stage=0).step == 1
    job.run.write(f"{first}/manifest.json", b"{")
    assert job.resumes() == (2, "step-2")
    assert job.store.latest().kept == "step-2"


def test_a_new_attempt_outranks_kept_copies(job):
    job.claim = Claim(7, "other")
    name = job.save(1)
    job.store.keep(job.store.get(1))
    job.retire(name)
    assert claims.take(job.run, "aaaa").attempt == 8


def test_garbage_collection_leaves_a_copy_that_is_being_made(job):
    job.save(1)
    claims.take(job.run, "aaaa")
    copy = job.store.keep(job.store.get(1), progress=lambda size: job.store.collect_garbage())
    assert job.store.verify(copy) == []


def test_a_finished_stage_resumes_from_its_last_step_whatever_retention_spared(job):
    best, *others = job.first_stage()
    keeping.close_stage(job.store, 0, no_progress, None)
    assert job.resumes(1) is None
    job.save(4, stage=1)
    job.retire(*others)
    assert (job.resumes(0), job.resumes(1)) == ((12, "stage-0-last"), (4, None))

    job.retire(best)
    keeping.close_stage(job.store, 0, no_progress, None)
    assert job.kept() == [("stage-0-best", 4), ("stage-0-last", 12)]
    assert [found.kept for found in ranking.locate(job.store, 4, best, 0)] == ["stage-0-best"]
    assert job.store.get(best=True, stage=0).step == 4


def test_a_stage_that_was_not_kept_is_not_trained_again_in_silence(job):
    job.retire(*job.first_stage())
    job.save(4, stage=1)
    with pytest.raises(ResumeError, match="none of call 1"):
        job.resumes(0)


def test_a_kept_copy_of_a_later_stage_does_not_outlast_new_training_of_an_earlier_one(job):
    job.first_stage()
    name = job.save(4, stage=1)
    job.store.keep(job.store.latest())
    job.retire(name)
    assert job.resumes(1) == (4, "stage-1-step-4")
    job.save(16)
    assert job.resumes(1) is None


def test_under_a_ranking_the_finished_stage_leaves_rays_list(job):
    job.first_stage()
    for _ in range(2):
        keeping.close_stage(job.store, 0, no_progress, job.forget)
    assert job.store.list() == job.listed == []
    assert (job.resumes(0), job.resumes(1)) == ((12, "stage-0-last"), None)
    assert [job.store.verify(found) for found in job.store.kept()] == [[], []]


@pytest.mark.parametrize("obstacle", ["Ray keeps listing them", "the last is damaged", "the best is damaged"])
def test_a_stage_is_deleted_only_when_that_is_safe(job, obstacle):
    names = job.first_stage()
    if "damaged" in obstacle:
        job.flip(names[-1 if "last" in obstacle else 0])
    keeping.close_stage(job.store, 0, no_progress, job.forget if "damaged" in obstacle else lambda names: None)
    assert [found.name for found in job.store.list()] == names


def test_a_step_of_two_stages_needs_its_stage(job):
    first = job.first_stage()[0]
    second = job.save(4, stage=1)
    with pytest.raises(ConfigurationError, match=rf"stage 0 \({first}\), stage 1 \({second}\)"):
        job.store.get(4)
    assert [job.store.get(4, stage=stage).name for stage in (0, " 1")] == [first, second]
    assert (job.store.get(8).stage, job.store.get(stage=0).step) == (0, 12)
    with pytest.raises(CheckpointNotFoundError, match="counted from 0: 0, 1"):
        job.store.get(stage=2)

    job.save(8, stage=1)
    job.run.delete(f"{second}/manifest.json")
    assert job.store.get(4, stage=1).status == "damaged"
