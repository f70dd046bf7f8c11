"""Load the named objects from a loop's or Lightning's checkpoint of release 0.1.0, which pickled their states."""

from collections.abc import Mapping
from typing import Any

import numpy
import torch

from ..core.errors import ResumeError
from ..upstream import fsdp_api, torch_api
from . import generators, objects


def load(live: Any, saved: Any, name: str = "state") -> Any:
    """Returns the object to keep: `live`, wherever the saved values could be put into that."""
    if objects.has_state_dict(live) or generators.is_generator(live):
        is_whole = objects.has_state_dict(saved) or generators.is_generator(saved)  # as in a tuple
        objects.load_into(live, objects.state_of(saved) if is_whole else saved)
    elif isinstance(live, dict) and isinstance(saved, dict):
        for key, each in saved.items():
            live[key] = load(live.get(key), each, f"{name}[{key!r}]")
    elif isinstance(live, list) and isinstance(saved, list):
        live[:] = [load(live[at] if at < len(live) else None, each) for at, each in enumerate(saved)]
    elif type(live) is type(saved) is tuple and len(live) == len(saved):
        return tuple(map(load, live, saved))
    elif isinstance(live, numpy.ndarray) and isinstance(saved, numpy.ndarray) and live.shape == saved.shape:
        live[...] = saved
    elif isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
        own, stored = fsdp_api.local_part(live), fsdp_api.local_part(saved)
        if own.shape != stored.shape and name.count("[") == 1:
            raise ResumeError(f"{name} was saved as {[*stored.shape]} and is now {[*own.shape]}. Build it as before.")
        if own.shape != stored.shape:
            return saved.to(live.device)
        own.copy_(stored)
    else:
        return saved
    return live


def load_buffers(module: Any, saved: Mapping[str, torch.Tensor]) -> None:
    """Each rank of Lightning kept its small buffers."""
    for name, each in torch_api.persistent_buffers(module).items():
        if (stored := saved.get(name, saved.get(f".{name}"))) is not None and stored.shape == each.shape:
            each.data.copy_(stored)
