import argparse
import enum
import pickle
from collections import OrderedDict, UserDict, defaultdict, deque
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy
import pydantic
import pytest
import torch

from ray_ckpt_bridge.core.secrets.pickled_secrets import copy_without_secrets, without_secrets

SECRET = "s3cr3t-value"


class Kind(enum.Enum):
    A = "a kind"


class Outer:
    @dataclass
    class Inner:
        wandb_token: object


@dataclass(slots=True, frozen=True)
class Slotted:
    wandb_token: object


class Settings(pydantic.BaseModel):
    wandb_token: object


class Pair(NamedTuple):
    wandb_token: object


class Node:
    """As OmegaConf holds a value."""

    def __init__(self, value, parent):
        self._val, self._parent = value, parent


def ordinary():
    return {
        "eos_token": "<|endoftext|>",
        "kinds": {
            Kind.A: [Path("a"), timedelta(1), {1}, torch.device("cpu"), torch.float16, b"some bytes", deque([1])]
        },
    }


HOLDERS = [dict, OrderedDict, UserDict, SimpleNamespace, argparse.Namespace, Outer.Inner, Settings]


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_secret_goes_wherever_it_stands_and_all_else_stays(holder, protocol):
    def arguments(secret, login):
        nested = [holder(wandb_token=secret), defaultdict(list, uri=f"s3://{login}bucket/é")]
        return SimpleNamespace(first_seen_here=secret, nested=nested, **ordinary())

    clean = without_secrets(pickle.dumps(arguments(SECRET, "me:hush@"), protocol))

    assert SECRET.encode() not in clean
    assert pickle.loads(clean) == arguments(None, "")


@pytest.mark.parametrize(("protocol", "left"), [(2, b""), (4, None)])
def test_a_secret_may_be_bytes(protocol, left):
    assert pickle.loads(without_secrets(pickle.dumps({"api_key": SECRET.encode()}, protocol))) == {"api_key": left}


def test_an_object_under_a_secret_name_loses_only_the_value_that_it_wraps():
    given = {"hf_token": Node(SECRET, {"model": "distilgpt2"}), "login": pydantic.SecretStr("another one")}
    found = pickle.loads(without_secrets(pickle.dumps(given, 2)))
    assert vars(found["hf_token"]) == {"_val": None, "_parent": {"model": "distilgpt2"}}
    assert found["login"].get_secret_value() is None


def test_a_pickle_with_no_secret_is_left_as_it_is():
    assert without_secrets(pickle.dumps({"hub_token": None, **ordinary()})) is None
    assert without_secrets(pickle.dumps({"password": "datetime", "time": timedelta(1)}, 4)) is None


def test_only_one_key_may_be_looked_at():
    data = pickle.dumps({"config": {"api_key": SECRET}, "state": {"session_token": "state-of-its-own"}})
    assert pickle.loads(without_secrets(data, "config"))["state"] == {"session_token": "state-of-its-own"}
    assert without_secrets(data, "absent") is None


def test_no_code_in_the_file_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    assert without_secrets(pickle.dumps({"trap": Trap(), "hub_token": SECRET}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("holder", [*HOLDERS, Pair, Slotted])
def test_a_copy_lacks_the_secret_and_shares_tensors(holder):
    shared = {"weight": torch.ones(2), "array": numpy.ones(2), "function": lambda: None}
    given = {"settings": holder(wandb_token=SECRET), "rest": ordinary(), **shared}

    copy = copy_without_secrets(given)

    assert (copy["settings"], copy["rest"]) == (holder(wandb_token=None), ordinary())
    assert all(copy[name] is each for name, each in shared.items())
    assert given["settings"] == holder(wandb_token=SECRET)


def test_what_holds_no_secret_is_not_copied():
    assert copy_without_secrets(given := {"net": torch.nn.Linear(1, 1), **ordinary()}) is given
