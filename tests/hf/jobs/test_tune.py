"""A TorchTrainer launched from a Tune trial."""

import pytest
import ray.tune

from harness.jobs.cues import wipe
from harness.jobs.recipes import build
from harness.jobs.worker import crash_at, train

pytestmark = pytest.mark.cluster


def test_a_trial_saves_and_resumes(job, uninterrupted):
    folder = str(job.folder)

    def launch(make_trainer):
        def trial(config):
            ray.tune.report(make_trainer().fit().metrics)

        tuner = ray.tune.Tuner(
            ray.tune.with_resources(trial, {"CPU": 0.1}), run_config=ray.tune.RunConfig(storage_path=folder, verbose=0)
        )
        [result] = tuner.fit()
        assert result.metrics["step"] == 12, result

    done = job.run(lambda: (wipe(), train(build(), crash_at(6, committed=4))), launch=launch, max_failures=1)

    assert done.weights == uninterrupted
    assert job.steps() == [4, 8, 12]
