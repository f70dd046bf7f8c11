"""Gradients that an optimizer has yet to step with, as in the midst of their accumulation."""

import weakref
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from ..core.errors import ConfigurationError
from ..upstream import deepspeed_api, fsdp_api, torch_api
from .tracking import tensors

_WATCHED = 8  # gradients of each optimizer


class Gradients:
    """Those that a step has used may linger until `zero_grad`, and are no state."""

    def __init__(self, optimizers: Mapping[str, Any]) -> None:
        inner = {
            name: torch_api.innermost(each) for name, each in optimizers.items() if not deepspeed_api.flattens(each)
        }
        self._optimizers: dict[str, Any] = {}
        self._used: dict[str, list[tuple[Any, int]]] = {}
        self.steps: Counter[str] = Counter()  # of each optimizer, in this process
        self._hooks = ExitStack()
        for name, optimizer in inner.items():
            with suppress(AttributeError):  # it never called torch's constructor, or torch is old
                self._hooks.enter_context(optimizer.register_step_post_hook(partial(self._note, name)))
                self._optimizers[name] = optimizer

    def close(self) -> None:
        self._hooks.close()

    def _note(self, name: str, *_: object) -> None:
        self.steps[name] += 1
        self._used[name] = [(weakref.ref(each), torch_api.version_of(each)) for each in _sample(self._optimizers[name])]

    def pending(self) -> list[str]:
        """The names of the optimizers."""
        return [
            name
            for name, optimizer in self._optimizers.items()
            if not _are_unchanged(self._used.get(name, []), _sample(optimizer))
            and any(map(_is_nonzero, _sample(optimizer)))
        ]

    def record(self) -> dict[str, dict[int, torch.Tensor]]:
        found = {name: dict(enumerate(torch_api.weights_of(self._optimizers[name]))) for name in self.pending()}
        if any(fsdp_api.is_flattened(weight) for weights in found.values() for weight in weights.values()):
            raise ConfigurationError(
                f"{next(iter(found))} has gradients that it has not stepped with, and FSDP1's cannot be saved. Save "
                "after optimizer.step()."
            )
        return {
            name: {
                at: tensors.with_own_storage(fsdp_api.local_part(each.grad))
                for at, each in weights.items()
                if each.grad is not None
            }
            for name, weights in found.items()
        }

    def load(self, saved: Mapping[str, Mapping[int, torch.Tensor]]) -> None:
        for name in saved.keys() & self._optimizers.keys():
            for at, weight in enumerate(torch_api.weights_of(self._optimizers[name])):
                if at in saved[name] and saved[name][at].is_sparse:
                    weight.grad = saved[name][at].to(weight.device, copy=True)
                elif at in saved[name] and fsdp_api.local_part(weight).shape == saved[name][at].shape:
                    weight.grad = torch.empty_like(weight)
                    fsdp_api.local_part(weight.grad).copy_(saved[name][at])


def _sample(optimizer: Any) -> list[torch.Tensor]:
    """Cheap enough for every step."""
    groups = (group["params"] for group in optimizer.param_groups)
    some = [weight for weights in groups for weight in weights[:: len(weights) // 64 + 1]]
    found = [weight.grad for weight in some if weight.grad is not None]
    return found[:: len(found) // _WATCHED + 1]


def _are_unchanged(used: list[tuple[Any, int]], now: list[torch.Tensor]) -> bool:
    return [(id(each()), version) for each, version in used] == [(id(each), torch_api.version_of(each)) for each in now]


def _is_nonzero(gradient: torch.Tensor) -> bool:
    local = fsdp_api.local_part(gradient)
    return local.is_sparse or bool(local.any())
