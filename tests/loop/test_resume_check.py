"""A loop's resume compares its first steps with their first run."""

import copy
import itertools
import time
from contextlib import nullcontext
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


class Forgetful:
    def __init__(self):
        self.count, self.mean = 0, torch.zeros(2)

    def state_dict(self):
        return {"count": self.count, "mean": self.mean, "elapsed": time.perf_counter()}

    def load_state_dict(self, state):
        vars(self).update({name: state[name] for name in ("count", "mean") if name != self.forgets})


@pytest.mark.parametrize("forgets", ["count", "mean", None])
def test_an_object_that_loads_otherwise_than_it_saved_is_named_before_any_step(tmp_path, caplog, forgets):
    def with_it(state, count):
        state["ema"] = type("Forgetful", (Forgetful,), {"forgets": forgets})()
        if not CheckpointStore(tmp_path).latest():
            state["ema"].count, state["ema"].mean = 1, torch.ones(2)

    attempt(tmp_path, with_it, last=4)
    with (
        pytest.raises(ResumeError, match=rf"before its first step.*state\['ema'\].{forgets} was")
        if forgets
        else nullcontext()
    ):
        attempt(tmp_path, with_it, last=5, on_divergence="raise")
    assert ("Loaded as saved: state['model'], state['optimizer']" in caplog.text) == (not forgets)


def lose_a_weight(state):
    state["model"].register_load_state_dict_post_hook(
        lambda model, _: model[0][0].bias.data[3].add_(1e-6) is None or None
    )


def lose_a_moment(state):
    state["optimizer"].register_load_state_dict_post_hook(
        lambda own: [*own.state.values()][-1]["exp_avg_sq"].mul_(2) is None or None
    )


@pytest.mark.parametrize(("lose", "name"), [(lose_a_weight, "model"), (lose_a_moment, "optimizer")])
def test_one_wrong_value_in_a_module_or_an_optimizer_is_found_also_beside_a_new_rate(tmp_path, caplog, lose, name):
    def again(state, count):
        lose(state)
        state["optimizer"].param_groups[0]["initial_lr"] = 0.01

    attempt(tmp_path, last=4)
    attempt(tmp_path, again, last=5)
    assert f"on rank 0, state['{name}'] was loaded with other values" in caplog.text
    assert "new settings apply" in caplog.text


def test_what_was_cast_is_not_compared(tmp_path, caplog):
    attempt(tmp_path, last=4)
    (state := loop_state(wrap=lambda model: torch.nn.Sequential(model)))["model"].double()
    with Checkpointer(tmp_path, state, on_divergence="raise") as checkpoints:
        assert checkpoints.resume() == 4
    assert "Loaded as saved: the other state of state['model'], state['progress']," in caplog.text


def in_bfloat16(folder, *, left_out=None, calls_due=True, looks=False):
    """A small layer has an optimizer of its own. `looks` adds a forward pass in training mode that trains nothing."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(12)), torch.nn.Linear(8, 1))
    first, second = torch.optim.Adam(model[:-1].parameters(), 1e-3), torch.optim.Adam(model[-1].parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(first, 200)
    state = {"model": model, "first": first, "second": second, "schedule": schedule}
    with Checkpointer(folder, {name: each for name, each in state.items() if name != left_out}) as checkpoints:
        for step in range(checkpoints.resume() + 1, 12):
            model(torch.ones(1, 8)) if looks else None
            with torch.autocast("cpu", torch.bfloat16):
                (model(rows := torch.randn(4, 8)).float() - 9 * rows[:, :1]).square().mean().backward()
            for each in (first, second, schedule):
                each.step()
            model.zero_grad()
            if (calls_due and checkpoints.due()) or step == 6:
                checkpoints.save(step)
        assert not model._forward_hooks or not calls_due
        return bool(model._forward_hooks)


@pytest.mark.parametrize(
    ("left_out", "words"),
    [
        ("second", "No optimizer in state holds state['model'].12."),
        ("schedule", "first in its learning rate"),
        ("schedule", "No scheduler is in state"),
    ],
)
def test_16_bits_hide_neither_a_small_optimizer_nor_a_slow_schedule(tmp_path, caplog, left_out, words):
    for _ in range(2):
        in_bfloat16(tmp_path, left_out=left_out)
    assert words in caplog.text


def test_it_needs_no_call_of_due_and_passes_over_an_extra_forward_pass(tmp_path, caplog):
    assert not in_bfloat16(tmp_path, calls_due=False)
    in_bfloat16(tmp_path, calls_due=False, looks=True)
    assert "Steps 7 to 9 repeated exactly" in caplog.text


def test_an_unknown_reaction_is_named(tmp_path):
    with pytest.raises(ConfigurationError, match='"warn" or "raise"'):
        Checkpointer(tmp_path, on_divergence="error")
