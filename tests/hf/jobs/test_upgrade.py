"""A run that the released version began, continued by this one."""

import os

import pytest
from transformers import AutoModelForCausalLM

import ray_ckpt_bridge
from harness.cluster import ROOT
from harness.jobs.cues import digest, note, wait_for_commit
from harness.jobs.recipes import scored
from harness.jobs.worker import On, note_uninterrupted, train
from tests.release.installing import install_release

pytestmark = pytest.mark.cluster

SCORES = {2: 2.0, 4: 1.0}
BY_SCORE = {"checkpoint_score_attribute": "eval_score", "checkpoint_score_order": "min", "num_to_keep": 1}


def begin():
    def export_and_stop(control):
        wait_for_commit(6)
        trainer.save_model("early")
        ray_ckpt_bridge.export("early")
        note("exported", digest(trainer.model))
        raise RuntimeError("stopped on purpose")

    note("package", ray_ckpt_bridge.__file__)
    trainer = scored(SCORES, load_best_model_at_end=True)
    train(trainer, On("save", 4, lambda _: note("best", digest(trainer.model))), On("step_begin", 6, export_and_stop))


def finish():
    note("package", ray_ckpt_bridge.__file__)
    note_uninterrupted(lambda: scored(SCORES))
    trainer = scored(SCORES, load_best_model_at_end=True)
    train(trainer, On("save", 12, lambda _: note("last", digest(trainer.model))))


def test_a_run_of_the_release_resumes_exactly_with_its_best_model_and_its_export(job, tmp_path, monkeypatch):
    site = install_release(tmp_path / "release")
    path = f"{site}{os.pathsep}{job.cluster.env['PYTHONPATH']}"
    with monkeypatch.context() as patch:
        patch.setitem(job.cluster.env, "PYTHONPATH", path)  # for the driver
        begun = job.fail(begin, prepare=True, retention=BY_SCORE, runtime_env={"env_vars": {"PYTHONPATH": path}})
    assert "stopped on purpose" in begun.error
    assert begun.notes("package") == [str(site / "ray_ckpt_bridge/__init__.py")] * 2
    [best], [exported] = set(begun.notes("best")), set(begun.notes("exported"))

    job.cluster.wipe()
    done = job.run(finish, prepare=True, retention=BY_SCORE)

    assert done.notes("package") == [str(ROOT / "ray_ckpt_bridge/__init__.py")] * 2
    assert done.steps == [*range(7, 13)]
    assert done.notes("last") == [done.expected] * 2
    assert done.weights == best != done.expected
    assert done.lines("WARNING") == []
    assert job.damage() == []
    for choice, weights in (({"best": True}, best), ({"export": "model"}, exported)):
        folder = ray_ckpt_bridge.restore(job.uri, tmp_path / next(iter(choice)), weights_only=True, **choice)
        assert digest(AutoModelForCausalLM.from_pretrained(folder)) == weights
