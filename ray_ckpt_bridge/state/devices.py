"""This worker's accelerators, in an order that a restart keeps, although it may change their indexes."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import ray
import torch

from ..upstream import torch_api

KINDS = ("cuda", "xpu", "npu", "hpu", "mlu", "musa")

Order = dict[str, list[int]]  # the indexes, by kind of device


def available() -> Iterator[tuple[str, Any]]:
    """Each kind of accelerator that this process can use, with torch's module for it."""
    for kind in KINDS:
        module = getattr(torch, kind, None)
        if module and hasattr(module, "random") and module.is_available():
            yield kind, module


def indexes(kind: str) -> list[int]:
    """The current device, then the others that Ray gave this worker, then the rest, counting on from the current."""
    module = getattr(torch, kind)
    current, count = module.current_device(), module.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    given = map(str, ray.get_gpu_ids()) if kind == "cuda" and ray.is_initialized() else ()
    own = [visible.index(each) for each in given if each in visible[:count]]
    return [*dict.fromkeys([current, *own, *range(current, count), *range(current)])]


def order() -> Order:
    """Leaves out any kind that is not in use, as asking for its current device would initialize it."""
    return {kind: indexes(kind) for kind, module in available() if getattr(module, "is_initialized", lambda: True)()}


def name_of(tensor: torch.Tensor) -> str:
    """Its device, as `torch.save` would write it."""
    return str(tensor.device) if tensor.is_sparse else torch.serialization.location_tag(torch_api.storage_of(tensor))


def copied_to(tensor: torch.Tensor, device: str) -> torch.Tensor:
    """From the host, as `torch.load` would put it there."""
    if device == "cpu" or tensor.is_sparse:
        return tensor.to(device, copy=True)
    storage = torch.serialization.default_restore_location(torch_api.storage_of(copy := tensor.clone()), device)
    return torch.empty(0, dtype=copy.dtype, device=storage.device).set_(storage, 0, copy.shape, copy.stride())


def current() -> torch.device:
    return next((torch.device(kind, own[0]) for kind, own in order().items()), torch.device("cpu"))


def placing(saved: Callable[[], Order]) -> Callable[[str], str]:
    """Maps the name of a device at a save to the device with the same position in `order()` now, or the current one.

    `saved` returns the order at the save. It is called only if there are several devices.
    """
    kinds = dict(available())
    before = saved() if any(module.device_count() > 1 for module in kinds.values()) else {}

    def map_device(device: str) -> str:
        kind, _, index = device.partition(":")
        if kind not in kinds:
            return device if kind == "meta" or (kind == "mps" and torch.backends.mps.is_available()) else "cpu"
        if not index:
            return device
        now = indexes(kind)
        return f"{kind}:{dict(zip(before.get(kind, ()), now, strict=False)).get(int(index), now[0])}"

    return map_device
