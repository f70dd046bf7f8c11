"""Whatever worked with Ray's callback works the same with ours."""

import os
import pickle

import pytest
import ray.train
from ray.train.huggingface import transformers as rays

from harness.jobs.cues import digest, note, rank, wipe
from harness.jobs.recipes import build, scored
from harness.jobs.worker import On, crash_at, train, train_alone
from ray_ckpt_bridge import RayTrainReportCallback, prepare_trainer, restore


def contents(result):
    """The files of the last checkpoint, as Ray's own API downloads them."""
    with result.checkpoint.as_directory() as folder:
        paths = [os.path.join(at, name) for at, _, names in os.walk(folder) for name in names]
        with open(os.path.join(folder, "checkpoint/model.safetensors"), "rb") as weights:
            return sorted(os.path.relpath(path, folder) for path in paths), weights.read().hex()


def comparable(metrics):
    return {key: None if "runtime" in key or "per_second" in key else value for key, value in metrics.items()}


@pytest.mark.cluster
def test_results_files_and_weights_equal_those_under_rays_callback(jobs):
    retention = {"num_to_keep": 2, "checkpoint_score_attribute": "eval_score", "checkpoint_score_order": "min"}

    def under(callback, preparing, **settings):
        job = jobs()
        job.cluster.wipe()

        def work():
            train(scored({2: 3.0, 4: 1.0, 6: 2.0, 8: 4.0}, max_steps=8), callback, prepare=preparing)

        return job.run(work, retention=retention, after=contents, **settings)

    theirs = under(rays.RayTrainReportCallback(), rays.prepare_trainer)
    alone = under(pickle.loads(pickle.dumps(RayTrainReportCallback())), rays.prepare_trainer)
    prepared = under(rays.RayTrainReportCallback(), prepare_trainer, prepare=True)

    for ours in (alone, prepared):
        assert ours.weights == theirs.weights
        assert comparable(ours.result["metrics"]) == comparable(theirs.result["metrics"])
        assert [comparable(m) for _, m in ours.result["kept"]] == [comparable(m) for _, m in theirs.result["kept"]]
        assert (ours.kept, ours.job.steps()) == ([6, 4], [4, 6, 8])
        assert ours.result["checkpoint"] == ours.job.store.latest().name
        assert ours.result["after"] == [
            sorted([*theirs.result["after"][0], "manifest.json"]),
            theirs.result["after"][1],
        ]
        assert ours.log.count("Reporting training result") == theirs.log.count("Reporting training result")


@pytest.mark.cluster
def test_rays_recipe_resumes_with_a_subclass_that_skips_saves(job, uninterrupted):
    class EveryOther(RayTrainReportCallback):
        CHECKPOINT_NAME = "hf"

        def __init__(self):
            pass

        def on_save(self, args, state, control, **kwargs):
            if state.global_step % 4 == 0:
                super().on_save(args, state, control, **kwargs)

    def work():
        wipe()
        trainer, settle = build(save_steps=2), On("step_begin", 5, lambda _: ray.train.get_all_reported_checkpoints())
        callbacks = EveryOther(), settle, crash_at(7)
        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as folder:
                start = os.path.join(folder, EveryOther.CHECKPOINT_NAME)
                train(trainer, *callbacks, prepare=rays.prepare_trainer, resume_from_checkpoint=start)
        else:
            train(trainer, *callbacks, prepare=rays.prepare_trainer)

    done = job.run(work, max_failures=1)

    assert done.steps == [*range(1, 8), *range(5, 13)]
    assert done.weights == uninterrupted
    assert done.kept == [4, 8, 12]


@pytest.mark.cluster
def test_a_run_begun_with_rays_callback_continues_under_ours(job, uninterrupted):
    settle = On("step_begin", 5, lambda control: ray.train.get_all_reported_checkpoints())
    job.fail(lambda: train(build(), rays.RayTrainReportCallback(), settle, crash_at(6), prepare=rays.prepare_trainer))
    job.cluster.wipe()
    assert job.steps("unverified") == [4]

    done = job.run(lambda: train(build()))

    assert done.steps == list(range(5, 13))
    assert done.weights == uninterrupted
    assert done.lines("unverified")


def test_the_callback_alone_does_not_let_a_resume_drop_the_optimizer(begun):
    def work():
        start = restore(to="start", weights_only=True)
        train_alone(build(), resume_from_checkpoint=start)

    failed = begun.fail(work)
    assert "optimizer's state was not restored" in failed.error
    assert failed.steps == []


@pytest.mark.cluster
def test_starting_over_beside_commits_is_refused(begun):
    failed = begun.fail(lambda: train_alone(build()), max_failures=-1, retention={"num_to_keep": 1})
    assert "has a checkpoint of step 8" in failed.error
    assert (failed.steps, begun.steps()) == ([], [4, 8])


def test_the_callback_alone_gives_every_node_the_best_model(job):
    def work():
        trainer = scored({2: 1.0}, max_steps=6, load_best_model_at_end=True, save_total_limit=1)
        train_alone(trainer, On("step_end", 2, lambda _: note("expected", digest(trainer.model))))

    done = job.run(work)
    assert done.weights == done.expected


def test_what_prepare_trainer_does_with_the_callbacks_that_it_finds(job):
    class Theirs(rays.RayTrainReportCallback):
        pass

    def attempt(*callbacks):
        trainer = build(extras={"callbacks": list(callbacks)})
        try:
            assert prepare_trainer(prepare_trainer(trainer)) is trainer
        except ValueError as error:
            return str(error)
        return [type(each).__module__ for each in trainer.callback_handler.callbacks if "Report" in type(each).__name__]

    def work():
        if rank() == 0:
            for callbacks in ([], [rays.RayTrainReportCallback()], [Theirs()], [RayTrainReportCallback()] * 2):
                note("found", attempt(*callbacks))
            note("untouched", type(build()).train.__module__)

    done = job.run(work, workers=1)

    none, replaced, subclassed, doubled = done.notes("found")
    assert none == replaced == ["ray_ckpt_bridge.hf.callback"]
    assert "Make it extend ray_ckpt_bridge.RayTrainReportCallback" in subclassed
    assert "Add only one" in doubled
    assert done.notes("untouched") == ["transformers.trainer"]
