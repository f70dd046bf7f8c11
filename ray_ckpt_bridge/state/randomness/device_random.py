"""The random state of this process's accelerators, apart from their indexes, which a restart may change."""

import torch

from .. import devices
from ..devices import available


def capture() -> dict[str, str]:
    """Plain text, for each device of a kind that is in use. A generator's state is on the host, so none is woken."""
    return {
        _key(kind, place): bytes(getattr(torch, kind).random.get_rng_state(index).tolist()).hex()
        for kind, indexes in devices.order().items()
        for place, index in enumerate(indexes)
    }


def restore(saved: dict[str, str]) -> None:
    """Give what `capture` returned to the devices that have the same places now."""
    for kind, module in available():
        for place, index in enumerate(devices.indexes(kind) if kind in saved else ()):
            if text := saved.get(_key(kind, place)):
                state = torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8, device="cpu")
                module.random.set_rng_state(state, index)


def _key(kind: str, place: int) -> str:
    return f"{kind}+{place}" if place else kind
