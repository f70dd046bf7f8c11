"""Under NCCL, the ranks plan their shards over a group on the CPU."""

from harness.jobs.cues import note
from harness.jobs.recipes import build, fsdp
from harness.second_device import as_under_nccl
from tests.hf.jobs import attempts


def test_no_save_or_resume_plans_over_a_group_for_gpus(job):
    def make(**settings):
        return build(**fsdp(2, "SHARDED_STATE_DICT"), **settings)

    def work():
        for stop_at in (5, None):
            with as_under_nccl() as on_the_default_group:
                attempts.attempt("sharded", make, stop_at)
            note("plans", on_the_default_group)

    saving, resuming = job.run(work).notes("plans", rank=0)
    assert 0 < len(saving) < len(resuming)
    assert not any(saving + resuming)
