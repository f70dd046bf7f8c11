"""What works with no Ray running."""

import pickle
from datetime import timedelta

import pytest

import ray_ckpt_bridge as bridge
from harness.jobs.recipes import build
from ray_ckpt_bridge import RayTrainReportCallback
from ray_ckpt_bridge.cluster.run import warn_outside_ray
from tests.store.saving import read_tree


def test_a_prepared_trainer_stays_plain_and_warns_once(tmp_path, caplog):
    warn_outside_ray.cache_clear()
    trainer = build(output_dir=str(tmp_path), max_steps=1, extras={"callbacks": [RayTrainReportCallback()]})
    kind = type(trainer)

    bridge.prepare_trainer(trainer).train()

    assert type(trainer) is kind
    assert (tmp_path / "checkpoint-1/trainer_state.json").exists()
    assert caplog.text.count("not a Ray Train worker") == 1


def test_an_export_with_no_run_is_an_error(tmp_path):
    with pytest.raises(bridge.ConfigurationError, match="in the training function"):
        bridge.export(tmp_path)


def test_another_kind_of_trainer_is_named_with_its_package():
    with pytest.raises(bridge.ConfigurationError, match=r"not a lightning\.pytorch\.Trainer"):
        bridge.prepare_trainer(type("Trainer", (), {"__module__": "lightning.pytorch"})())


@pytest.mark.parametrize("value", ["15min", " 15 Min\n", "0.25h", timedelta(minutes=15)])
def test_options_survive_pickling(value):
    assert pickle.loads(pickle.dumps(RayTrainReportCallback(save_every=value)))._options.save_every == 900


@pytest.mark.parametrize("options", [{"save_every": 15}, {"timeout": "soon"}, {"background": "no"}])
def test_a_bad_option_is_named(options):
    with pytest.raises(bridge.ConfigurationError, match=next(iter(options))):
        RayTrainReportCallback(**options)


def test_prepare_run_warns_of_a_generated_name_and_leaves_nothing_behind(tmp_path, caplog):
    from ray.train import RunConfig

    config = bridge.prepare_run(RunConfig(storage_path=f" {tmp_path}/\n"))
    assert "no name of its own" in caplog.text
    assert config.storage_path == str(tmp_path)
    assert read_tree(tmp_path) == {}


@pytest.mark.parametrize(("state", "cause"), [([1], "not a dict"), ({"count": 3}, "cannot be restored in place")])
def test_state_that_could_not_come_back_is_refused_at_once(tmp_path, state, cause):
    with pytest.raises(bridge.ConfigurationError, match=cause):
        bridge.prepare_trainer(build(output_dir=str(tmp_path)), state=state)
