"""The one rule of resuming, on real workers whose nodes share no disk."""

import pytest

from tests.jobs.recipes import build
from tests.jobs.worker import crash_at, train


def test_a_resubmitted_job_ends_as_if_never_killed(job, jobs):
    four = {"workers": 4, "per_node": 2}
    expected = jobs().run(lambda: train(build(), prepare=None), **four).weights
    job.cluster.wipe()

    def work():
        train(build(), crash_at(6, committed=4))

    job.fail(work, **four)
    job.cluster.wipe()
    again = job.run(work, **four)

    assert again.notes("step", rank=0) == list(range(5, 13))
    assert again.weights == expected
    assert "DistributedDataParallel" in again.notes("wrapper")[0]
