"""The random state of this process's accelerator, apart from the device's index, which a restart may change."""

from collections.abc import Iterator
from typing import Any

import torch

KINDS = ("cuda", "xpu", "npu", "hpu", "mlu", "musa")


def available() -> Iterator[tuple[str, Any]]:
    """Each kind of accelerator that this process can use, with torch's module for it."""
    for kind in KINDS:
        module = getattr(torch, kind, None)
        if module and hasattr(module, "random") and module.is_available():
            yield kind, module


def capture() -> dict[str, str]:
    """Plain text by kind of device. Empty if none is in use: asking an idle device would take memory on it."""
    return {
        kind: bytes(module.random.get_rng_state().tolist()).hex()
        for kind, module in available()
        if getattr(module, "is_initialized", lambda: True)()
    }


def restore(saved: dict[str, str]) -> None:
    """Give what `capture` returned to the current device. The state of another kind of device is left out."""
    for kind, module in available():
        if kind in saved:
            module.random.set_rng_state(torch.tensor(list(bytes.fromhex(saved[kind])), dtype=torch.uint8, device="cpu"))
