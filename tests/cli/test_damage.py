"""Damage never yields another model in silence, from `restore`, the store or a command."""

import pytest

from ray_ckpt_bridge import CheckpointStore, DamagedCheckpointError, restore
from tests.store.saving import read_tree, trainer_files

HARMS = {
    "cut": lambda remote, name: remote.write(f"{name}/manifest.json", b'{"format": 1, "st'),
    "lost": lambda remote, name: remote.delete(f"{name}/manifest.json"),
    "folder lost": lambda remote, name: remote.delete_folder(name),
}


@pytest.fixture
def refused(cli, run, tmp_path):
    """Asserts that every way to ask for one model raises, and names the damaged folder."""

    def check(name, **choice):
        store, to = CheckpointStore(run.uri), tmp_path / "to"
        options = [part for key, value in choice.items() for part in [f"--{key}", value] if part is not True]
        with pytest.raises(DamagedCheckpointError, match=name):
            restore(run.uri, to, **choice)
        with pytest.raises(DamagedCheckpointError, match=name):
            store = store.export(choice.pop("export")) if "export" in choice else store
            store.download(store.get(**choice), to)
        cli("pull", run.uri, to, *options).fails(1, name)
        cli("show", run.uri, *options).fails(1, name)
        assert read_tree(to) == {}

    return check


def ranked(step, loss):
    scores = {"metrics": {"eval_loss": loss}, "metric_steps": {"eval_loss": step}}
    return scores | {"ranking": {"key": "eval_loss", "mode": "min"}}


def test_the_export_before_does_not_stand_in(run, refused):
    run.export("model", {"model.safetensors": b"older"})
    HARMS["cut"](run.remote, name := run.export("model", {"model.safetensors": b"newer"}))
    refused(name, export="model")
    with pytest.raises(DamagedCheckpointError):
        CheckpointStore(run.uri).export().latest()


def test_an_export_with_no_manifest_is_passed_over_aloud(cli, run, tmp_path, caplog):
    run.export("model", {"model.safetensors": b"older"})
    HARMS["lost"](run.remote, name := run.export("model", {"model.safetensors": b"newer"}))
    assert read_tree(restore(run.uri, tmp_path / "to", export="model")) == {"model.safetensors": b"older"}
    assert name in caplog.text
    assert name in cli("pull", run.uri, tmp_path / "to", "--export", "model").err


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("best", [1, 2, 3])
@pytest.mark.parametrize("by", ["the Trainer", "Ray's ranking"])
def test_the_runner_up_does_not_stand_in(by, best, harm, cli, run, refused):
    names = [
        run.save(step, **{"best_step": min(step, best)} if by == "the Trainer" else ranked(step, abs(step - best)))
        for step in (1, 2, 3)
    ]
    run.tell_ray(*names)
    HARMS[harm](run.remote, names[best - 1])
    refused(names[best - 1], best=True)
    with pytest.raises(DamagedCheckpointError):
        CheckpointStore(run.uri).best()
    assert [row["best"] for row in cli("ls", run.uri, "--json").json] == [False] * 3


def test_damage_that_cannot_be_the_best_costs_only_itself(run):
    store = CheckpointStore(run.uri)
    earlier_stage = run.save(1, **ranked(1, 0.0))
    run.save(2, **ranked(2, 0.0))
    best = run.save(1, stage=1, **ranked(1, 1.0))
    passed_over = run.save(2, stage=1, parent=best, **ranked(2, 0.0))
    retrained = run.save(2, stage=1, parent=best, **ranked(2, 2.0))
    for name in (earlier_stage, passed_over):
        HARMS["cut"](run.remote, name)
    assert store.best().name == best
    run.save(3, stage=1, parent=retrained, best_step=1, best_name=best)
    HARMS["cut"](run.remote, retrained)
    assert store.best().name == best


def test_a_step_that_was_trained_again_is_the_best_in_place_of_its_damaged_copy(run):
    run.flip_a_bit(run.save(2, **ranked(2, 1.0)))
    again = run.save(2, **ranked(2, 1.0))
    assert CheckpointStore(run.uri).best().name == again


@pytest.mark.parametrize("harm", HARMS)
def test_another_stages_step_does_not_stand_in(harm, run, refused):
    run.tell_ray(run.save(4), name := run.save(4, stage=1))
    HARMS[harm](run.remote, name)
    refused(name, step=4)


@pytest.mark.parametrize("lost", ["", "/checkpoint/trainer_state.json"])
def test_a_harmed_folder_of_rays_own_callback_is_damage(lost, run, refused, tmp_path, caplog):
    (older, files), (name, _) = run.save_as_ray_does(1), run.save_as_ray_does(2)
    run.tell_ray(older, name)
    (run.remote.delete if lost else run.remote.delete_folder)(name + lost)
    refused(name, step=2)
    assert read_tree(restore(run.uri, tmp_path / "newest")) == files
    assert "DAMAGED" in caplog.text


def test_the_newest_falls_back_aloud_everywhere(cli, run, tmp_path, caplog):
    run.save(1)
    HARMS["cut"](run.remote, name := run.save(2))
    store = CheckpointStore(run.uri)
    for ask in (store.latest, store.get):
        caplog.clear()
        assert (ask().step, name in caplog.text) == (1, True)
    caplog.clear()
    assert (read_tree(restore(run.uri, tmp_path / "to")), name in caplog.text) == (trainer_files(1), True)
    assert name in cli("show", run.uri).err
    assert name in cli("ls", tmp_path / "storage", "--json").json[0]["problem"]
