"""What needs several ranks. tests/cluster/test_credentials.py has the rest."""

import json

from harness.jobs import cues
from harness.jobs.lightning_recipes import Net, Steps, build, fit
from ray_ckpt_bridge import Checkpointer
from ray_ckpt_bridge.lightning import RayTrainReportCallback

SECRET = "s3cr3t-value"


class Tuned(Net):
    def __init__(self, hf_token=SECRET):
        super().__init__()
        self.save_hyperparameters()


def test_none_is_stored_from_any_disk_or_shard_and_the_job_resumes(job):

    def crash(done):
        if done == 3 and cues.rank() == 1 and cues.first_time("crash"):
            cues.wait_for_record(2)
            cues.die()

    def work():
        with Checkpointer("loop") as saves:
            if not saves.resume():
                with saves.writing(1) as folder:  # both disks hold this file, and a loop's must be equal
                    (folder / "args.json").write_text(json.dumps({"hf_token": SECRET}))
        for strategy in ("fsdp-full", "fsdp-sharded"):
            fit(build(strategy, RayTrainReportCallback(), max_steps=1, default_root_dir=strategy), Tuned)
        trainer = build(
            "zero2", Steps(crash), RayTrainReportCallback(None, False, 9, every_n_train_steps=2), max_steps=4
        )
        trainer.strategy.config["comet"] = {"enabled": False, "api_key": f"comet-{SECRET}"}
        fit(trainer, Tuned)

    done = job.run(work, max_failures=1)

    assert [key for key in job.s3.keys(job.prefix) if SECRET.encode() in job.s3.read(key)] == []
    assert (job.steps(), job.damage()) == ([1, 1, 1, 2, 4], [])
    assert len(done.lines("The credentials in the hyperparameters")) == 2  # once in each attempt
    assert done.lines("repeated exactly") and done.lines("Training waits") == []
