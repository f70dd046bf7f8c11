"""State that pickles, but does not load again."""

import argparse

import pytest
import torch

from ray_ckpt_bridge import Checkpointer, CheckpointStore, ConfigurationError


class Proxy:
    """Unpickling asks it for `__setstate__` before it has `inner`."""

    def __init__(self):
        self.inner = {}

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __getstate__(self):
        return vars(self)


def holding(place, value):
    optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 2)).parameters(), lr=0.1)
    (optimizer.param_groups[0] if place == "optimizer" else (own := {}))["value"] = value
    return {"model": model, "optimizer": optimizer, "own": {} if place == "optimizer" else own}


@pytest.mark.parametrize("place", ["optimizer", "dict"])
def test_it_is_refused_at_the_first_save(tmp_path, place):
    refusal = pytest.raises(ConfigurationError, match=r"not stored.*RecursionError")
    with refusal, Checkpointer(tmp_path, holding(place, Proxy())) as checkpoints:
        checkpoints.save(1)
    assert CheckpointStore(str(tmp_path)).latest() is None


@pytest.mark.parametrize("place", ["optimizer", "dict"])
def test_any_class_that_loads_is_saved(tmp_path, place):
    with Checkpointer(tmp_path, holding(place, argparse.Namespace())) as checkpoints:
        checkpoints.save(1)
    with Checkpointer(tmp_path, holding(place, None)) as checkpoints:
        assert checkpoints.resume() == 1
