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
        self._modules, self._has_begun = list(modules), False
        self._weights = _choose(self._modules, self._optimizers)
        self._sizes: list[float | None] = []
        parts = [*map(fsdp_api.own_shard, self._weights.values())]
        self._grain = max((torch.finfo(part.dtype).eps for part in parts), default=0.0)
        # An accelerator may multiply float32 as TF32, and the next attempt may get another model of accelerator.
        self._coarse = mixed_precision or self._grain > 1e-6 or any(part.device.type != "cpu" for part in parts)
        self._data = xxhash.xxh3_64()
        self._loss: Any = 0.0
        self.saw_work = False
        self._at_start = self._sample()

    def see_batch(self, batch: Any) -> None:
        self.see_digest(self.digest(batch))

    def digest(self, batch: Any) -> bytes:
        """For a batch that may turn out to be no part of the step."""
        if not self._has_begun:  # a hook may have added weights since, or replaced them
            self._has_begun, self._weights = True, _choose(self._modules, self._optimizers)
            self._at_start = self._sample()
        self._coarse |= torch_api.is_autocasting()
        digest_into(batch, found := xxhash.xxh3_64())
        return found.digest()

    def see_digest(self, digest: bytes) -> None:
        self.saw_work = True
        self._data.update(digest)

    def see_loss(self, loss: Any) -> None:
        if isinstance(loss, torch.Tensor):
            mean = fsdp_api.local_part(loss).float().mean()
            self._loss = mean + (self._loss.to(mean.device) if torch.is_tensor(self._loss) else 0)

    def have_weights_moved(self) -> bool:
        return repr(self._sample()) != repr(self._at_start)

    def end_step(self) -> Step:
        rows = self._sample()
        moves = [
            [abs(now - then) for now, then in zip(*pair, strict=False)]
            for pair in zip(rows, self._at_start, strict=True)
        ]
        self._sizes = self._sizes or [_gradient_size(weight, self._optimizers) for weight in self._weights.values()]
        step = Step(
            data=self._data.hexdigest(),
            loss=float(self._loss) + 0.0,
            rates=[float(group.get("lr") or 0) for each in self._optimizers for group in each.param_groups[:8]],
            weights=[value for row in rows for value in row],
            moved=sum(map(sum, moves)) / max(1, sum(map(len, moves))),
            grain=self._grain,
            coarse=self._coarse,
            tensors=[
                [name, len(row), sum(moved) / max(1, len(moved)), size]
                for name, row, moved, size in zip(self._weights, rows, moves, self._sizes, strict=True)
            ],
            is_adaptive=not all(map(_follows_a_schedule, self._optimizers)),
        )
        self._data.reset()
        self._loss, self.saw_work = 0.0, False
        return step

    def _sample(self) -> list[list[float]]:
        """Anew each time, as a framework may move the values."""
        return [_some_of(fsdp_api.own_shard(weight)) for weight in self._weights.values()]


def _some_of(part: torch.Tensor) -> list[float]:
    row = part.view(-1) if part.is_contiguous() else part[(0,) * (part.dim() - 1)]
    stride = max(1, row.numel() // _VALUES) | 1
    return row[: stride * _VALUES : stride].tolist()


def _follows_a_schedule(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("torch.optim") or "initial_lr" in optimizer.param_groups[0]


def _gradient_size(weight: Any, optimizers: list[Any]) -> float | None:
    """By the running mean that its optimizer keeps, if it keeps one."""
    for state in (getattr(optimizer, "state", {}).get(weight, {}) for optimizer in optimizers):
        for key, value in state.items() if isinstance(state, dict) else ():
            if key in ("exp_avg", "momentum_buffer") and torch.is_tensor(value) and _has_values(value):
                return sum(map(abs, values := _some_of(fsdp_api.own_shard(value)))) / len(values)
    return None


def _choose(modules: Iterable[Any], optimizers: list[Any]) -> dict[str, Any]:
    """The weights to sample: some of each optimizer's, and some that none of them holds.

    An optimizer's own are preferred: their sharding is constant, and their precision highest.
    """
    named = {name: weight for module in modules for name, weight in torch_api.named_tensors(module).items()}
    names = {id(weight): name for name, weight in named.items()}
    kinds, held = [], set()
    for index, optimizer in enumerate(optimizers):
        weights = torch_api.weights_of(optimizer)
        kinds.append(
            {names.get(id(each), f"weight {at} of optimizer {index}"): each for at, each in enumerate(weights)}
        )
        held |= {*map(id, weights)}
    if held <= names.keys() or not any(_has_values(each) for kind in kinds for each in kind.values()):
        kinds.append({name: each for name, each in named.items() if each.requires_grad and id(each) not in held})
    usable = [[name for name in sorted(kind) if _has_values(kind[name])] for kind in kinds]
    share = max(2, _TENSORS // max(1, sum(map(bool, usable))))
    return {
        name: kind[name] for kind, own in zip(kinds, usable, strict=True) for name in own[:: -(-len(own) // share) or 1]
    }


def _has_values(weight: Any) -> bool:
    if torch.nn.parameter.is_lazy(weight):
        return False
    part = fsdp_api.own_shard(weight)
    return (
        type(part) is torch.Tensor
        and not part.is_sparse
        and part.is_floating_point()
        and part.numel() > 0
        and not part.is_meta
    )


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
