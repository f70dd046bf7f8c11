"""Lightning on real workers that share no disk, against Lightning alone."""

import time

import pytest
import ray
from safetensors.torch import load_file

from harness.jobs import cues
from harness.jobs.cues import die, first_time, node_number, note, rank, wait_for_signal
from harness.jobs.lightning_recipes import RECIPES, Net, Steps, build, fit, pl
from ray_ckpt_bridge import restore
from ray_ckpt_bridge.lightning import RayTrainReportCallback
from tests.lightning.jobs import cases


def note_plain(strategy="ddp", **settings):
    if first_time("plain"):
        note("expected", fit(build(strategy, **settings)))


@pytest.mark.parametrize(
    ("strategy", "layout", "workers"),
    [
        pytest.param("ddp", "lightning-ddp", 3, marks=pytest.mark.cluster),  # where the order of DDP's sums matters
        ("fsdp-full", "lightning-fsdp-full", 2),
        ("fsdp-sharded", "lightning-fsdp-sharded", 2),
        ("deepspeed", "lightning-zero3", 2),
    ],
)
def test_a_killed_job_resumes_exactly_within_an_epoch_and_at_its_end(job, tmp_path, strategy, layout, workers):
    epoch = {2: 3, 3: 2}[workers]
    within, end = epoch + 1, 3 * epoch  # the steps of the saves that are resumed

    def crash(done):
        if done - 1 in (end, within) and rank() == 1 and first_time(f"crash{done}"):
            cues.wait_for_record(done - 1)
            die()

    def work():
        note_plain(strategy, max_epochs=4)
        cues.wipe()

        class Chosen(pl.Callback):
            def on_train_end(self, trainer, module):
                state = cues.whole_state(trainer.strategy.model if "fsdp" in strategy else module)
                note("bias", state["layers.0.bias"].tolist())

        ours = RayTrainReportCallback(checkpoint_frequency=3, every_n_train_steps=within)
        note("weights", fit(build(strategy, Steps(crash), Chosen(), ours, max_epochs=4)))

    done = job.run(work, max_failures=2, workers=workers, per_node=workers - 1)

    assert done.notes("step", rank=1) == sorted([*range(1, 4 * epoch + 1), end + 1, within + 1])
    assert done.weights == done.expected
    assert len(done.lines("repeated exactly")) == 2
    assert done.lines("WARNING") == done.lines("Training waits") == job.damage() == []
    assert job.store.latest().contents.layout == layout

    folder = restore(job.uri, tmp_path / "model", weights_only=True)
    if strategy in ("ddp", "fsdp-full"):
        weights = Net.load_from_checkpoint(f"{folder}/checkpoint.ckpt").state_dict()
    else:
        weights = load_file(f"{folder}/model.safetensors")
    assert weights["layers.0.bias"].tolist() == done.notes("bias")[0]
    assert weights.keys() == Net().state_dict().keys()


def test_every_kind_of_state_resumes_exactly_from_another_checkpoint(job):
    def work():
        for name, case in cases.CASES.items():
            cases.resume_at_each(name, **case)

    done = job.run(work)

    assert {name: len({*done.notes(name, rank=0)[0]}) for name in cases.CASES} == dict.fromkeys(cases.CASES, 1)
    assert len(done.lines("repeated exactly")) == sum(len(case["at"]) for case in cases.CASES.values())
    assert done.lines("WARNING") == []


@pytest.mark.cluster
def test_a_preemption_repeats_no_step_from_before_its_notice(job):
    def before_step(done):
        time.sleep(0.3 if done < 7 and first_time(f"slow{done}") else 0)
        if done in (1, 7):
            wait_for_signal(str(done))

    def work():
        note("node", [ray.get_runtime_context().get_node_id(), node_number()])
        note_plain(max_steps=8)
        RECIPES["ddp"](8, 100, before_step)

    running = job.submit(work, max_failures=1)
    saved = running.preempt(notice="1", loss="7")

    assert running.succeeded().weights == running.expected
    assert running.notes("step", rank=1) == [*range(1, 8), *range(saved + 1, 9)]
