"""The place in the data, with all that its dataset, collator and workers have drawn, across resumes in a row."""

import gc
import random
from functools import partial
from pathlib import Path

import pytest
import torch

from harness.jobs.cues import digest, note
from harness.jobs.data_recipes import RECIPES, masking, recipe, stream
from harness.jobs.worker import On, train
from ray_ckpt_bridge.state.data import loader_position


def in_stages(name, make, stops, edit=lambda folder: None):
    """Each call is a new stage of the run, and starts from the one before. Returns the last one's Trainer."""
    start = None
    for stop in stops:
        halt = On("step_end", stop, lambda control: setattr(control, "should_training_stop", True))
        trainer = train(make(output_dir=f"out/{name}-{stop}", save_steps=stop), halt, resume_from_checkpoint=start)
        edit(start := f"out/{name}-{stop}/checkpoint-{stop}")
    return trainer


def note_if_exact(name, make, stops):
    gc.freeze()  # each train() collects garbage, which would take most of its time
    plain = make(save_strategy="no")
    plain.train()
    note("exact", [name, digest(in_stages(name, make, stops).model) == digest(plain.model)])


@pytest.mark.parametrize("workers", [1, 2])
def test_every_kind_of_data_resumes_exactly_within_a_pass_at_its_end_and_in_the_next(job, workers):
    """Three steps to a pass. On two workers a stream's last batch is filled up with its first rows."""

    def work():
        for name, make in RECIPES.items():
            note_if_exact(name, partial(make, max_steps=7, per_device_train_batch_size=8 // workers), (1, 3, 4, 7))

    done = job.run(work, workers=workers, per_node=2)

    assert done.steps == [*range(1, 8)] * len(RECIPES)
    assert dict(done.notes("exact", rank=0)) == dict.fromkeys(RECIPES, True)
    assert done.lines("WARNING") == []
    assert len(done.lines("The stream cannot seek")) == 2  # the shuffled one, within each of its passes


def noisy(rows):
    ids = [[random.randrange(3, 60), *row[1:]] for row in rows["input_ids"]]
    return {"input_ids": ids, "labels": ids}


def test_evaluations_keep_their_draws_and_a_seek_that_comes_out_otherwise_is_replayed(job):
    """These start from a save in the middle of a run, as a stop would add an evaluation."""
    by_steps = {"eval_strategy": "steps", "eval_steps": 2}
    cases = {
        "the collator is shared": (RECIPES["masking with a seed"], 2, by_steps),
        "their workers persist": (RECIPES["augmenting in persistent workers"], 2, by_steps),
        "one ends the pass": (RECIPES["stream"], 3, {"eval_strategy": "epoch"}),
        "a map draws for many rows": (recipe(lambda: stream().map(noisy, batched=True, batch_size=10), masking), 2, {}),
    }

    def work():
        for name, (make, step, settings) in cases.items():
            trainer = partial(make, 5, step, per_device_train_batch_size=8, save_total_limit=9, **settings)
            whole = train(trainer(output_dir=f"out/{name}"))
            rest = train(
                trainer(output_dir=f"out/{name} again"), resume_from_checkpoint=f"out/{name}/checkpoint-{step}"
            )
            note("exact", [name, digest(rest.model) == digest(whole.model)])

    done = job.run(work, workers=1)

    assert dict(done.notes("exact")) == dict.fromkeys(cases, True)
    assert len(done.lines("The stream cannot seek")) == 1


def test_a_stream_reads_no_more_rows_at_ten_times_the_position_unless_it_is_shuffled(job):
    def rows_until_the_first_step(name, position, shuffle):
        read = []

        def data():
            rows = stream(400, shard_rows=8, on_read=lambda: read.append(1))
            return rows.shuffle(seed=0, buffer_size=8) if shuffle else rows

        def trainer(**changes):
            read.clear()
            made = recipe(data)(max_steps=50, **changes)
            made.add_callback(On("step_begin", position, lambda control: note(name, len(read))))
            return made

        in_stages(f"{name}{position}", trainer, (position, position + 1))

    def work():
        loader_position._PROGRESS_EVERY = 0
        rows_until_the_first_step("plain", 4, shuffle=False)
        rows_until_the_first_step("plain", 40, shuffle=False)
        rows_until_the_first_step("shuffled", 40, shuffle=True)

    done = job.run(work, workers=1)

    near, far = done.notes("plain")
    assert near == far <= 16
    assert done.notes("shuffled")[0] > 160
    assert done.lines("Read 40 of 80 batches again (50%)")


def test_a_checkpoint_without_the_place_resumes_as_the_trainer_would_and_warns_where_that_differs(job):
    def forget_the_place(folder):
        file = Path(folder, "rng_state.pth")
        saved = torch.load(file, weights_only=False)
        del saved["ray_ckpt_bridge_place"]
        torch.save(saved, file)

    def work():
        plain = recipe()(max_steps=4, save_strategy="no")
        plain.train()
        resumed = in_stages("tidy", lambda **changes: recipe()(max_steps=4, **changes), (1, 4), forget_the_place)
        note("exact", digest(resumed.model) == digest(plain.model))
        in_stages("masking", RECIPES["masking"], (1, 4), forget_the_place)
        in_stages("stream", recipe(lambda: stream(8)), (3, 4), forget_the_place)

    done = job.run(work, workers=1)

    assert done.notes("exact") == [True]
    draws, passes = done.lines("WARNING")
    assert "draws random numbers" in draws
    assert "starts the current pass over" in passes
