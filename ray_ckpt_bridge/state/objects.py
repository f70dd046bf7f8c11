"""The state of any object that a rank keeps for itself, and how it is put back into the same object."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..core.errors import ConfigurationError
from ..upstream import dataloader_api, deepspeed_api, fsdp_api, torch_api
from . import generators


def has_state_dict(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def check(name: str, value: Any) -> None:
    if has_state_dict(value) or isinstance(value, torch.Tensor | dict | list) or generators.is_generator(value):
        refuse_what_deepspeed_trains({name: value})
        return
    remedy = "Put plain values in a dict, and give any other class state_dict and load_state_dict."
    if isinstance(value, DataLoader):
        remedy = "Use torchdata's StatefulDataLoader."
    raise ConfigurationError(
        f"state[{name!r}] is a {type(value).__name__}, which cannot be restored in place. {remedy}"
    )


def refuse_what_deepspeed_trains(state: Mapping[str, Any]) -> None:
    taken = deepspeed_api.trained_through_copies()
    for name, value in within(state) if taken else ():
        if not taken.isdisjoint(map(id, trained_parts(value))):
            raise ConfigurationError(
                f"{name} belongs to a DeepSpeed engine, which trains copies that its state_dict does not hold. Leave "
                "it out of state, and use that engine's save_checkpoint and load_checkpoint: in a loop, within "
                "writing() and on `restored`."
            )


def within(state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The named objects and those in their dicts, lists and tuples, each with the expression for it."""
    waiting, seen = [(f"state[{name!r}]", state[name]) for name in state], set()
    for name, value in waiting:
        if not isinstance(value, dict | list | tuple):
            yield name, value
        elif id(value) not in seen:
            seen.add(id(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            waiting += [(f"{name}[{key!r}]", each) for key, each in items if not isinstance(each, int | float | str)]


def trained_parts(value: Any) -> Iterable[Any]:
    """A module's weights, the optimizer within a wrapper, or else the object itself."""
    if isinstance(value, torch.nn.Module):
        return value.parameters()
    return [torch_api.innermost(value) if has_state_dict(value) and hasattr(value, "param_groups") else value]


def state_of(value: Any) -> Any:
    if isinstance(value, DataLoader):
        position = value.state_dict()  # first, as it may start an iterator
        epochs = [sampler.epoch for sampler in _counting_epochs(value)]
        return {
            "position": position,
            "epochs": epochs,
            "generators": generators.dump_states(generators.of_samplers(value)),
        }
    if has_state_dict(value):
        return value.state_dict()
    if generators.is_generator(value):
        return generators.dump_states({"": value})
    if isinstance(value, dict):  # what has state of its own is restored in place, as others may refer to it
        return {key: state_of(item) if _is_kept(item) else item for key, item in value.items()}
    if isinstance(value, list):
        return [state_of(item) if _is_kept(item) else item for item in value]
    return fsdp_api.local_part(value)


def load_into(value: Any, state: Any) -> Any:
    """Returns the object."""
    if isinstance(value, DataLoader):
        for sampler, epoch in zip(_counting_epochs(value), state["epochs"], strict=False):
            sampler.set_epoch(epoch)
        dataloader_api.resume_loader(value, state["position"], list(generators.loader_and_samplers(value)))
        generators.load_states(generators.of_samplers(value), state["generators"])
    elif has_state_dict(value):
        value.load_state_dict(state)
    elif generators.is_generator(value):
        generators.load_states({"": value}, state)
    elif isinstance(value, dict):
        items = {key: _loaded(value.get(key), item) for key, item in state.items()}
        value.clear()
        value.update(items)
    elif isinstance(value, list):
        value[:] = [_loaded(value[at] if at < len(value) else None, item) for at, item in enumerate(state)]
    else:
        fsdp_api.local_part(value).copy_(state.view_as(fsdp_api.local_part(value)))
    return value


def _is_kept(item: Any) -> bool:
    return has_state_dict(item) or generators.is_generator(item) or type(item) in (dict, list)


def _loaded(now: Any, saved: Any) -> Any:
    """Of an item in a dict or a list."""
    if isinstance(now, torch.Tensor) and isinstance(saved, torch.Tensor):
        return load_into(now, fsdp_api.local_part(saved)) if now.shape == saved.shape else saved.to(now.device)
    is_other_kind = type(now) in (dict, list) and type(saved) is not type(now)
    return load_into(now, saved) if _is_kept(now) and not is_other_kind else saved


def _counting_epochs(loader: Any) -> list[Any]:
    return [
        part for part in generators.loader_and_samplers(loader) if hasattr(part, "set_epoch") and hasattr(part, "epoch")
    ]
