"""Settings under which a resume may not be exact. Either it is, or a warning says so."""

import logging
from functools import partial
from logging.handlers import BufferingHandler

from harness.jobs.cues import digest, note
from harness.jobs.data_recipes import masking, recipe
from harness.jobs.recipes import build
from harness.jobs.resizing import by_step, noting_rows, steady
from tests.hf.jobs.attempts import SHORT, attempt, begin

ANY_ORDER = {"dataloader_num_workers": 1, "dataloader_in_order": False}


def resume(name, make):
    """Notes the final weights, and what was warned of."""
    handler, logger = BufferingHandler(capacity=100), logging.getLogger("ray_ckpt_bridge")
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    trainer = attempt(name, make)
    logger.removeHandler(handler)
    note("resumed", [name, digest(trainer.model)])
    note("warned", [name, "\n".join(record.getMessage() for record in handler.buffer)])


def test_a_resume_is_exact_or_warns(job):
    cases = {
        "any order": recipe(**ANY_ORDER),
        "any order, with draws in a worker": recipe(extras=masking, **ANY_ORDER),
        "no skipping": recipe(ignore_data_skip=True),
        "fewer loader workers": recipe(dataloader_num_workers=1),
        "fewer loader workers, with draws": recipe(extras=masking, dataloader_num_workers=1),
    }

    def work():
        begin(cases)
        for name, make in cases.items():
            resume(name, partial(make, dataloader_num_workers=0) if name.startswith("fewer") else make)

    done = job.run(work, workers=1)

    plain, resumed, warned = (dict(done.notes(kind)) for kind in ("plain", "resumed", "warned"))
    exact = [name for name in cases if resumed[name] == plain[name]]
    assert exact == ["any order", "fewer loader workers"]
    assert warned["any order"] == ""
    assert "diverged" in warned["any order, with draws in a worker"]
    assert "the epoch starts over" in warned["no skipping"]
    assert "draws random numbers" in warned["fewer loader workers, with draws"]


def test_a_static_graph_on_three_ranks_warns(job):
    def work():
        make = partial(build, ddp_static_graph=True, gradient_accumulation_steps=1)
        attempt("static", make, stop_at=5)
        resume("static", make)

    assert "in another order" in dict(job.run(work, workers=3, per_node=2).notes("warned", rank=0))["static"]


def test_a_resize_trains_the_same_rows_or_warns(job):
    cases = {
        "unseeded": {"accelerator_config": {"use_seedable_sampler": False}},
        "split batches": {"accelerator_config": {"split_batches": True}},
        "found batch size": {"auto_find_batch_size": True},
        "no skipping": {"ignore_data_skip": True},
    }

    def make(name, kind, **changes):
        return noting_rows(steady(eval_strategy="no", save_steps=3, **cases[name], **changes), f"{name} {kind}")

    def on_two():
        for name in cases:
            make(name, "plain", **SHORT, save_strategy="no").train()
            attempt(name, partial(make, name, "first"), stop_at=5)

    def on_one():
        for name in cases:
            resume(name, partial(make, name, "resized"))

    before, after = job.run(on_two), job.run(on_one, workers=1)

    for name, warned in after.notes("warned"):
        plain, resized = by_step(before.notes(f"{name} plain")), by_step(after.notes(f"{name} resized"))
        assert list(resized) == [4, 5, 6, 7, 8]
        assert resized.items() <= plain.items() or "repeated or skipped" in warned, name
    assert len(after.notes("warned")) == len(cases)
