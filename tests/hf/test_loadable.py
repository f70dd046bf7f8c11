"""A save that the Trainer could not load again is an error, and is not committed."""

import argparse
from collections import defaultdict
from functools import partial

import pytest
import torch
from transformers import Trainer, TrainerCallback

from harness.jobs.cues import digest
from harness.jobs.recipes import Wrapper, build, gpt2
from harness.jobs.stateful_recipes import projected
from ray_ckpt_bridge import CheckpointStore, ConfigurationError
from tests.hf.in_process import attempt, committed

WAYS = {"staged": {}, "unstaged": {"staged": False}, "callback alone": {"prepared": False}}


class Holding(torch.optim.SGD):
    """Puts `value` into its state at its `when`th step."""

    def __init__(self, weights, value, when):
        super().__init__([{"params": weights, "steps": 0}], lr=0.1, momentum=0.9)
        self.value, self.when = value, when

    def step(self, closure=None):
        super().step(closure)
        self.param_groups[0]["steps"] += 1
        if self.param_groups[0]["steps"] == self.when:
            next(iter(self.state.values()))["extra"] = self.value


def holding(value=None, when=1, **changes):
    model = gpt2()
    optimizer = Holding(model.parameters(), value or argparse.Namespace(rank=4), when)
    return build(model, extras={"optimizers": (optimizer, None)}, **changes)


def with_a_scheduler(**changes):
    model = gpt2()
    schedule = torch.optim.lr_scheduler.StepLR(optimizer := torch.optim.SGD(model.parameters(), lr=0.1), 1)
    schedule.config = argparse.Namespace()
    return build(model, extras={"optimizers": (optimizer, schedule)}, **changes)


def newest(folder):
    return f"{CheckpointStore(str(folder / 'run')).latest().uri}/checkpoint"


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("make", "file"), [(holding, "optimizer.pt"), (with_a_scheduler, "scheduler.pt")])
def test_the_first_save_is_refused(tmp_path, make, file, way):
    with pytest.raises(ConfigurationError, match=rf"Step 2 was not stored.*{file}.*argparse.Namespace.*add_safe_glob"):
        attempt(tmp_path, make, **WAYS[way])
    assert committed(tmp_path) == []


def test_a_later_save_is_refused_too(tmp_path):
    with pytest.raises(ConfigurationError, match="Step 4 was not stored"):
        attempt(tmp_path, partial(holding, when=3))
    assert committed(tmp_path) == [2]


def test_an_allowed_class_that_torch_still_cannot_load_is_refused(tmp_path):
    with torch.serialization.safe_globals([defaultdict, int]), pytest.raises(ConfigurationError, match="SETITEM"):
        attempt(tmp_path, partial(holding, defaultdict(int, seen=1)))


@pytest.mark.parametrize("is_added_later", [True, False])
def test_unfreezing_resumes_also_if_it_adds_a_group(tmp_path, is_added_later):
    def unfreezing(**changes):
        model = gpt2()
        first, *rest = model.parameters()
        groups = [{"params": rest}, {"params": [first.requires_grad_(False)]}]
        optimizer = torch.optim.AdamW(groups[: 1 if is_added_later else 2])

        class Unfreezing(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                if state.global_step == 2 and first.requires_grad_() is first and is_added_later:
                    optimizer.add_param_group(groups[1])

        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return build(model, extras={"optimizers": (optimizer, schedule), "callbacks": [Unfreezing()]}, **changes)

    attempt(tmp_path, unfreezing, stop_at=3)
    assert digest(attempt(tmp_path, unfreezing).model) == digest(attempt(tmp_path / "whole", unfreezing).model)


def test_pickled_weights_are_checked(tmp_path):
    class Noting(Wrapper):
        def get_extra_state(self):
            return argparse.Namespace()

    class Pickling(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            torch.save(self.model.state_dict(), f"{output_dir}/pytorch_model.bin")

        def save_model(self, output_dir=None, **kwargs):
            (tmp_path / output_dir).mkdir(parents=True, exist_ok=True)
            self._save(output_dir)

    with pytest.raises(ConfigurationError, match=r"pytorch_model\.bin"):
        attempt(tmp_path, partial(build, Noting(gpt2()), kind=Pickling), prepared=False)


@pytest.mark.parametrize("way", WAYS)
def test_a_class_that_the_user_allows_is_saved_and_resumed(tmp_path, way):
    with torch.serialization.safe_globals([argparse.Namespace]):
        whole = attempt(tmp_path / "whole", holding, **WAYS[way])
        attempt(tmp_path, holding, stop_at=3, **WAYS[way])
        resumed = attempt(tmp_path, holding, resume=newest(tmp_path), **WAYS[way])
    assert (resumed._initial_global_step, digest(resumed.model)) == (2, digest(whole.model))


def test_an_optimizers_own_classes_are_allowed_only_to_a_prepared_trainer(tmp_path):
    attempt(tmp_path / "prepared", projected)
    assert committed(tmp_path / "prepared") == [2, 4]
    with pytest.raises(ConfigurationError, match="Projector"):
        attempt(tmp_path, projected, prepared=False)


@pytest.mark.parametrize("prepared", [True, False])
def test_a_trainer_with_its_own_loader_is_not_refused(tmp_path, prepared):
    class Trusting(Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            with torch.serialization.safe_globals([argparse.Namespace]):
                super()._load_optimizer_and_scheduler(checkpoint)

    attempt(tmp_path, partial(holding, kind=Trusting), prepared=prepared)
    assert committed(tmp_path) == [2, 4]
