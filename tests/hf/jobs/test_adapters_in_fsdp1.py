"""Under FSDP1, PEFT loads an adapter without checking that any weight arrives, and from 0.20 on none does."""

from unittest.mock import patch

import pytest

from harness.jobs.cues import digest, note, wipe
from harness.jobs.recipes import build, fsdp, lora, scored
from harness.jobs.worker import On, crash_at, note_uninterrupted, train, train_alone
from ray_ckpt_bridge import ConfigurationError


def adapted(make=build, *arguments, **changes):
    return make(*arguments, model=lora(), **fsdp(1, "FULL_STATE_DICT"), **changes)


def test_a_resume_is_exact_and_the_best_model_is_loaded(job):
    def make(**changes):
        return adapted(scored, {4: 1.0}, **changes)

    def work():
        note_uninterrupted(make)
        wipe()
        trainer = make(load_best_model_at_end=True)
        best = On("step_end", 4, lambda _: note("best", digest(trainer.model)))
        last = On("step_end", 12, lambda _: note("last", digest(trainer.model)))
        train(trainer, best, last, crash_at(9, committed=8))

    done = job.run(work, max_failures=1)

    assert done.notes("last") == [done.expected] * 2
    assert done.notes("best") == [done.weights] * 2 != done.notes("last")
    assert done.lines("WARNING") == []


def test_the_callback_alone_and_a_prepared_trainer_refuse_a_load_that_leaves_weights_out(job):
    def work():
        trained = digest(train_alone(adapted(max_steps=4, output_dir=shared)).model)
        plain = adapted()
        loaded = On("step_begin", 4, lambda _: note("lost", digest(plain.model) != trained))
        train(plain, loaded, prepare=None, resume_from_checkpoint=f"{shared}/checkpoint-4")
        with pytest.raises(ConfigurationError, match="this PEFT loads no saved adapter"):
            train_alone(adapted(), resume_from_checkpoint=f"{shared}/checkpoint-4")
        with patch("peft.set_peft_model_state_dict", lambda model, *_, **__: model.load_state_dict({}, strict=False)):
            train(adapted(), resume_from_checkpoint=f"{shared}/checkpoint-4")

    shared = str(job.folder / "shared")
    failed = job.fail(work)

    assert failed.notes("lost") == [True, True], "PEFT is mended: give LOSES_AN_ADAPTER an upper bound"
    assert "did not restore these trainable weights: base_model.model.transformer.h.0.attn" in failed.error
