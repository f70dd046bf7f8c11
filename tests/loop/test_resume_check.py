"""A loop's resume compares its first steps with their first run."""

import copy
import itertools
from pathlib import Path

import pytest
import torch

from harness.jobs.loops import loop_state, steps_of
from ray_ckpt_bridge import Checkpointer, CheckpointStore, ConfigurationError, ResumeError


def attempt(folder, spoil=lambda state, count: None, last=8, **options):
    """Saves at step 4 only. `spoil` is given a counter that nothing could save."""
    state = loop_state(wrap=lambda model: torch.nn.Sequential(model))
    spoil(state, itertools.count())
    with Checkpointer(folder, state, **options) as checkpoints:
        for step, *_ in steps_of(state, checkpoints.resume()):
            if checkpoints.due() or step == 4:
                checkpoints.save(step)
                state["model"].eval()(torch.ones(1, 4))  # an evaluation, which the resume does not repeat
                state["model"].train()
            if step == last:
                break
    return state


def in_data(state, count):
    state["loader"].collate_fn = lambda rows: torch.stack(rows) + next(count)


def in_loss(state, count):
    state["model"][0].register_forward_hook(lambda module, args, out: out + module.training * next(count))


def in_rate(state, count):
    state["schedule"].step = lambda: state["optimizer"].param_groups[0].update(lr=0.1 / (1 + next(count)))
    state["schedule"].state_dict = dict


def in_update(state, count):
    def decay(optimizer, *_):
        factor = 1 - next(count) / 50
        for weight in optimizer.param_groups[0]["params"]:
            weight.data.mul_(factor)

    state["optimizer"].register_step_post_hook(decay)


@pytest.mark.parametrize(
    ("spoil", "kind"), [(in_data, "data"), (in_loss, "loss"), (in_rate, "learning rate"), (in_update, "update")]
)
def test_a_counter_in_a_closure_is_found_out(tmp_path, caplog, spoil, kind):
    attempt(tmp_path, spoil)
    attempt(tmp_path, spoil)
    assert caplog.text.count("diverged") == 1
    assert f"diverged from the first at step 5, on rank 0, first in its {kind}" in caplog.text
    with pytest.raises(ResumeError, match="diverged"):
        attempt(tmp_path, spoil, on_divergence=" Raise")


@pytest.mark.parametrize(
    ("first", "again", "words"),
    [
        (8, 8, "Steps 5 to 7 repeated exactly"),
        (5, 8, "Step 5 repeated exactly"),
        (8, 6, "Steps 5 to 6 repeated exactly"),
        (4, 8, "no step after it was recorded"),
    ],
)
def test_an_exact_resume_says_how_much_was_compared(tmp_path, caplog, first, again, words):
    attempt(tmp_path, last=first)
    attempt(tmp_path, last=again, on_divergence="raise")
    assert words in caplog.text


def test_a_damaged_record_costs_only_the_comparison(tmp_path, caplog):
    attempt(tmp_path)
    [record] = Path(CheckpointStore(tmp_path).latest().uri).glob(".next-steps-*")
    data = bytearray(record.read_bytes())
    data[len(data) // 2] ^= 1
    record.write_bytes(data)
    attempt(tmp_path, on_divergence="raise")
    assert "nothing to be compared with" in caplog.text


def test_hooks_exist_only_in_the_recorded_steps_and_do_not_follow_a_copy(tmp_path, caplog):
    def run():
        state, hooked = loop_state(wrap=lambda model: model), []
        with Checkpointer(tmp_path, state) as checkpoints:
            for step, batch, _ in steps_of(state, start := checkpoints.resume(), epochs=1):
                hooked += [step] if state["model"]._forward_hooks else []
                if not start:
                    with torch.random.fork_rng():
                        copy.deepcopy(state["model"])(batch[:, :4])
                if checkpoints.due() or step == 2:
                    checkpoints.save(step)
        return hooked

    assert run() == run() == [3, 4, 5]
    assert "Steps 3 to 5 repeated exactly" in caplog.text


def test_an_unknown_reaction_is_named(tmp_path):
    with pytest.raises(ConfigurationError, match='"warn" or "raise"'):
        Checkpointer(tmp_path, on_divergence="error")
