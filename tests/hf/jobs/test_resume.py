"""The one rule of resuming, on real workers whose nodes share no disk."""

from pathlib import Path

import pytest
import ray.train
from pyarrow.fs import S3FileSystem
from safetensors.torch import load_file, save_file
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from harness.jobs.cues import note, wipe
from harness.jobs.recipes import build, gpt2, rows
from harness.jobs.worker import crash_at, note_uninterrupted, train, train_alone
from ray_ckpt_bridge import restore

FOUR = {"workers": 4, "per_node": 2}


def test_a_resubmitted_job_ends_as_if_never_killed_and_each_node_downloads_once(job, jobs, proxy):
    expected = jobs().run(lambda: train(build(), prepare=None), **FOUR).weights
    job.cluster.wipe()

    def work():
        train(build(), crash_at(6, committed=4))

    job.fail(work, **FOUR)
    job.cluster.wipe()
    again = job.run(work, **FOUR)

    assert again.steps == list(range(5, 13))
    assert again.weights == expected
    assert "DistributedDataParallel" in again.notes("wrapper")[0]
    assert sum(request.bytes_out for request in proxy.requests("GET", "/checkpoint/")) == 2 * job.store.get(4).size
    [line] = again.lines("Resuming")
    assert job.store.get(4).uri in line
    assert "newest intact" in line
    assert again.lines("WARNING") == []


@pytest.mark.cluster
def test_ray_restarts_the_workers_and_files_still_on_disk_are_not_downloaded(job, proxy):
    def trainer():
        return build(save_strategy="epoch", num_train_epochs=3, max_steps=-1)

    def work():
        note_uninterrupted(trainer)
        train(trainer(), crash_at(8, committed=6), crash_at(9))

    done = job.run(work, max_failures=2)

    assert done.weights == done.expected
    first, second = done.lines("Resuming from step 6")
    assert "Downloaded 0 B" not in first  # the second node had only its own rank's file
    assert "Downloaded 0 B" in second
    assert len(proxy.requests("GET", "optimizer.pt")) <= 2


def test_three_ranks_sum_their_gradients_in_the_same_order_after_a_resume(job, jobs):
    def trainer():
        return build(model=gpt2(width=64, layers=2), ddp_find_unused_parameters=False, max_steps=8, save_steps=3)

    three = {"workers": 3, "per_node": 2}
    expected = jobs().run(lambda: train(trainer(), prepare=None), **three).weights
    done = job.run(lambda: (wipe(), train(trainer(), crash_at(4, committed=3))), max_failures=1, **three)

    assert done.steps == [1, 2, 3, 4, 4, 5, 6, 7, 8]
    assert done.weights == expected
    assert done.lines("WARNING") == []


def test_the_runs_own_checkpoint_wins_and_a_finished_run_takes_no_step_unless_made_longer(begun, uninterrupted):
    older = begun.store.get(4).uri
    done = begun.run(lambda: train(build(), resume_from_checkpoint=older))
    assert done.steps == [9, 10, 11, 12]
    assert done.lines(f"`ray-ckpt rollback {begun.store.uri} --to 4 --yes`")

    begun.cluster.wipe()
    again = begun.run(lambda: train(build(), resume_from_checkpoint=True))
    assert again.steps == []
    assert again.weights == uninterrupted
    assert again.kept == begun.steps() == [4, 8, 12]

    longer = begun.run(lambda: train(build(max_steps=14)))
    assert longer.steps == [13, 14]
    assert longer.lines("max_steps 12 -> 14")


@pytest.mark.parametrize("form", ["uri", "checkpoint", "folder"])
def test_a_new_run_rolls_back_to_an_older_checkpoint(begun, jobs, uninterrupted, form):
    older, endpoint = begun.store.get(4).uri, begun.s3.endpoint

    def work():
        filesystem = S3FileSystem(endpoint_override=endpoint, region="us-east-1")
        start = {
            "uri": lambda: f" {older.replace('s3:', 'S3:')}/\n",
            "checkpoint": lambda: ray.train.Checkpoint(older.removeprefix("s3://"), filesystem),
            "folder": lambda: restore(older),
        }
        train(build(), resume_from_checkpoint=start[form]())

    done = jobs().run(work)

    assert done.steps == list(range(5, 13))
    assert done.weights == uninterrupted


@pytest.mark.cluster
def test_the_callback_alone_resumes_through_restore(job, uninterrupted):
    def work():
        start = restore()
        note("start", start is not None)
        train_alone(build(), crash_at(9), resume_from_checkpoint=start)

    done = job.run(work, max_failures=1)

    assert done.notes("start", rank=0) == [False, True]
    assert done.steps == [*range(1, 10), *range(9, 13)]
    assert done.weights == uninterrupted


def test_two_train_calls_do_not_mix(job, jobs):
    def both(prepare, *callbacks):
        first = train(build(max_steps=5), **prepare)
        train(build(model=first.model, data=rows(seed=5), max_steps=8, save_steps=2), *callbacks, **prepare)

    expected = jobs().run(lambda: both({"prepare": None})).notes("weights", rank=0)
    done = job.run(lambda: (wipe(), both({}, crash_at(3, committed=2))), max_failures=1)

    assert done.steps == [1, 2, 3, 4, 5, 1, 2, 3, 3, 4, 5, 6, 7, 8]
    assert done.notes("weights", rank=0) == [expected[0], *expected]
    assert [found.contents.stage for found in job.store.list()] == [0, 0, 1, 1, 1, 1]


class Counting(TrainerCallback, ExportableState):
    count = 0

    def on_step_end(self, args, state, control, **kwargs):
        self.count += 1

    def state(self):
        return {"args": {}, "attributes": {"count": self.count}}


class Newcomer(Counting):
    pass


def test_callback_state_comes_back_into_the_users_own_instances(job):
    def work():
        counting = Counting()
        late = [] if not restore() else [Newcomer()]
        train(build(), counting, *late, crash_at(6, committed=4))
        note("count", counting.count)

    assert job.run(work, max_failures=1).notes("count") == [12, 12]


def test_a_folder_that_would_restore_only_part_of_the_state_is_an_error(begun, jobs):
    older = begun.store.get(4).uri

    def without(name, edit):
        folder = Path(restore(older, f"start-{name}"))
        edit(folder)
        try:
            train(build(), resume_from_checkpoint=folder)
        except Exception as error:
            note(name, f"{type(error).__name__}: {error}")

    def drop_a_weight(folder):
        weights = load_file(folder / "model.safetensors")
        del weights["transformer.ln_f.bias"]
        save_file({name: weight.clone() for name, weight in weights.items()}, folder / "model.safetensors")

    def work():
        without("weight", drop_a_weight)
        without("optimizer", lambda folder: (folder / "scheduler.pt").unlink())

    done = jobs().run(work)

    assert [error.startswith("ResumeError") and "ln_f.bias" in error for error in done.notes("weight")] == [True] * 2
    assert ["optimizer's state was not restored" in error for error in done.notes("optimizer")] == [True] * 2
    assert done.steps == []


def test_a_step_save_at_an_epochs_end_waits_for_that_epochs_evaluation(job):
    def trainer():
        return build(eval_strategy="epoch", save_steps=6)

    def work():
        note_uninterrupted(trainer)
        train(trainer(), crash_at(7, committed=6))

    done = job.run(work, max_failures=1)

    assert done.weights == done.expected
    assert job.store.get(6).contents.metric_steps["eval_loss"] == 6
