"""A Trainer's resume compares its first steps with their first run."""

import itertools

import pytest
import torch
from transformers import Trainer, default_data_collator

from harness.jobs.cues import die, first_time, note, rank, wait_for_record
from harness.jobs.recipes import build
from harness.jobs.worker import On, train
from ray_ckpt_bridge import RayTrainReportCallback, ResumeError


def in_data(count):
    def collate(rows):
        batch = default_data_collator(rows)
        return {**batch, "input_ids": batch["input_ids"].roll(next(count) % 5 * rank(), 1)}

    return build(extras={"data_collator": collate}), []


def in_loss(count):
    class Annealed(Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * (1 + rank() * next(count) / 100)

    return build(kind=Annealed), []


def in_update(count):
    def decay(control):
        factor = 1 - next(count) / 50
        for weight in trainer.model.parameters():
            weight.data.mul_(factor)

    trainer = build()
    return trainer, [On("step_end", None, decay)]


def stop_after_step_7(action):
    def stop(control):
        wait_for_record(4, steps=3)
        torch.distributed.barrier()
        action()

    return On("step_begin", 7, stop)


def test_a_counter_in_a_closure_is_found_out_on_its_rank_and_can_be_made_an_error(job):
    """Each kind trains past step 7, fails, and comes back with a new counter. Then the next is a stage of its own."""

    def fail():
        raise InterruptedError

    def work():
        for make in (in_data, in_loss, in_update):
            for reaction, stops in (("warn", [stop_after_step_7(fail)]), ("raise", []), ("warn", [])):
                trainer, callbacks = make(itertools.count())
                try:
                    train(trainer, RayTrainReportCallback(on_divergence=reaction), *callbacks, *stops)
                except ResumeError as error:
                    note("error", str(error))
                except InterruptedError:
                    pass

    done = job.run(work)

    expected = ["on rank 1, first in its data", "on rank 1, first in its loss", "on rank 0, 1, first in its update"]
    warnings = done.lines("WARNING: The resumed run diverged")
    for index, words in enumerate(expected):
        assert all(f"at step 5, {words}" in done.notes("error", rank)[index] for rank in (0, 1))
        assert all(f"at step 5, {words}" in line for line in warnings[2 * index : 2 * index + 2])
    assert len(warnings) == 6
    assert done.lines("repeated exactly") == []


@pytest.mark.quick
def test_an_exact_resume_says_so_and_a_record_that_cannot_be_stored_fails_nothing(job, proxy, uninterrupted):
    refusal = proxy.inject("403", "PUT", "step00000008", when=lambda request: ".next-steps" in request.path, times=None)

    def work():
        stops = [stop_after_step_7(die)] if first_time("stop") else []
        train(build(), RayTrainReportCallback(on_divergence="raise"), *stops)

    done = job.run(work, max_failures=1)

    assert done.weights == uninterrupted
    assert done.lines("Steps 5 to 7 repeated exactly")
    assert done.lines("WARNING") == job.damage() == []
    assert refusal.hits
    assert {request.path.rpartition("_step")[2][:8] for request in proxy.requests("PUT", ".next-steps")} == {
        "00000004",
        "00000008",
    }


def test_a_job_that_was_changed_on_purpose_is_not_compared(begun):
    done = begun.run(lambda: train(build(max_steps=10), RayTrainReportCallback(on_divergence="raise")))
    assert done.lines("nothing to be compared with: max_steps changed")
