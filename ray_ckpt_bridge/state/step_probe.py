"""Note what a training step saw and did, without changing any of it."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy
import torch
import xxhash

from ..core.divergence import Step
from . import torch_api

_TENSORS, _VALUES = 16, 16  # that are sampled, and of each


class StepProbe:
    """Follows the steps after one save or one resume."""

    def __init__(self, modules: Iterable[Any], optimizers: Iterable[Any], *, mixed_precision: bool = False) -> None:
        self._modules = list(modules)
        self._optimizers = [torch_api.innermost(optimizer) for optimizer in optimizers]
        self._mixed_precision = mixed_precision
        self._data = xxhash.xxh3_64()
        self._losses: list[torch.Tensor] = []
        self.saw_work = False
        self._at_start = self._sample()[0]

    def see_batch(self, batch: Any) -> None:
        self.saw_work = True
        self._mixed_precision |= torch_api.is_autocasting()
        digest_into(batch, self._data)

    def see_loss(self, loss: Any) -> None:
        if isinstance(loss, torch.Tensor):
            self._losses.append(torch_api.local_part(loss).float().mean())

    def end_step(self) -> Step:
        weights, tensors = self._sample()
        grain = max((torch.finfo(tensor.dtype).eps for tensor in tensors), default=0.0)
        moves = [abs(now - then) for now, then in zip(weights, self._at_start, strict=False)]
        step = Step(
            data=self._data.hexdigest(),
            loss=sum(map(float, self._losses)) + 0.0,
            rates=[float(group.get("lr") or 0) for each in self._optimizers for group in each.param_groups][:8],
            weights=weights,
            moved=sum(moves) / max(1, len(moves)),
            grain=grain,
            # An accelerator may multiply float32 with 10 bits, and the next may be of another make.
            coarse=self._mixed_precision or grain > 1e-6 or any(tensor.device.type != "cpu" for tensor in tensors),
        )
        self._data.reset()
        self._losses, self.saw_work = [], False
        return step

    def _sample(self) -> tuple[list[float], list[torch.Tensor]]:
        """The optimizer's own weights where it shows them: they are sharded alike at any time, and the most exact."""
        named = [pair for module in self._modules for pair in module.named_parameters()]
        places = {id(weight): place for place, (_, weight) in enumerate(named)}
        held = [weight for each in self._optimizers for group in each.param_groups for weight in group["params"]]
        trained = sorted(held, key=lambda weight: places.get(id(weight), len(places)))
        tensors = _with_values(trained) or _with_values(weight for _, weight in named if weight.requires_grad)
        tensors = tensors[:: -(-len(tensors) // _TENSORS) or 1]
        rows = [tensor.view(-1) if tensor.is_contiguous() else tensor[(0,) * (tensor.dim() - 1)] for tensor in tensors]
        values = [row[:: max(1, len(row) // _VALUES) | 1][:_VALUES].tolist() for row in rows]
        return [value for row in values for value in row], tensors


def _with_values(weights: Iterable[Any]) -> list[torch.Tensor]:
    parts = (torch_api.local_part(getattr(weight, "ds_tensor", weight)) for weight in weights)
    return [
        part
        for part in parts
        if type(part) is torch.Tensor and part.is_floating_point() and part.numel() and not part.is_meta
    ]


def digest_into(value: Any, into: Any) -> None:
    """Of anything else, only the type counts: its text or its pickle may differ from one process to the next."""
    if isinstance(value, torch.Tensor):
        with suppress(RuntimeError, TypeError):  # a sparse or nested one has no plain bytes, and must not stop training
            local = torch_api.local_part(value)
            into.update(repr((local.dtype, local.shape)).encode())
            into.update(
                torch.empty(local.shape, dtype=local.dtype, device="cpu")
                .copy_(local)
                .view(-1)
                .view(torch.uint8)
                .numpy()
            )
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
