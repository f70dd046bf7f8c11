"""The runs that commit bf25e56 stored part-way, continued by this code."""

import pytest

from tests.release.stored_runs import assert_resumes_on_ray

pytestmark = pytest.mark.cluster


def test_ddp_goes_on_with_its_extra_state_its_best_model_and_its_kept_checkpoint(jobs):
    done = assert_resumes_on_ray(job := jobs("trainer-ddp"))
    assert (done.kept, job.steps(), job.steps("incomplete")) == ([4], [4, 20], [])
    assert [found.step for found in job.store.kept()] == [6, 12, 18]


def test_sharded_fsdp_goes_on(jobs):
    assert assert_resumes_on_ray(jobs("trainer-fsdp")).kept == [20]


def test_zero3_goes_on(jobs):
    assert assert_resumes_on_ray(jobs("trainer-zero3")).kept == [20]
