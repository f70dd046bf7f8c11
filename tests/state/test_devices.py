"""State returns to the devices that its rank has now. Tagged storages stand for those of a GPU."""

import io
import pickle
from types import SimpleNamespace

import pytest
import ray
import torch

from harness import gpu_devices
from harness.gpu_devices import Assigning, fit_on_a_stream
from harness.second_device import Tagged
from ray_ckpt_bridge import Checkpointer
from ray_ckpt_bridge.lightning import position
from ray_ckpt_bridge.state import devices as own
from ray_ckpt_bridge.state import rank_state
from ray_ckpt_bridge.state.random_state import RandomState, seed_new_rank
from tests.loop.test_outside_ray import resumed, saved


@pytest.fixture
def devices():
    with Tagged().installed() as tagged:
        yield tagged


@pytest.mark.parametrize("case", ["assigned-state", "lightning", "memory"])
def test_a_case_of_the_gpu_test(case, devices, tmp_path):
    gpu_devices.CASES[case](devices, tmp_path)


class Nested:
    """Pickles its tensor with a torch.save of its own."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __getstate__(self):
        torch.save(self.tensor, data := io.BytesIO())
        return data.getvalue()

    def __setstate__(self, data):
        self.tensor = torch.load(io.BytesIO(data))


@pytest.mark.parametrize(("count", "current", "second"), [(4, 1, 2), (4, 2, 3), (2, 1, 0), (1, 0, 0)])
def test_each_device_of_a_worker_keeps_its_place(devices, tmp_path, count, current, second):
    devices.restart(count=4, current=1)
    first, other = devices.put(torch.ones(1)), devices.put(torch.ones(1), 2)
    ema = Assigning(first=first, other=[other], nested=Nested(other), named={"device": torch.device("hpu:2")})
    saved(tmp_path, {"ema": ema, "plain": {"made in training": first}})

    devices.restart(count, current)
    resumed(tmp_path, state := {"ema": (ema := Assigning()), "plain": {}})

    assert devices.where(ema.values["first"]) == devices.where(state["plain"]["made in training"]) == f"hpu:{current}"
    assert devices.where(ema.values["other"][0]) == devices.where(ema.values["nested"].tensor) == f"hpu:{second}"
    assert ema.values["named"] == {"device": torch.device("hpu", second)}


def test_without_that_kind_of_device_it_comes_to_the_cpu(tmp_path):
    with Tagged().installed() as devices:
        saved(tmp_path, {"ema": Assigning(mean=devices.put(torch.ones(1)), device=torch.device("hpu:1"))})
    resumed(tmp_path, {"ema": (ema := Assigning())})
    assert ema.values == {"mean": torch.ones(1), "device": torch.device("cpu")}


def test_a_new_rank_and_a_file_with_no_order_of_devices_use_the_current_one(devices, tmp_path):
    rank_state.write(tmp_path, 0, state := {"mean": devices.put(torch.ones(1))})
    torch.save(state, tmp_path / "_state/rank_1.pt")
    devices.restart(count=4, current=2)
    assert [devices.where(rank_state.read(tmp_path, rank, 2)["mean"]) for rank in (1, 2)] == ["hpu:2", "hpu:2"]


def test_batches_that_were_pickled_apart_come_to_this_ranks_device(devices):
    ahead = pickle.dumps([{"rows": devices.put(torch.ones(1))}])
    devices.restart()
    assert devices.where(position.unpacked(ahead, weights_only=False)[0]["rows"]) == "hpu:0"


def test_weights_only_keeps_the_devices(devices, tmp_path):
    fit_on_a_stream(devices, tmp_path, {}, stop_at=3)
    devices.restart(count=3, current=2)
    assert fit_on_a_stream(devices, tmp_path, {}, weights_only=True)[0] == (3, "hpu:2")


def test_an_optimizers_state_that_was_apart_from_its_weight_stays_so(tmp_path):
    def offloading():
        return torch.optim.SGD([weight := torch.ones(2, device="meta", requires_grad=True)], lr=0.1), weight

    optimizer, weight = offloading()
    optimizer.state[weight] = {"momentum_buffer": torch.full((2,), 3.0)}
    saved(tmp_path, {"optimizer": optimizer})
    optimizer, weight = offloading()
    resumed(tmp_path, {"optimizer": optimizer})
    assert optimizer.state[weight]["momentum_buffer"].tolist() == [3, 3]


def draws(devices, *indexes):
    return [torch.rand(1, generator=devices.generators[index]).item() for index in indexes]


def test_the_generators_of_all_of_a_workers_devices_follow_it(devices, tmp_path):
    devices.restart(count=4, current=0)
    draws(devices, 0, 1, 1)
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1)
    expected = draws(devices, 0, 1)

    devices.restart(count=4, current=2)
    resumed(tmp_path, {})
    assert draws(devices, 2, 3) == expected


def test_a_record_of_one_generator_goes_to_the_current_device(devices):
    draws(devices, 1)
    record, expected = {"hpu": RandomState.capture().accelerators["hpu"]}, draws(devices, 1)
    devices.restart(count=2, current=0)
    RandomState({}, record).restore()
    assert draws(devices, 0) == expected != draws(devices, 1)


def test_a_new_rank_reseeds_all_of_its_devices(devices):
    usual = draws(devices, 0)
    devices.restart(count=2, current=1)
    seed_new_rank(rank=2, step=4)
    assert draws(devices, 0) != usual


def test_the_gpus_that_ray_gave_come_before_the_others(monkeypatch):
    monkeypatch.setattr(torch, "cuda", SimpleNamespace(current_device=lambda: 1, device_count=lambda: 4))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2,5,7")
    assert own.indexes("cuda") == [1, 2, 3, 0]
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: [2, 7])
    assert own.indexes("cuda") == [1, 3, 2, 0]
