"""Whether the trained weights have stopped being finite. What was not finite before training does not count."""

import cmath
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ..upstream import deepspeed_api, fsdp_api, torch_api

Weights = dict[str, torch.Tensor]  # this rank's values by name, without a shard's padding
_MODULE_SUFFIX = " of module "


class Count(NamedTuple):
    nans: int = 0
    infinities: int = 0


def counts(weights: Weights) -> dict[str, Count]:
    """Only of the weights that hold any. A sum reads a tensor once and needs no memory; all are launched first."""
    sums = {name: (each.float() if each.element_size() == 1 else each).sum() for name, each in weights.items()}
    found = {}
    for name in [name for name, total in sums.items() if not cmath.isfinite(total.item())]:
        parts = [
            part.float() if part.element_size() == 1 else part for part in weights[name].reshape(-1).split(1 << 24)
        ]
        found[name] = Count(*(sum(int(test(part).sum()) for part in parts) for test in (torch.isnan, torch.isinf)))
    return {name: count for name, count in found.items() if any(count)}  # a sum may overflow


class Baseline:
    """Which weights were finite before training."""

    def __init__(self, modules: Iterable[Any], optimizers: Iterable[Any]) -> None:
        found = [*_weights(modules := list(modules), optimizers)]
        self._counts = {name: Count() for name, *_ in found} | counts({name: values for name, values, _ in found})
        self._finite = {name for name, _, is_trained in found if is_trained and not any(self._counts[name])}
        self._others = {name for name, *_ in found} - self._finite
        self._others |= {torch_api.plain_name(name) for module in modules for name, _ in module.named_buffers()}

    def is_a_fault(self, stored_as: str, count: Count) -> bool:
        """For a tensor in a file, whose name may have a longer or shorter prefix than in the model, or be unknown."""

        def is_among(names: set[str]) -> bool:
            own = (f".{name.partition(_MODULE_SUFFIX)[0]}" for name in names)
            return any(name.endswith(f".{stored_as}") or f".{stored_as}".endswith(name) for name in own)

        return not is_among(self._others) and (count.nans > 0 or is_among(self._finite))

    def compare(
        self, modules: Iterable[Any], optimizers: Iterable[Any], copy_of: Callable[[torch.Tensor], torch.Tensor | None]
    ) -> Callable[[], list[str]]:
        """Returns a function, for any thread, that lists the trained weights that have stopped being finite.

        That function reads the staged copies of weights in host memory. All other weights are read now.
        """
        now, later = {}, {}
        for name, values, is_trained in _weights(modules, optimizers):
            if is_trained and (copy := copy_of(values)) is not None:
                later[name] = copy
            elif is_trained:
                now[name] = values
        found = counts(now)
        return lambda: sorted(name for name, count in (found | counts(later)).items() if self._is_new(name, count))

    def _is_new(self, name: str, count: Count) -> bool:
        before = self._counts.get(name)
        if before is None:  # training created this weight, and infinities in it may be a mask
            return count.nans > 0
        return count.nans > before.nans or sum(count) > sum(before)


def _weights(modules: Iterable[Any], optimizers: Iterable[Any]) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """A weight is trained if it takes gradients or an optimizer holds it, as with a GAN's frozen half."""
    held = {id(weight): weight for each in optimizers for weight in _weights_of(each)}
    outside = dict(held)
    for index, module in enumerate(modules):
        for weight in module.parameters():
            outside.pop(id(weight), None)
        for name, holder, values in shards(module):
            if can_be_read(values):
                yield (
                    f"{name}{_MODULE_SUFFIX}{index}" if index else name,
                    values,
                    holder.requires_grad or id(holder) in held,
                )
    for index, weight in enumerate(outside.values()):
        if not fsdp_api.is_flat_shard(weight) and can_be_read(values := fsdp_api.local_part(weight)):
            yield f"the optimizer's weight {index}", values, True


def shards(module: Any) -> Iterator[tuple[str, Any, torch.Tensor]]:
    """Each weight's name, the parameter that holds it, and this rank's values."""
    if any(map(fsdp_api.is_fsdp1, module.modules())):
        yield from ((name, part.holder, part.local) for name, part in fsdp_api.slices(module))
        return
    for inner in module.modules():
        fsdp_api.reshard(inner)
    for name, weight in torch_api.named_tensors(module).items():
        split = deepspeed_api.slice_of(weight)
        if not torch.nn.parameter.is_lazy(weight) and not (split and split.start is None):  # which is on NVMe
            yield name, weight, split.local if split else fsdp_api.local_part(weight)


def _weights_of(optimizer: Any) -> list[Any]:
    """None of DeepSpeed's optimizer, which holds padded copies of the model's weights."""
    if deepspeed_api.flattens(optimizer):
        return []
    weights = torch_api.weights_of(torch_api.innermost(optimizer))
    return [weight for weight in weights if not torch.nn.parameter.is_lazy(weight)]


def can_be_read(values: torch.Tensor) -> bool:
    is_plain = type(values) is torch.Tensor and values.layout == torch.strided and not values.is_meta
    return is_plain and (values.is_floating_point() or values.is_complex())
