"""What can be known of a model without importing the library that built it."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from ..upstream import fsdp_api, torch_api
from ..upstream.patching import patched
from ..upstream.torch_api import unwrapped


def loaded_from(model: Any) -> str:
    """The folder or the name that `from_pretrained` was given, if any."""
    return str(getattr(getattr(unwrapped(model), "config", None), "_name_or_path", ""))


def is_adapted(model: Any) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False)) or _is_peft_model(unwrapped(model))


def saves_an_adapter(model: Any) -> bool:
    """A `PeftMixedModel` does not: the Trainer saves it whole, like any other module."""
    return is_adapted(model) and all(base.__name__ != "PeftMixedModel" for base in type(model).__mro__)


def _is_peft_model(model: Any) -> bool:
    return any(base.__module__.startswith("peft.") for base in type(model).__mro__)


def loading_adapters_in_place(model: Any) -> AbstractContextManager[None]:
    """By default, PEFT's `load_adapter` replaces 16-bit parameters with new ones in fp32."""
    model = unwrapped(model)
    if not _is_peft_model(model) or not hasattr(model, "load_adapter"):
        return nullcontext()
    return patched(model, load_adapter=partial(model.load_adapter, autocast_adapter_dtype=False))


@contextmanager
def saving_sharded_prompts(model: Any) -> Iterator[None]:
    """Collective. To save a learned prompt, PEFT runs its sharded encoder, even if only one rank saves."""
    inner, method = unwrapped(model), "get_prompt_embedding_to_save"
    if not _is_peft_model(inner) or method in vars(inner) or "prompt_encoder" not in dict(inner.named_children()):
        yield
        return
    with torch.no_grad(), fsdp_api.root_gathered(inner):
        prompts = {name: getattr(inner, method)(name) for name in inner.prompt_encoder}
    with patched(inner, **{method: prompts.__getitem__}):
        yield


def zero3_is_on() -> bool:
    """Whether `from_pretrained` will load for ZeRO-3."""
    modules = (sys.modules.get(name) for name in ("transformers.integrations.deepspeed", "transformers.deepspeed"))
    return any(module.is_deepspeed_zero3_enabled() for module in modules if module)


def without_shared_memory(state: dict[str, Any]) -> dict[str, Any] | None:
    """A copy that safetensors accepts, with every name kept; None if the state is fine as it is."""
    seen, copies = set(), {}
    for name, tensor in state.items():
        if isinstance(tensor, torch.Tensor) and tensor.numel():
            memory = tensor.device, torch_api.storage_of(tensor).data_ptr()
            if memory in seen or not tensor.is_contiguous():
                copies[name] = tensor.detach().to("cpu", copy=True).contiguous()
            seen.add(memory)
    return {**state, **copies} if copies else None
