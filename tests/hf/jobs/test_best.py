"""The best model, early stopping, and the end of a run."""

import pytest
from transformers import AutoModelForCausalLM, EarlyStoppingCallback

from harness.jobs.cues import digest, note, wipe
from harness.jobs.recipes import build, fsdp, scored, zero
from harness.jobs.worker import On, crash_at, train
from ray_ckpt_bridge import export, restore

BY_SCORE = {"checkpoint_score_attribute": "eval_score", "checkpoint_score_order": "min"}


def noting_weights(trainer, step):
    return On("save", step, lambda control: note("expected", digest(trainer.model)))


LAYOUTS = {"ddp": dict, "fsdp2": lambda: fsdp(2, "SHARDED_STATE_DICT"), "zero2": lambda: zero(2)}


@pytest.mark.cluster
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_rank_ends_with_the_best_weights_after_a_restart_on_empty_disks(job, name):
    layout = LAYOUTS[name]

    def work():
        wipe()
        trainer = scored({2: 1.0, 6: 1.0}, max_steps=8, load_best_model_at_end=True, save_total_limit=1, **layout())
        train(trainer, noting_weights(trainer, 2), crash_at(5, committed=4))

    done = job.submit(work, max_failures=1, retention={**BY_SCORE, "num_to_keep": 1}).succeeded(timeout=800)

    assert len(done.notes("weights")) == 2
    assert done.weights == done.expected
    assert job.steps() == [2, 8]  # step 6 only tied
    assert job.store.best().step == 2
    assert job.local_folders() == [["checkpoint-2", "checkpoint-8"]] * 2


def test_early_stopping_ends_a_resumed_run_at_the_same_step_and_the_model_is_exported(job):
    def work():
        wipe()
        trainer = scored({2: 2.0, 4: 1.0}, load_best_model_at_end=True, eval_on_start=True)
        stopping = EarlyStoppingCallback(early_stopping_patience=3)
        train(trainer, stopping, noting_weights(trainer, 4), crash_at(9, committed=8))
        trainer.save_model()
        note("export", export("out"))

    done = job.run(work, max_failures=1)
    assert done.steps == [*range(1, 10), 9, 10]
    assert done.weights == done.expected

    again = job.run(work)
    assert again.steps == []
    assert again.weights == done.expected

    exports = job.store.export("model").list()
    assert [found.uri for found in exports] == done.notes("export")[:1] == again.notes("export")[:1]
    assert not any("checkpoint-" in entry.path or "ray-ckpt" in entry.path for entry in exports[0].contents.files)
    for choice in ({"export": "model"}, {"best": True}, {"step": 4}):
        folder = restore(job.uri, job.folder / "model", weights_only=True, overwrite=True, **choice)
        assert digest(AutoModelForCausalLM.from_pretrained(folder)) == done.expected


def test_saving_only_the_best(job):
    def work():
        wipe()
        trainer = scored({2: 3.0, 4: 2.0, 10: 1.0}, save_strategy="best", load_best_model_at_end=True)
        train(trainer, noting_weights(trainer, 10), crash_at(7, committed=4))

    def plain():
        trainer = scored({2: 3.0, 4: 2.0, 10: 1.0}, save_strategy="best")
        train(trainer, noting_weights(trainer, 10), prepare=None)

    done = job.run(work, max_failures=1)

    assert job.steps() == [2, 4, 10]
    assert done.weights == done.expected == job.run(plain).expected


@pytest.mark.cluster
def test_a_checkpoint_is_never_ranked_on_another_steps_score(job):
    done = job.run(
        lambda: train(scored({2: 1.0, 6: 2.0, 12: 3.0}, save_steps=3)), retention={**BY_SCORE, "num_to_keep": 1}
    )
    assert job.steps() == [6, 12]
    assert done.lines("saved without being evaluated")


@pytest.mark.cluster
def test_retention_that_could_drop_the_best_is_refused_at_start(job):
    failed = job.fail(lambda: train(scored({}, load_best_model_at_end=True)), retention={"num_to_keep": 2})
    assert "checkpoint_score_attribute='eval_score'" in failed.error
    assert failed.steps == []


def test_an_export_with_no_weights_is_refused(job):
    def work():
        train(build(max_steps=1))
        export("out")

    assert "Call trainer.save_model(folder)" in job.fail(work).error
    assert job.store.exports() == []
