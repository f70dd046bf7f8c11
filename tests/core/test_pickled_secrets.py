import enum
import io
from collections import OrderedDict, defaultdict
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ray_ckpt_bridge.core.secrets.pickled_secrets import without_secrets

SECRET = "s3cr3t-value"


class Kind(enum.Enum):
    A = "a"


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def cleaned(value):
    return torch.load(io.BytesIO(without_secrets(saved(value))), weights_only=False)


@pytest.mark.parametrize(
    "name", ["hub_token", "push_to_hub_token", "token", "use_auth_token", "WANDB_API_KEY", "client_secret", "password"]
)
def test_a_secret_goes_wherever_it_stands_and_all_else_stays(name):
    rest = {
        "eos_token": "<|endoftext|>",
        "importance_sampling_level": "token",
        "kinds": {Kind.A: [Path("a"), timedelta(1), {1}, torch.device("cpu"), torch.float16]},
    }
    nested = [OrderedDict({name: SECRET}), defaultdict(list, {name: SECRET + "2"})]
    arguments = SimpleNamespace(first_seen_here=SECRET, **{name: SECRET}, nested=nested, **rest)

    assert SECRET.encode() not in without_secrets(saved(arguments))
    assert vars(cleaned(arguments)) == {"first_seen_here": None, name: None, "nested": [{name: None}] * 2, **rest}


def test_a_hub_token_is_known_by_its_look_and_tensors_survive():
    found = cleaned({"login": "hf_" + "a" * 34, "weight": torch.arange(3)})
    assert (found["login"], found["weight"].tolist()) == (None, [0, 1, 2])


def test_a_newer_protocol_is_cleaned_too():
    clean = without_secrets(saved({"hub_token": SECRET, "seed": 1}, pickle_protocol=5))
    assert torch.load(io.BytesIO(clean), weights_only=False) == {"hub_token": None, "seed": 1}


def test_a_file_with_no_secret_is_left_as_it_is():
    assert without_secrets(saved({"hub_token": None, "pad_token": "[PADDING]"})) is None
    assert without_secrets(b"not from torch") is None


def test_no_code_in_the_file_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    assert without_secrets(saved({"trap": Trap(), "hub_token": SECRET}))
    assert not (tmp_path / "ran").exists()
