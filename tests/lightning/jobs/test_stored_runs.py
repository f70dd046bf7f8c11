"""The run that commit bf25e56 stored part-way, continued by this code."""

import pytest

from tests.release.stored_runs import assert_resumes_on_ray

pytestmark = pytest.mark.cluster


def test_it_goes_on_to_the_weights_of_an_uninterrupted_run(jobs):
    assert sorted(assert_resumes_on_ray(jobs("lightning")).kept) == [4, 8, 12, 16, 20]
