"""Fails when a private part of Lightning that we use goes away, or is called in another order."""

import inspect
import re
from types import SimpleNamespace

import pytest
import ray.train.lightning as rays
from torch.utils.data import DataLoader

from harness.jobs.lightning_recipes import Net, Rows, pl
from ray_ckpt_bridge.lightning import RayTrainReportCallback, lightning_api


class Calls:
    """In the place of a session. It notes each call, and lets it through."""

    def __init__(self):
        self.seen = []
        self.position = self.logged = self.resize = self

    def __getattr__(self, name):
        def around(original, *args, **kwargs):
            self.seen.append(name)
            return original(*args, **kwargs)

        return around


def test_lightning_calls_what_we_wrap_in_the_order_that_we_expect(tmp_path):
    trainer = pl.Trainer(accelerator="cpu", max_epochs=2, default_root_dir=tmp_path, enable_progress_bar=False)
    with lightning_api.follow(trainer, calls := Calls()), lightning_api.follow_loaders(trainer, calls):
        trainer.fit(Net(), DataLoader(Rows(4), 4))

    start = ["load", "wrap", "load_optimizers", "check_sanity", "train", "make_loaders", "loaders_made", "set_up"]
    epoch = [
        "begin_epoch",
        "make_loaders",
        "count_from_zero",
        "begin_pass",
        "update",
        "backward",
        "end_batch",
        "end_epoch",
    ]
    assert calls.seen == start + 2 * epoch
    assert "run" not in vars(trainer.fit_loop)


def test_the_private_names_that_we_set_are_still_read():
    """Setting one that is gone would raise nothing."""
    loops, connectors = pl.loops, pl.trainer.connectors
    readers = (loops.loop, loops.fit_loop, loops.evaluation_loop, connectors.logger_connector.logger_connector)
    source = "".join(map(inspect.getsource, readers))
    assigned = re.findall(r"^(.*\._\w+.*?) = ", inspect.getsource(lightning_api).partition("class Logged")[0], re.M)
    names = {name for targets in assigned for name in re.findall(r"\.(_\w+)(?:,|$)", targets)}

    assert len(names) >= 5
    assert [name for name in names if f"self.{name}" not in source] == []


def test_lightnings_wrapper_of_samplers_keeps_its_name():
    wrapped = pl.trainer.connectors.data_connector.DistributedSamplerWrapper(range(4), num_replicas=2, rank=0)
    loaders = SimpleNamespace(flattened=[DataLoader(range(4), sampler=wrapped)])
    assert lightning_api.hides_its_sampler(SimpleNamespace(fit_loop=SimpleNamespace(_combined_loader=loaders)))


@pytest.mark.parametrize("name", ["__init__", "CHECKPOINT_NAME"])
def test_we_take_what_rays_callback_takes(name):
    ours, theirs = getattr(RayTrainReportCallback, name), getattr(rays.RayTrainReportCallback, name)
    if callable(ours):
        ours, theirs = ([(p.name, p.default) for p in inspect.signature(f).parameters.values()] for f in (ours, theirs))
    assert ours[: len(theirs)] == theirs
