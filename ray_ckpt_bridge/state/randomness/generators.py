"""Random generators of Python, NumPy and torch, and their states as JSON text."""

import json
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch

_GENERATORS = (torch.Generator, random.Random, numpy.random.RandomState, numpy.random.Generator)
_LINKS = ("base_dataloader", "batch_sampler", "sampler")


def is_one(value: Any) -> bool:
    return isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)


def own_generators(holder: Any) -> dict[str, Any]:
    return {
        f"{type(holder).__name__}.{name}": value
        for name, value in getattr(holder, "__dict__", {}).items()
        if is_one(value)
    }


def global_generators() -> dict[str, Any]:
    return {"python": random, "numpy": numpy.random, "torch": torch.default_generator}


def states_of(generators: dict[str, Any]) -> str:
    return to_json({name: state(each) for name, each in generators.items()})


def to_json(states: Any) -> str:
    return json.dumps(states, default=lambda array: array.tolist())


def state(generator: Any) -> Any:
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def fit_for(saved: Any) -> Any:
    """A new generator of the kind that has such a state."""
    if not isinstance(saved, dict):
        return random.Random() if len(saved) == 3 else torch.Generator()
    bits = getattr(numpy.random, saved["bit_generator"])()
    return numpy.random.RandomState(bits) if "has_gauss" in saved else numpy.random.Generator(bits)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    else:
        generator.set_state(state)


def parts_of(part: Any) -> Iterator[Any]:
    """A loader, and the samplers within it."""
    yield part
    for link in _LINKS:
        if (inner := getattr(part, "__dict__", {}).get(link)) is not None:
            yield from parts_of(inner)


def within(loader: Any) -> dict[str, Any]:
    return {name: each for part in parts_of(loader) for name, each in own_generators(part).items()}


def behind(loader: Any) -> dict[str, Any]:
    """All that the order of an epoch can depend on."""
    return global_generators() | within(loader)


def shuffles_by_history(loader: Any) -> bool:
    """Whether the order of an epoch may depend on what ran before it."""
    return any(
        isinstance(part, torch.utils.data.Sampler)
        and not isinstance(part, torch.utils.data.SequentialSampler | torch.utils.data.BatchSampler)
        and not hasattr(part, "set_epoch")
        for part in parts_of(loader)
        if hasattr(part, "__len__")
    )


def put_back(generators: dict[str, Any], states: str) -> None:
    for name, state in json.loads(states).items():
        if name in generators:
            set_state(generators[name], state)
