"""Record a training step's data, loss and effect on the weights, without changing any of them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy
import torch
import xxhash

from ..core.divergence import Step
from ..upstream import fsdp_api, torch_api

_TENSORS, _VALUES = 16, 16  # how many tensors are sampled, and how many values of each
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class StepProbe:
    """Observes the steps after one save or one resume."""

    def __init__(self, modules: Iterable[Any], optimizers: Iterable[Any], *, mixed_precision: bool = False) -> None:
        self._optimizers = [torch_api.innermost(optimizer) for optimizer in optimizers]
        self._weights = _choose(modules, self._optimizers)
        parts = [*map(fsdp_api.own_shard, self._weights)]
        self._grain = max((torch.finfo(part.dtype).eps for part in parts), default=0.0)
        # An accelerator may multiply float32 as TF32, and the next attempt may get another model of accelerator.
        self._coarse = mixed_precision or self._grain > 1e-6 or any(part.device.type != "cpu" for part in parts)
        self._data = xxhash.xxh3_64()
        self._losses: list[torch.Tensor] = []
        self.saw_work = False
        self._at_start = self._sample()

    def see_batch(self, batch: Any) -> None:
        self.saw_work = True
        self._coarse |= torch_api.is_autocasting()
        digest_into(batch, self._data)

    def see_loss(self, loss: Any) -> None:
        if isinstance(loss, torch.Tensor):
            self._losses.append(fsdp_api.local_part(loss).float().mean())

    def have_weights_moved(self) -> bool:
        return repr(self._sample()) != repr(self._at_start)

    def end_step(self) -> Step:
        weights = self._sample()
        moves = [abs(now - then) for now, then in zip(weights, self._at_start, strict=False)]
        step = Step(
            data=self._data.hexdigest(),
            loss=sum(map(float, self._losses)) + 0.0,
            rates=[float(group.get("lr") or 0) for each in self._optimizers for group in each.param_groups][:8],
            weights=weights,
            moved=sum(moves) / max(1, len(moves)),
            grain=self._grain,
            coarse=self._coarse,
        )
        self._data.reset()
        self._losses, self.saw_work = [], False
        return step

    def _sample(self) -> list[float]:
        values = []
        for part in map(fsdp_api.own_shard, self._weights):  # anew each time, as a framework may move the values
            row = part.view(-1) if part.is_contiguous() else part[(0,) * (part.dim() - 1)]
            stride = max(1, row.numel() // _VALUES) | 1
            values += row[: stride * _VALUES : stride].tolist()
        return values


def _choose(modules: Iterable[Any], optimizers: list[Any]) -> list[Any]:
    """The weights to sample. The optimizer's are preferred: their sharding is constant, and their precision highest."""
    weights = [weight for module in modules for weight in module.parameters()]
    places = {id(weight): place for place, weight in enumerate(weights)}
    held = [weight for each in optimizers for group in each.param_groups for weight in group["params"]]
    held.sort(key=lambda weight: places.get(id(weight), len(places)))
    found = [*filter(_has_values, held)] or [each for each in weights if each.requires_grad and _has_values(each)]
    return found[:: -(-len(found) // _TENSORS) or 1]


def _has_values(weight: Any) -> bool:
    part = fsdp_api.own_shard(weight)
    return type(part) is torch.Tensor and part.is_floating_point() and part.numel() > 0 and not part.is_meta


def digest_into(value: Any, into: Any) -> None:
    """Of an unknown object only the type counts, as its text or its pickle may differ between processes."""
    if isinstance(value, torch.Tensor):
        with suppress(RuntimeError, TypeError):  # a sparse or nested one has no plain bytes, and must not stop training
            local = fsdp_api.local_part(value)
            into.update(repr((local.dtype, local.shape)).encode())
            local = local.resolve_conj().resolve_neg()
            if local.is_floating_point():
                local = local.view(_INTEGERS[local.element_size()])  # NumPy lacks bfloat16 and the floats of 8 bits
            into.update(local.cpu().numpy().tobytes())
    elif isinstance(value, Mapping):
        digest_into([[str(key), value[key]] for key in sorted(value, key=str)], into)
    elif isinstance(value, list | tuple):
        into.update(b"[%d" % len(value))
        for item in value:
            digest_into(item, into)
    elif isinstance(value, str | bytes | int | float):
        into.update(ascii(value).encode())
    elif hasattr(value, "__array_interface__"):
        array = numpy.asarray(value)
        digest_into(array.tolist(), into) if array.dtype.hasobject else into.update(array.tobytes())
    else:
        into.update(type(value).__name__.encode())
