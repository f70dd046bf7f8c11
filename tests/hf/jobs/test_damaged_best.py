"""A damaged best checkpoint costs only itself."""

import pytest
import ray.train
from transformers import AutoModelForCausalLM

from harness.jobs.cues import digest, note, wait_for_signal
from harness.jobs.job import Job
from harness.jobs.recipes import scored
from harness.jobs.worker import On, train
from ray_ckpt_bridge import RayTrainReportCallback, restore
from tests.hf.jobs.test_damage import flip, remove, truncate

SCORES = {2: 1.0, 4: 3.0, 6: 2.0, 8: 4.0, 10: 5.0, 12: 6.0}
RANKED = {"checkpoint_score_attribute": "eval_score", "checkpoint_score_order": "min"}


def work(*callbacks, scores=SCORES):
    trainer = scored(scores, load_best_model_at_end=True)
    noting = On("save", None, lambda control: note("saved", [trainer.state.global_step, digest(trainer.model)]))
    train(trainer, RayTrainReportCallback(background=False), noting, *callbacks)
    note("best", [trainer.state.best_model_checkpoint, trainer.state.best_metric])


@pytest.fixture(scope="module")
def stopped(cluster, s3, tmp_path_factory):
    def stop(control):
        ray.train.get_all_reported_checkpoints()
        raise RuntimeError("stopped on purpose")

    cluster.renew()
    job = Job(cluster, s3, tmp_path_factory.mktemp("best"))
    failed = job.fail(lambda: work(On("step_begin", 9, stop)), retention=RANKED)
    assert job.steps() == [2, 4, 6, 8]
    return job, dict(failed.notes("saved"))


@pytest.fixture
def weights_at(stopped, job):
    """By step, of a run that `job` now holds, with step 2 as its best."""
    job.copy_from(stopped[0])
    return stopped[1]


def best_in(result):
    with result.get_best_checkpoint("eval_score", "min").as_directory() as folder:
        return digest(AutoModelForCausalLM.from_pretrained(f"{folder}/checkpoint"))


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("harm", "path"), [(flip, "checkpoint/model.safetensors"), (truncate, "manifest.json"), (remove, "")]
)
def test_the_newest_resumes_and_the_best_intact_one_takes_its_place(job, weights_at, harm, path):
    damaged = job.store.get(2)
    harm(job.s3, job.key(2, path))

    done = job.run(work, prepare=True, retention={**RANKED, "num_to_keep": 1}, after=best_in)

    assert done.steps == [9, 10, 11, 12]
    assert done.weights == done.result["after"] == weights_at[6]
    assert done.notes("best") == [["out/checkpoint-6", 2.0]] * 2
    [warning] = done.lines("DAMAGED")
    assert damaged.uri in warning
    assert done.lines("Step 6, with eval_score 2.0, takes its place")
    assert damaged.name not in job.store.listed_by_ray()
    assert digest(AutoModelForCausalLM.from_pretrained(restore(job.uri, job.folder / "w", best=True))) == weights_at[6]
    assert job.local_folders() == [["checkpoint-12", "checkpoint-6"]] * 2


@pytest.mark.cluster
def test_damaged_runners_up_are_passed_over_and_a_later_step_can_beat_the_substitute(job, weights_at):
    for step in (2, 6, 4):
        flip(job.s3, job.key(step, "checkpoint/model.safetensors"))

    done = job.run(lambda: work(scores={10: 3.5}), retention=RANKED)

    assert len(done.lines("DAMAGED")) == 3
    assert done.lines("Step 8, with eval_score 4.0, takes its place")
    assert done.weights == dict(done.notes("saved"))[10]
    assert sorted(done.kept) == [8, 10, 12]


def test_a_best_that_is_damaged_while_training_goes_on_is_replaced_at_the_end(job):
    running = job.submit(lambda: work(On("step_begin", 11, lambda control: wait_for_signal("damaged"))))
    running.wait_for(lambda: running.notes("waiting"))
    flip(job.s3, job.key(2, "checkpoint/model.safetensors"))
    job.signal("damaged")

    assert running.succeeded().weights == dict(running.notes("saved"))[6]
    assert running.lines("DAMAGED")
    assert 2 not in running.kept
