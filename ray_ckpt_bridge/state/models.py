"""What can be told of a model without importing the library that built it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ..upstream import fsdp_api
from ..upstream.patching import patched


def unwrapped(model: Any) -> Any:
    """The model inside the wrappers for distribution and compilation."""
    while type(model).__module__.startswith(("torch.", "deepspeed.")):
        inner = getattr(model, "_orig_mod", None) or getattr(model, "module", None)
        if inner is None:
            break
        model = inner
    return model


def loaded_from(model: Any) -> str:
    """The folder or the name that `from_pretrained` was given, if any."""
    return str(getattr(getattr(unwrapped(model), "config", None), "_name_or_path", ""))


def is_adapted(model: Any) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False)) or _is_pefts(unwrapped(model))


def saves_an_adapter(model: Any) -> bool:
    """A mix of adapter types cannot, so the Trainer saves it whole, as it does any module."""
    return is_adapted(model) and all(base.__name__ != "PeftMixedModel" for base in type(model).__mro__)


def _is_pefts(model: Any) -> bool:
    return any(base.__module__.startswith("peft.") for base in type(model).__mro__)


@contextmanager
def loading_adapters_in_place(model: Any) -> Iterator[None]:
    """Left to itself, PEFT's `load_adapter` replaces 16-bit parameters with new ones in fp32."""
    model = unwrapped(model)
    if not _is_pefts(model) or not hasattr(model, "load_adapter"):
        yield
        return
    own = vars(model).get("load_adapter")
    model.load_adapter = partial(model.load_adapter, autocast_adapter_dtype=False)
    try:
        yield
    finally:
        del model.load_adapter
        if own:
            model.load_adapter = own


@contextmanager
def saving_sharded_prompts(model: Any) -> Iterator[None]:
    """Collective. To save a learned prompt, PEFT runs its encoder, also where no other rank joins in."""
    inner, method = unwrapped(model), "get_prompt_embedding_to_save"
    if not _is_pefts(inner) or method in vars(inner) or "prompt_encoder" not in dict(inner.named_children()):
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
            storage = tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()
            if (tensor.device, storage.data_ptr()) in seen or not tensor.is_contiguous():
                copies[name] = tensor.detach().to("cpu", copy=True).contiguous()
            seen.add((tensor.device, storage.data_ptr()))
    return {**state, **copies} if copies else None
