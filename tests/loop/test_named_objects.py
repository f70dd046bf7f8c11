"""What `state` takes beyond modules and optimizers, and what it makes of another job's objects."""

import dataclasses
import threading
import uuid
from collections import UserDict
from unittest.mock import patch

import pandas
import pytest
import torch
from sortedcontainers import SortedKeyList

from ray_ckpt_bridge import Checkpointer, ConfigurationError, ResumeError
from ray_ckpt_bridge.state import classes
from tests.loop.test_outside_ray import resumed, saved


@dataclasses.dataclass
class Progress:
    best: float = 0.0
    holder: object = None


def test_objects_of_installed_packages_come_back_in_place_and_refer_to_the_named_ones(tmp_path):
    def job(seed):
        model = torch.nn.Linear(1, 1)
        table, steps = pandas.DataFrame({"seed": [seed]}), SortedKeyList([seed], abs)
        return {
            "model": model,
            "progress": Progress(seed, pandas.Series([model])),
            "own": {"table": table, "steps": steps, "run": uuid.UUID(int=seed)},
        }

    saved(tmp_path, job(1))
    table = (again := job(2))["own"]["table"]
    resumed(tmp_path, again)

    assert (table["seed"].tolist(), [*again["own"]["steps"]], again["own"]["run"].int) == ([1], [1], 1)
    assert again["progress"].best == 1
    assert again["progress"].holder[0] is again["model"]


def test_a_credential_within_a_pickled_object_is_stored_nowhere(tmp_path):
    state = {"own": {"login": UserDict(api_key=(secret := "x7-91b-secret"))}}
    with Checkpointer(tmp_path, state) as checkpoints:
        for _ in checkpoints.epochs(1):
            for _ in checkpoints.batches([1]):
                checkpoints.save(1)
    assert not [file for file in tmp_path.rglob("*.pt") if secret.encode() in file.read_bytes()]


def test_only_a_key_that_training_deleted_goes(tmp_path):
    with Checkpointer(tmp_path, {"own": (own := {"kept": 1, "deleted": 2})}) as checkpoints:
        del own["deleted"]
        checkpoints.save(1)
    resumed(tmp_path, {"own": (own := {"kept": 0, "deleted": 2, "added": 3})})
    assert own == {"kept": 1, "added": 3}


@pytest.mark.parametrize("held", [lambda tensor: tensor, lambda tensor: {"in": tensor}])
def test_a_tensor_takes_the_shape_that_training_gave_it_and_no_other(tmp_path, held):
    with Checkpointer(tmp_path / "grown", {"own": held(tensor := torch.zeros(1))}) as checkpoints:
        tensor.data = torch.ones(3)
        checkpoints.save(1)
    resumed(tmp_path / "grown", {"own": held(tensor := torch.zeros(1))})
    assert tensor.tolist() == [1, 1, 1]

    saved(tmp_path / "other", {"own": held(torch.ones(2, 3))})
    with pytest.raises(ResumeError, match=r"saved with the shape \[2, 3\].*\[3, 2\]"):
        resumed(tmp_path / "other", {"own": held(torch.ones(3, 2))})


@pytest.mark.parametrize("value", [threading.Lock(), (at for at in range(3))])
def test_what_cannot_be_saved_is_refused_by_the_first_save(tmp_path, value):
    with pytest.raises(ConfigurationError, match=r"could not bring back state\['own'\].it"):
        saved(tmp_path, {"own": {"it": value}})


def test_a_submodules_mode_comes_back_but_not_an_evaluation_of_the_whole(tmp_path):
    def modes(change, folder):
        with Checkpointer(folder, {"model": (model := torch.nn.Sequential(torch.nn.Dropout()))}) as checkpoints:
            if not checkpoints.resume():
                change(model).eval()
                checkpoints.save(1)
        return model.training, model[0].training

    for change, expected in ((lambda model: model[0], (True, False)), (lambda model: model, (True, True))):
        modes(change, tmp_path / str(expected))
        assert modes(change, tmp_path / str(expected)) == expected


def test_a_prepared_optimizers_scaler_comes_back(tmp_path):
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer

    def job(scale):
        Accelerator(cpu=True)
        inner = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)
        return {"optimizer": AcceleratedOptimizer(inner, scaler=torch.amp.GradScaler("cpu", init_scale=scale))}

    saved(tmp_path, job(4.0))
    resumed(tmp_path, again := job(8.0))
    assert again["optimizer"].scaler.get_scale() == 4


def test_what_an_accelerator_prepares_later_is_refused(tmp_path):
    from accelerate import Accelerator

    refusal = pytest.raises(ConfigurationError, match="after the last prepare")
    with refusal, Checkpointer(tmp_path, {"accelerator": (accelerator := Accelerator(cpu=True))}) as checkpoints:
        accelerator.prepare(torch.nn.Linear(1, 1))
        checkpoints.save(1)


def test_a_loader_is_not_said_to_be_left_out(tmp_path, caplog):
    saved(tmp_path, {"model": torch.nn.Linear(1, 1), "loader": torch.utils.data.DataLoader(range(4))})
    assert "Saved step 1" in caplog.text and "Left out" not in caplog.text


def test_the_class_of_many_created_objects_is_searched_for_once(tmp_path):
    with Checkpointer(tmp_path, {"model": (model := torch.nn.Linear(1, 1))}) as checkpoints:
        checkpoints.resume()
        model.seen = [Progress(number) for number in range(20)]
        checkpoints.save(1)
    with patch.object(classes, "find_loaded", wraps=classes.find_loaded) as search:
        resumed(tmp_path, {"model": (again := torch.nn.Linear(1, 1))})
    assert again.seen == model.seen
    assert search.call_count == 1
