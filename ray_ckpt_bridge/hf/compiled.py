"""FSDP1 under `torch_compile`.

Accelerate compiles last. When it later looks inside the compiled module, as it does in every save, it takes the root
FSDP wrapper out of it for good. The root's weights, such as the embeddings, are then saved as one rank's flat shard.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from ..core.errors import ConfigurationError
from ..state import torch_api


def seeing_fsdp(method: Callable[..., None]) -> Callable[..., None]:
    """Have a Trainer's method save or load through the FSDP wrapper itself."""

    @wraps(method)
    def call(trainer: Any, *args: Any, **kwargs: Any) -> None:
        outer = trainer.model
        if not torch_api.is_fsdp1(outer):
            return method(trainer, *args, **kwargs)
        inner = trainer.model = torch_api.uncompiled(outer)
        try:
            return method(trainer, *(inner if each is outer else each for each in args), **kwargs)
        finally:
            trainer.model = outer

    return call


def refuse_a_broken_save(model: Any, world_size: int) -> None:
    """For the callback alone, which hears of a save only afterwards."""
    if world_size > 1 and torch_api.is_fsdp1(model) and torch_api.lost_its_wrapper(model):
        raise ConfigurationError(
            "With torch_compile and FSDP1, the Trainer saves only a part of the weights outside the wrapped layers, so "
            "this step was not stored. Call ray_ckpt_bridge.prepare_trainer(trainer), or use FSDP2."
        )
