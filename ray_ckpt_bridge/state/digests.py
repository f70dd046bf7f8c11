"""Digests of the modules, optimizers and schedulers that a framework saves: of every value that this rank holds."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import xxhash

from ..upstream import fsdp_api, torch_api
from . import finite, models
from .tracking import tensors

Digests = dict[str, str]  # by the name of each object: "<its form>:<its values>"
Leaves = dict[str, Any]


def of(
    modules: Mapping[str, Any],
    optimizers: Mapping[str, Any],
    others: Mapping[str, Any],
    copy_of: Callable[[torch.Tensor], torch.Tensor | None] = lambda tensor: None,
) -> Callable[[], Digests]:
    """Returns a function, for any thread, that reads the staged copies of tensors. All others are read now.

    An object's form changes when it is resharded or cast.
    """
    found: dict[str, tuple[Any, Leaves]] = {}
    for title, module in modules.items():
        is_adapted = models.is_adapted(module)  # its frozen base is not saved
        weights = {name: each for name, holder, each in finite.shards(module) if holder.requires_grad or not is_adapted}
        found[title] = sorted((name, *_form(each)) for name, each in weights.items()), weights
    names = {
        id(each): f"{title}.{name}"
        for title in modules
        for name, each in torch_api.named_tensors(modules[title]).items()
    }
    for title, optimizer in optimizers.items():
        found[title] = _of_optimizer(torch_api.holder_of_state(optimizer), names)
    for title, each in others.items():
        leaves = dict(_leaves("", each.state_dict()))
        found[title] = sorted(leaves), leaves

    now: dict[tuple[str, str], torch.Tensor] = {}
    later: dict[tuple[str, str], torch.Tensor] = {}
    values: dict[str, Leaves] = {title: {} for title in found}
    for title, (_, leaves) in found.items():
        for name, each in leaves.items():
            if not isinstance(each, torch.Tensor):
                values[title][name] = each
            elif (local := tensors.local_values(each)) is None or not local.numel():
                continue
            elif name.endswith("/step") and local.numel() == 1:
                values[title][name] = float(local)
            elif (copy := copy_of(local)) is not None:
                later[title, name] = copy
            else:
                now[title, name] = local
    sums, forms = tensors.checksums(now), {title: form for title, (form, _) in found.items()}

    def finish() -> Digests:
        for (title, name), total in (sums | tensors.checksums(later)).items():
            values[title][name] = total
        return {title: f"{_short(forms[title])}:{_short(sorted(values[title].items()))}" for title in values}

    return finish


def _of_optimizer(optimizer: Any, names: Mapping[int, str]) -> tuple[Any, Leaves]:
    form, leaves, state = [], Leaves(), getattr(optimizer, "state", {})
    for at, group in enumerate(getattr(optimizer, "param_groups", ())):
        leaves |= {f"{at}.{key}": float(group[key]) for key in ("lr", "weight_decay") if group.get(key) is not None}
        for index, weight in enumerate(group["params"]):
            if not tensors.is_lazy(weight) and (local := fsdp_api.own_shard(weight)).numel():
                form.append((name := names.get(id(weight), f"{at}.{index}"), *_form(local)))
                leaves |= _leaves(name, state.get(weight, {}))
    return sorted(form), leaves


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Tensors and numbers. A load may turn a count into a tensor, and text or `None` into anything."""
    if isinstance(value, dict | list | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{name}/{key if isinstance(key, str | int) else ''}", each)
    elif isinstance(value, int | float):
        yield name, float(value)
    elif isinstance(value, torch.Tensor):
        yield name, value


def _form(local: torch.Tensor) -> tuple[Any, ...]:
    return local.numel(), str(local.dtype)


def _short(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())[:10]
